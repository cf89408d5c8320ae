"""Axes, grids, masks and labels: small inputs with their right results."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from sidegrad.targets import Argument, LocalTarget, Teacher
from tests.compiling import Counting
from tests.steps import Wired

pytestmark = pytest.mark.device
SAME = nn.Identity()


@pytest.fixture(params=[False, True], ids=["eager", "compiled"])
def local(request):
    """The local loss of a call."""

    def call(net, *args, **kwargs):
        net = (
            torch.compile(net, backend=Counting("eager"), fullgraph=True) if request.param else net
        )
        return net(*args, return_local_loss=True, **kwargs)[1]

    return call


def conformer(width):
    def wiring(self, x):
        return self.norm(x + self.conv(self.linear(x).mT).mT)

    parts = {"linear": nn.Linear(width, width), "conv": nn.Conv1d(width, width, 3, padding=1)}
    return Wired(wiring, norm=nn.RMSNorm(width), **parts)


def mixer(width):
    parts = {"stem": nn.Linear(width, width), "across": nn.Linear(width, width)}
    return Wired(lambda self, x: (y := self.stem(x)) + self.across(y.mT).mT, **parts)


def patches(width):
    def wiring(self, x):
        tokens = self.conv(x.view(len(x), 1, 8, 8)).flatten(2).transpose(1, 2)
        return torch.cat([tokens[:, :1], tokens[:, 1:].tanh()], 1) * self.scale(x[:, 0])[:, None]

    return Wired(wiring, conv=nn.Conv2d(1, width, (2, 4), (2, 4)), scale=nn.Linear(width, width))


@pytest.mark.parametrize("build", [conformer, mixer, patches])
def test_tokens_as_many_as_their_features(build, local):
    model, x = build(8), torch.randn(4, 8, 8)
    found = local(sg.attach(copy.deepcopy(model), o.Decorrelation()), x)
    torch.testing.assert_close(found, o.Decorrelation(channel_dim=-1)(model(x)))


def test_a_share_keeps_the_axes_of_an_output_that_is_shaped_like_its_input(local):
    parts = {"linear": nn.Linear(4, 4), "conv": nn.Conv1d(4, 4, 1), "after": nn.Tanh()}
    model, x = Wired(lambda m, x: m.after(m.conv(m.linear(x))), **parts), torch.randn(2, 4, 4)
    maps, loss = model.conv(model.linear(x)), o.Decorrelation(channel_dim=1)
    objectives = {("conv", "after"): o.Decorrelation()}
    net = sg.attach(model, objectives, weight={"conv": sg.Share(1)}, reach="upstream")
    torch.testing.assert_close(local(net, x), loss(maps) + loss(maps.tanh()))


@pytest.mark.parametrize("pick", [None, lambda y: y[:2]])
@pytest.mark.parametrize("name", ["0", "1"])
def test_a_linear_layer_on_maps(name, pick, local):
    model, x = nn.Sequential(nn.Linear(3, 12), nn.GELU()), torch.randn(4, 8, 8, 3)
    output = model[: int(name) + 1](x)[: 2 if pick else 4]
    found = local(sg.attach(model, {name: o.Decorrelation()}, pick=pick, reach="upstream"), x)
    torch.testing.assert_close(found, o.Decorrelation(channel_dim=-1)(output))


@pytest.mark.parametrize("name", ["", "norm1", "linear2", "self_attn"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_sequence_first(name, norm_first, local):
    layer, seen = nn.TransformerEncoderLayer(4, 1, 4, 0, norm_first=norm_first), []
    x, pick = torch.randn(4, 4, 4), (lambda y: y[0]) if name == "self_attn" else None
    with layer.get_submodule(name).register_forward_hook(lambda *io: seen.append(io[2])):
        layer(x)
    found = local(sg.attach(layer, {name: o.NTXent(head=nn.Flatten())}, pick=pick), x)
    output = pick(seen[0]) if pick else seen[0]
    torch.testing.assert_close(found, o.NTXent(head=nn.Flatten())(output.transpose(0, 1)))


def test_a_teacher_with_its_channels_last(local):
    student, x = nn.Conv2d(3, 4, 1), torch.randn(2, 3, 4, 4)
    teacher = Wired(lambda self, x: self.f(x.permute(0, 2, 3, 1)), f=nn.Linear(3, 4))
    expected = F.mse_loss(student(x), teacher(x).permute(0, 3, 1, 2))
    net = sg.attach(student, o.Hint(head=SAME), target=Teacher(teacher))
    torch.testing.assert_close(local(net, x), expected)


def test_a_built_in_within_an_objective_of_ones_own(way):
    model, x = nn.Linear(5, 5), torch.randn(4, 5, 5)
    own = Wired(lambda self, y, _: self.inner(y.mT), inner=o.Decorrelation())
    net = sg.attach(model, own)
    for _ in range(2):
        output = net(x, return_local_loss=way == "returned")
        (output[1] if way == "returned" else output.sum()).backward()
        torch.testing.assert_close(net.losses[""], o.Decorrelation(channel_dim=-1)(model(x)))


def test_axes_that_nothing_tells():
    def model():
        return Wired(lambda self, x: x * self.gain, gain=nn.Parameter(torch.ones(())))

    with pytest.raises(ValueError, match=r"(?s)Pass channel_dim=1.*the model itself"):
        sg.attach(model(), o.Decorrelation())(torch.randn(2, 3, 4, 4))
    with pytest.raises(ValueError, match="Pass target_channel_dim=1"):
        sg.attach(nn.Conv2d(3, 3, 1), o.Hint(), target=Teacher(model()))(torch.randn(2, 3, 4, 4))


def tokens(values):
    return torch.tensor(values, dtype=torch.float32).view(1, -1, 1)


def test_tokens_lie_on_their_grids():
    fine, coarse = tokens(range(16)), tokens([2.5, 4.5, 10.5, 12.5])
    hint = lambda **options: o.Hint(head=SAME, channel_dim=-1, **options)  # noqa: E731
    assert hint(grid=(4, 4), target_grid=(2, 2))(fine, coarse) == 0
    assert hint(grid=(-1,))(fine, tokens([1.5, 5.5, 9.5, 13.5])) == 0
    with_class = torch.cat([tokens([9]), fine], 1)
    assert (
        hint(target_prefix_tokens=1)(fine, with_class)
        == hint(prefix_tokens=1)(with_class, fine)
        == 0
    )
    for target in (coarse, with_class):
        with pytest.raises(ValueError, match=r"prefix_tokens=.*grid=\(h, w\)"):
            hint()(fine, target)
    with pytest.raises(ValueError, match=r"grid=\(3, 4\) does not fit"):
        hint(grid=(3, 4))(fine, coarse)


def test_tokens_stand_for_a_map_of_the_same_proportions():
    maps = torch.randn(2, 3, 4, 16)
    assert o.Hint(head=SAME)(maps, F.avg_pool2d(maps, 2).flatten(2).mT) < 1e-12


@pytest.mark.parametrize("length", [11, 13, 24, 100])
def test_tokens_are_never_resized(length):
    output = torch.randn(2, 12, 5)
    with pytest.raises(ValueError, match="do not fit"):
        o.SoftTargets(channel_dim=-1)(output, torch.randn(2, length, 5))
    with pytest.raises(ValueError, match=r"labels for each of the 12 .*tokens"):
        o.DenseCrossEntropy(5, channel_dim=-1)(output, torch.zeros(2, length).long())


@pytest.mark.parametrize("size", [(6, 4), (12, 8)])
def test_a_transposed_label_map(size):
    with pytest.raises(ValueError, match="transposed"):
        o.DenseCrossEntropy(3)(torch.randn(2, 3, 4, 6), torch.zeros(2, *size).long())


def test_attention_pools_and_then_squares():
    maps = torch.randn(2, 3, 8, 8)
    assert o.AttentionTransfer()(maps, F.avg_pool2d(maps, 2)) == 0


class Padded(nn.Linear):
    def forward(self, x, attention_mask=None, src_key_padding_mask=None, labels=None):
        return super().forward(x)


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("attention_mask", torch.Tensor.long),
        ("src_key_padding_mask", torch.logical_not),
        ("src_key_padding_mask", lambda valid: valid.float().log()),
    ],
)
@pytest.mark.parametrize("named", [False, True])
def test_the_calls_own_mask(name, convert, named, local):
    model, x = Padded(2, 3), torch.randn(2, 5, 2)
    valid, expected = (torch.arange(5) < 3).expand(2, 5), model(x)[:, :3].square().mean()
    net = sg.attach(model, o.Hint(head=SAME), mask=Argument(name) if named else None)
    options = {"local_target": torch.zeros(2, 5, 3), name: convert(valid)}
    if named or name != "attention_mask":
        torch.testing.assert_close(local(net, x, **options), expected)
    else:
        with pytest.raises((ValueError, RuntimeError), match=r"may be true for valid.*mask="):
            local(net, x, **options)
    net = sg.attach(net.remove(), o.Hint(head=SAME), mask=False)
    torch.testing.assert_close(local(net, x, **options), model(x).square().mean())


def test_each_side_of_an_encoder_decoder_gets_its_own_mask():
    model, seen = nn.Transformer(4, 2, 1, 1, 4, batch_first=True), {}

    def noting(side):
        return lambda y, _, mask=None: seen.update({side: mask.sum().item()}) or y.sum()

    net = sg.attach(model, {side: noting(side) for side in ("encoder", "decoder")})
    source, target = (torch.arange(3)[None] >= length for length in (1, 2))
    x = torch.ones(1, 3, 4)
    net(x, x, src_key_padding_mask=source, tgt_key_padding_mask=target, return_local_loss=True)
    assert seen == {"encoder": 1, "decoder": 2}


@pytest.mark.parametrize("values", [[[-100, 0, 7]], [[0, 0, -math.inf]], [2]])
def test_masks_that_hold_no_flags(values):
    net = sg.attach(Padded(1, 1), o.Hint(head=SAME), mask=Argument("labels"))
    with pytest.raises(ValueError, match=r"(?s)zeros and ones.*labels != -100.*the model itself"):
        net(torch.ones(1, 3, 1), labels=torch.tensor(values), local_target=torch.zeros(1, 3, 1))


@pytest.mark.parametrize("at_once", [2**24, 40])
@pytest.mark.parametrize("head", [None, nn.Linear(7, 7)])
def test_soft_targets_on_the_answers_tokens(head, at_once, monkeypatch, device):
    monkeypatch.setattr("sidegrad._kernels.logits._LOGITS_AT_ONCE", at_once)
    output, target = torch.randn(2, 6, 7, requires_grad=True), torch.randn(2, 6, 7)
    answer, head = (torch.arange(6) >= 3).expand(2, 6), head and head.to(device)
    objective = o.SoftTargets(2, head, shift=1, channel_dim=-1)
    logs, goal = (
        (t[:, 2:5] / 2).log_softmax(2) for t in (head(output) if head else output, target)
    )
    expected = 4 * F.kl_div(logs, goal, reduction="sum", log_target=True) / 6
    found = objective(output, target, mask=answer)
    leaves = [output, *(head.parameters() if head else ())]
    torch.testing.assert_close(*((t, torch.autograd.grad(t, leaves)) for t in (found, expected)))
    assert head or not any(p.numel() for p in objective.parameters())
    assert objective.count_local(target, answer) == 6


def test_a_stored_head_that_soft_targets_no_longer_needs():
    def build():
        return sg.attach(nn.Linear(2, 3), o.SoftTargets())

    x, target, used, fresh = torch.ones(2, 2), torch.randn(2, 3), build(), build()
    used(x, local_target=target)
    head = {"objectives./.head.weight": torch.randn(3, 3), "objectives./.head.bias": torch.randn(3)}
    state = used.state_dict() | head
    for net in (used, fresh):
        net.load_state_dict(state)
        net(x, local_target=target).sum().backward()
        torch.testing.assert_close(net.state_dict(), state)
        assert net.objectives[""].head.weight.grad.any()


def test_drtp_refuses_padding():
    with pytest.raises(ValueError, match="amount of padding"):
        o.DRTP(2, channel_dim=1)(torch.ones(2, 3, 4), [0, 1], mask=torch.ones(2, 4))


@pytest.mark.parametrize(
    ("objective", "shape", "target", "expected"),
    [
        (o.DenseCrossEntropy(head=SAME), (2, 1, 3, 3), lambda: torch.ones(2, 1, 3, 3), 0.693),
        (o.DenseCrossEntropy(head=SAME), (2, 1, 3, 3), lambda: torch.ones(2, 3, 3), 0.693),
        (o.DenseCrossEntropy(head=SAME), (2, 1, 3, 3), lambda: torch.ones(2, 3, 3).long(), 0.693),
        (o.CrossEntropy(head=SAME), (2, 1), lambda: torch.ones(2), 0.693),
        (o.CrossEntropy(head=SAME), (2, 1), lambda: [1, 1], 0.693),
        (o.SoftTargets(head=SAME), (2, 1), lambda: torch.full((2, 1), 4 * math.log(3)), 2.093),
    ],
)
def test_one_logit_is_a_binary_choice(objective, shape, target, expected):
    logits = torch.zeros(shape, requires_grad=True)
    (loss := objective(logits, target())).backward()
    assert loss.item() == pytest.approx(expected, abs=1e-3)
    assert (logits.grad < 0).all()


@pytest.mark.parametrize("shape", [(2, 1, 8, 8, 8), (2, 8, 8, 8)])
def test_class_ids_as_floats(shape):
    objective, x, y = o.DenseCrossEntropy(3), torch.randn(2, 4, 8, 8, 8), torch.randint(3, shape)
    assert objective(x, y.float()) == objective(x, y)


def test_sums_in_half_precision():
    logits = torch.randn(64, 50).bfloat16()
    assert o.SoftTargets(head=SAME)(logits, logits) == 0
    head = nn.Conv2d(2, 20, 1).half()
    loss = o.DenseCrossEntropy(head=head)(
        torch.zeros(2, 2, 128, 128).half(), torch.zeros(2, 128, 128).long()
    )
    assert loss.item() == pytest.approx(-head.bias.float().log_softmax(0)[0].item(), rel=1e-3)


def test_a_teacher_changes_no_argument():
    def wiring(self, x, cache):
        cache.seen.append(x)
        return self.f(sum(cache.seen))

    cache, model = SimpleNamespace(), Wired(wiring, f=nn.Linear(2, 2))
    cache.seen, x = [], torch.ones(2, 2)
    net = sg.attach(model, {"f": o.Hint()}, target=Teacher(copy.deepcopy(model)))
    torch.testing.assert_close(net(x, cache), model.f(x))


def test_a_teachers_encoder_layer_with_a_padding_mask():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, 0, batch_first=True), 2)
    teacher, padding = copy.deepcopy(model), torch.arange(3) >= torch.tensor([[2], [1]])
    net = sg.attach(model, {"layers.0": o.Hint(head=SAME)}, target=Teacher(teacher))
    for _ in range(2):
        assert (
            net(torch.randn(2, 3, 4), src_key_padding_mask=padding, return_local_loss=True)[1]
            < 1e-10
        )
    assert teacher.use_nested_tensor


def test_a_teacher_that_gets_the_clean_image(local):
    model, (clean, noisy) = nn.Conv2d(1, 2, 1), torch.randn(2, 2, 1, 3, 3)
    teacher = Teacher(copy.deepcopy(model), inputs=LocalTarget("clean"))
    expected = F.mse_loss(model(noisy), model(clean))
    net = sg.attach(model, o.Hint(head=SAME), target=teacher)
    torch.testing.assert_close(local(net, noisy, local_target={"clean": clean}), expected)


@pytest.mark.parametrize("pick", [None, ("0", "1")])
def test_a_hint_for_each_level_of_a_pyramid(pick, local):
    def pyramid(width):
        parts = {"a": nn.Conv2d(1, width, 1), "b": nn.Conv2d(width, 2 * width, 2, 2)}
        return Wired(lambda self, x: {"0": (y := self.a(x)), "1": self.b(y)}, **parts)

    model, teacher, x = pyramid(2), pyramid(3), torch.randn(2, 1, 4, 4)
    net = sg.attach(model, o.Hint(), pick=("0", "1"), target=Teacher(teacher, pick=pick))
    found, hints = local(net, x), net.objectives[""]
    expected = sum(
        hint(model(x)[key], teacher(x)[key]) for key, hint in zip("01", hints, strict=True)
    )
    torch.testing.assert_close(found, expected)
    assert [hint.head.weight.shape for hint in hints] == [(3, 2), (6, 4)]


@pytest.mark.parametrize(
    ("name", "options"), [("Granite", {"logits_scaling": 8.0}), ("Cohere", {}), ("Gemma2", {})]
)
def test_an_exit_that_would_miss_a_factor(name, options):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    config = getattr(transformers, f"{name}Config")(**sizes, **options)
    model = transformers.AutoModelForCausalLM.from_config(config)
    objective = o.DenseCrossEntropy(head=nn.Sequential(model.model.norm, model.lm_head), shift=1)
    with pytest.raises(ValueError, match=r'layer "model.layers.0".*its logits'):
        sg.attach(model, {"model.layers.0": objective})


def test_soft_targets_are_chunked_as_soon_as_they_fill_more_than_a_chunk(monkeypatch):
    logits, target = torch.randn(1, 10, 200), torch.randn(1, 10, 200)
    expected = o.SoftTargets(channel_dim=-1)(logits, target)
    monkeypatch.setattr("sidegrad._kernels.logits._LOGITS_AT_ONCE", 8000)  # 5 soft rows
    monkeypatch.delattr("sidegrad._kernels.logits._total")  # which takes all rows at once
    torch.testing.assert_close(o.SoftTargets(channel_dim=-1)(logits, target), expected)
