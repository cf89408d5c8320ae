"""A mask of the call is never dropped, and one of the image fits every map."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from sidegrad.targets import Argument
from tests.compiling import Counting
from tests.steps import Wired

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("float64")]
BOTH_FIXES = r'(?s)(layer "\w+".*mask=.*mask=False)|(mask=.*mask=False.*layer "\w+")'


def hint():
    return o.Hint(head=nn.Identity())


def local_loss(net, *args, **kwargs):
    return net(*args, return_local_loss=True, **kwargs)[1]


MISFITS = {
    "a strided conv": (lambda: nn.Conv1d(1, 1, 2, 2), (1, 1, 4), (1, 4), (1, 1, 2)),
    "as many channels as tokens": (lambda: nn.Conv1d(1, 4, 2, 2), (1, 1, 4), (1, 4), (1, 4, 2)),
    "four axes": (lambda: nn.Linear(3, 3), (2, 4, 3), (2, 1, 4, 4), (2, 4, 3)),
    "a class token": (lambda: nn.Linear(3, 3), (2, 5, 3), (2, 4), (2, 5, 3)),
    "maps": (lambda: nn.Conv2d(1, 1, 1), (2, 1, 4, 4), (2, 4), (2, 1, 4, 4)),
    "maps of another size": (lambda: nn.Conv2d(1, 1, 2, 2), (2, 1, 4, 4), (2, 4, 4), (2, 1, 2, 2)),
    "tokens as rows": (lambda: nn.Linear(3, 3), (8, 3), (2, 4), (8, 3)),
}


@pytest.mark.parametrize("case", MISFITS)
@pytest.mark.parametrize("name", ["f", "vision"])
def test_a_mask_that_does_not_fit_is_refused(case, name):
    make, shape, mask, goal = MISFITS[case]
    model = Wired(lambda self, x, attention_mask: getattr(self, name)(x), **{name: make()})
    x, given = (
        torch.randn(shape),
        {"attention_mask": torch.ones(mask), "local_target": torch.zeros(goal)},
    )
    with pytest.raises(ValueError, match=BOTH_FIXES):
        local_loss(net := sg.attach(model, {name: hint()}), x, **given)
    found = local_loss(sg.attach(net.remove(), {name: hint()}, mask=False), x, **given)
    torch.testing.assert_close(found, getattr(model, name)(x).square().mean())


def test_a_pooled_layer_needs_no_mask():
    model = Wired(lambda self, x, attention_mask: self.f(x[:, 0]), f=nn.Linear(3, 3))
    x, given = (
        torch.randn(2, 4, 3),
        {"attention_mask": torch.ones(2, 4), "local_target": torch.zeros(2, 3)},
    )
    torch.testing.assert_close(
        local_loss(sg.attach(model, {"f": hint()}), x, **given), model.f(x[:, 0]).square().mean()
    )


def attending(use):
    layer = nn.TransformerEncoderLayer(4, 1, 4, 0.0, batch_first=True)
    return Wired(
        lambda self, x, attention_mask: use(self.layer, self.f(x), attention_mask),
        f=nn.Linear(4, 4),
        layer=layer,
    )


VALID = torch.tensor([[1, 1, 0], [1, 0, 0], [1, 1, 1]]).bool()
USES = {
    "padding": (lambda f, x, m: f(x, src_key_padding_mask=~m), VALID, None),
    "inverted": (lambda f, x, m: f(x, src_key_padding_mask=m), ~VALID, torch.logical_not),
    "by hand": (lambda f, x, m: x.masked_fill(m[..., None], 0), ~VALID, torch.logical_not),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("how", ["layer", "isolated", "compiled"])
def test_an_attention_mask_of_one_s_own_is_refused_until_it_is_named(use, how, device):
    wiring, mask, pick = USES[use]
    model, x, counter = attending(wiring), torch.randn(3, 3, 4), Counting()

    def loss(**options):
        net = sg.attach(copy.deepcopy(model), {"f": hint()}, reach=reach, **options)
        call = torch.compile(net, backend=counter) if how == "compiled" else net
        return local_loss(call, x, attention_mask=mask.to(device), local_target=0 * x)

    reach = how.replace("compiled", "layer")
    found = loss(mask=Argument("attention_mask", pick=pick))
    torch.testing.assert_close(found, model.f(x)[VALID].square().mean())
    assert bool(counter.runs) == (how == "compiled")
    with pytest.raises(ValueError, match=r'(?s)Argument\("attention_mask"\).*mask=False.*"f"'):
        loss()


def test_a_model_that_holds_one_of_transformers_needs_no_mask():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=4, hidden_size=4, num_hidden_layers=0)
    model = attending(lambda f, x, m: x)
    model.inner, x = transformers.BertModel(config), torch.randn(3, 3, 4)
    net = sg.attach(model, {"f": hint()})
    found = local_loss(net, x, attention_mask=VALID.to(x.device), local_target=0 * x)
    torch.testing.assert_close(found, model.f(x)[VALID].square().mean())


class Translating(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.core = (
            nn.Linear(4, 4),
            nn.Transformer(4, 2, 1, 1, 4, 0.0, batch_first=True),
        )

    def forward(self, source, target, src_key_padding_mask=None, tgt_key_padding_mask=None):
        masks = {
            "src_key_padding_mask": src_key_padding_mask,
            "tgt_key_padding_mask": tgt_key_padding_mask,
        }
        return self.core(self.embed(source), target, **masks)


def test_an_encoder_s_and_a_decoder_s_masks_go_by_type_and_not_by_name(device):
    def counting(output, target, *, mask=None):
        return 0 * output.sum() + mask.sum()

    x, first = torch.randn(3, 3, 4), (torch.arange(3) > 0).expand(3, 3)
    net = sg.attach(Translating(), {"core.??coder.layers.0": counting})
    local_loss(net, x, x, first, ~VALID.to(device))
    assert list(net.losses.values()) == [3, 6]
    with pytest.raises(
        ValueError, match=r'layer "embed".*Argument\("src_key_padding_mask"\).*mask=False'
    ):
        sg.attach(net.remove(), {"embed": counting})(x, x, first)


@pytest.mark.parametrize("later", ["attention", "rnn"])
def test_a_layer_before_sequence_first_attention(later):
    def build(turn):
        layer = nn.TransformerEncoderLayer(4, 1, 4, 0.0) if later == "attention" else nn.RNN(4, 4)
        return Wired(
            lambda self, x: self.layer(turn(2 * self.f(x).tanh())), f=nn.Linear(4, 4), layer=layer
        )

    x, objectives = torch.randn(4, 4, 4), {"f": o.NTXent(head=nn.Flatten())}
    with pytest.raises(
        ValueError, match=r'layer "f".*pick=lambda output: output.transpose\(0, 1\)'
    ):
        sg.attach(build(lambda x: x), objectives)(x)
    for turn, pick in (
        (lambda x: x, lambda y: y.transpose(0, 1)),
        (lambda x: x.transpose(0, 1), None),
    ):
        net = sg.attach(model := build(turn), objectives, pick=pick)
        expected = o.NTXent(head=nn.Flatten())((pick or torch.clone)(model.f(x)))
        torch.testing.assert_close(local_loss(net, x), expected)


@pytest.mark.parametrize(
    ("make", "target"),
    [
        (o.Hint, "features"),
        (o.ChannelWise, "features"),
        (o.AttentionTransfer, "features"),
        (o.Decorrelation, "features"),
        (o.PixelContrast, "pixels"),
        (lambda: o.CrossEntropy(2), "labels"),
        (o.SupCon, "labels"),
    ],
)
def test_a_mask_of_the_image_s_size_is_resized_as_labels_are(make, target):
    targets = {
        "features": torch.randn(3, 2, 4, 3),
        "pixels": torch.randint(2, (3, 8, 6)),
        "labels": [0, 0, 1],
    }
    x, mask = torch.randn(3, 1, 8, 6), torch.rand(3, 8, 6) < 0.6
    net = sg.attach(nn.Conv2d(1, 2, 2, 2), make(), target=0, mask=1)
    found = [
        local_loss(net, x, local_target=(targets[target], m)) for m in (mask, mask[:, ::2, ::2])
    ]
    torch.testing.assert_close(*found)
    with pytest.raises(ValueError, match="transposed"):
        local_loss(net, x, local_target=(targets[target], mask.mT))


def test_dense_labels_keep_the_mask_at_their_own_size():
    maps, labels, mask = (
        torch.randn(2, 3, 2, 2),
        torch.randint(3, (2, 6, 6)),
        torch.rand(2, 6, 6) < 0.5,
    )
    each = F.cross_entropy(F.interpolate(maps, 6, mode="bilinear"), labels, reduction="none")
    torch.testing.assert_close(
        o.DenseCrossEntropy(head=nn.Identity())(maps, labels, mask=mask), each[mask].mean()
    )


def test_a_mask_with_a_teacher_of_another_size():
    maps, mask = torch.randn(2, 3, 2, 2), (torch.arange(8) < 4).expand(2, 8, 8)
    goal = torch.ones(2, 3, 4, 4).masked_fill(~mask[:, None, ::2, ::2], torch.nan)
    torch.testing.assert_close(hint()(maps, goal, mask=mask), (maps[..., 0] - 1).square().mean())


def test_a_token_mask_is_never_resized():
    model = Wired(lambda self, x, valid: self.f(x), f=nn.Linear(3, 3))
    net = sg.attach(model, {"f": hint()}, mask=Argument("valid"))
    with pytest.raises(ValueError, match=r"stride of 2.*mask\[:, ::2\]"):
        local_loss(net, x := torch.randn(2, 4, 3), valid=torch.ones(2, 8), local_target=x)
