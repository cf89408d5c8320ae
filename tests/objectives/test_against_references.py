import copy
from functools import partial

import pytest
import torch
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from tests.objectives import references as ref
from tests.steps import assert_matches_oracle, loss_of, wavy

pytestmark = pytest.mark.usefixtures("float64")

SHAPES = {"vectors": (6,), "1-D": (6, 5), "2-D": (6, 5, 4), "3-D": (6, 4, 3, 3)}


def labels():
    return torch.tensor([0, 1, -100, 2, 1, 0])


def images():
    return torch.rand(6, 2, 7, 7)


# The objective for a channel axis, its target, and its reference.
CASES = {
    "NTXent": (o.NTXent, lambda: None, ref.nt_xent),
    "CrossEntropy": (partial(o.CrossEntropy, 3), labels, ref.local_cross_entropy),
    "sim": (partial(o.PredSim, 3, "sim"), labels, ref.sim),
    "pred": (partial(o.PredSim, 3, "pred"), labels, ref.pred),
    "predsim": (partial(o.PredSim, 3), labels, ref.predsim),
    "Reconstruction": (o.Reconstruction, images, ref.reconstruction),
    "mse": (partial(o.Reconstruction, loss="mse"), images, ref.squared_reconstruction),
    "InfoPro": (o.InfoPro, lambda: (images(), labels()), ref.infopro),
    "ForwardForward": (lambda **_: o.ForwardForward(), labels, ref.forward_forward),
    "ChannelCompetition": (partial(o.ChannelCompetition, 3), labels, ref.competition),
    "Decorrelation": (partial(o.Decorrelation, 0.5), lambda: None, ref.decorrelation),
    "DRTP": (lambda **_: o.DRTP(3), labels, ref.drtp),
}
ALL = CASES | {
    "unsupervised": (partial(o.PredSim, mode="unsupervised"), lambda: None),
    "PatchInfoNCE": (partial(o.PatchInfoNCE, 2, 3), lambda: None),
}


def assert_same(objective, reference, output, target, **extra):
    """Compare the loss, and its gradients for the output and the head, at random parameters."""
    objective.prepare_local(output, target)
    trained = [p for p in objective.parameters() if p.requires_grad]
    for parameter in trained:
        nn.init.normal_(parameter, std=0.2)
    own, leaves = objective.state_dict(keep_vars=True), [output.requires_grad_(), *trained]
    losses = objective(output, target, **extra), reference(output, target, own)
    torch.testing.assert_close(*((loss, torch.autograd.grad(loss, leaves)) for loss in losses))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradients(name, shape):
    make, target, reference = CASES[name]
    assert_same(make(channel_dim=1), reference, torch.randn(6, *SHAPES[shape]), target())


@pytest.mark.parametrize("shape", [*SHAPES.values(), (3, 4, 4), (6, 1, 4)])
def test_unsupervised_predsim(shape):
    before = torch.randn(6, 4, 3, 3)
    objective = o.PredSim(mode="unsupervised", channel_dim=1)
    assert_same(objective, ref.unsupervised_sim, torch.randn(6, *shape), before, layer_input=before)


@pytest.mark.parametrize("shape", ["1-D", "2-D", "3-D"])
@pytest.mark.parametrize("hinge", [False, True])
def test_patches(shape, hinge):
    options = {"steps": 2, "negatives": 3, "hinge": hinge}
    objective = o.PatchInfoNCE(channel_dim=1, **options)
    generator = objective.draws.generator.clone_state()
    assert_same(
        objective, partial(ref.patches, **options), torch.randn(2, *SHAPES[shape]), generator
    )


def test_cross_entropy_with_any_head():
    head = nn.Sequential(nn.Flatten(), nn.Linear(30, 4), nn.Tanh())

    def reference(output, target, _):
        return nn.functional.cross_entropy(head(output), target, label_smoothing=0.1)

    objective = o.CrossEntropy(head=head, label_smoothing=0.1)
    assert_same(objective, reference, torch.randn(6, 6, 5), labels())


def test_predsim_pools_to_at_most_4096_features_and_starts_at_zero():
    objective = o.PredSim(10, "pred")
    loss = objective(torch.randn(2, 128, 16, 16), [0, 1])
    assert objective.classifier.weight.shape == (10, 4096)
    assert loss.item() == pytest.approx(torch.tensor(10.0).log().item())


def test_a_weighted_sum_gives_each_term_its_part():
    def spoiler(output, target, *, layer_input):
        return (output.relu_() * layer_input).mean() * target

    total = o.WeightedSum(
        (0.5, spoiler, lambda target: target["k"]),
        (2, o.CrossEntropy(3), "labels"),
        (-1, wavy),
    )
    before, target = torch.randn(6, 4), {"labels": labels(), "k": 3}

    def reference(output, _, own):
        own = {key.removeprefix("1."): value for key, value in own.items()}
        second = ref.local_cross_entropy(output, labels(), own)
        return 1.5 * (output.relu() * before).mean() + 2 * second - wavy(output)

    assert_same(total, reference, torch.randn(6, 4), target, layer_input=before)


@pytest.mark.parametrize("name", [name for name in ALL if name not in ("ForwardForward", "DRTP")])
def test_tokens_equal_maps_and_need_their_axis(name):
    make, target = ALL[name][0], ALL[name][1]()
    maps = torch.randn(6, 6, 5)

    def loss(output, **options):
        extra = {"layer_input": output.sin()} if name == "unsupervised" else {}
        return make(**options)(output, target, **extra)

    torch.testing.assert_close(loss(maps.mT, channel_dim=-1), loss(maps, channel_dim=1))
    with pytest.raises(ValueError, match="channel_dim=-1"):
        loss(maps)


def attached(name, **options):
    model = nn.Sequential(nn.Conv2d(2, 6, 1), nn.Conv2d(6, 6, 1))
    return sg.attach(model, {"?": ALL[name][0]()}, **options), ALL[name][1]()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("reach", ["layer", "isolated"])
def test_attached(name, reach, way):
    model = nn.Sequential(nn.Conv2d(2, 6, 1), nn.Conv2d(6, 6, 1), nn.Linear(4, 1))
    objectives, x = {"0": CASES[name][0](), "1": CASES[name][0]()}, torch.randn(6, 2, 5, 4)
    assert_matches_oracle(model, objectives, x, way, target=CASES[name][1](), reach=reach)


@pytest.mark.parametrize("name", ALL)
def test_state_loads_into_an_unsized_copy_and_the_global_generator_rests(name):
    (net, target), x = attached(name), torch.randn(6, 2, 5, 4)
    torch.manual_seed(5)
    other, before = attached(name)[0], torch.get_rng_state()
    other.load_state_dict(copy.deepcopy(net).state_dict())
    net(x, local_target=target).sum().backward()
    assert torch.equal(before, torch.get_rng_state())
    other.load_state_dict(net.state_dict())
    losses = [each(x, local_target=target, return_local_loss=True)[1] for each in (net, other)]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_constant_outputs_give_finite_gradients(name, fill):
    net, target = attached(name, reach="isolated")
    for parameter in net.model.parameters():
        nn.init.constant_(parameter, fill)
    net(torch.zeros(6, 2, 5, 4), local_target=target).sum().backward()
    assert all(p.grad.abs().max() < 1e6 for p in net.parameters())


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("precision", ["autocast", "held"])
def test_bfloat16(name, precision, way, device):
    net, target = attached(name)
    dtype = torch.float32 if precision == "autocast" else torch.bfloat16
    x = torch.randn(6, 2, 5, 4, dtype=dtype)
    with torch.autocast(device.type, torch.bfloat16, enabled=precision == "autocast"):
        loss = loss_of(net.to(dtype), way, x, local_target=target)
    loss.backward()
    assert all(p.grad.isfinite().all() and p.dtype == dtype for p in net.parameters())


@pytest.mark.parametrize("name", ALL)
def test_no_value_is_read_on_the_host(name, way):
    with torch.device("meta"):
        net, target = attached(name, reach="isolated")
        loss_of(net, way, torch.empty(6, 2, 5, 4), local_target=target).backward()
    assert all(p.grad.is_meta for p in net.parameters())


@pytest.mark.parametrize("name", [name for name in ALL if ALL[name][1]() is not None])
@pytest.mark.parametrize("batch", [None, 4])
def test_a_missing_or_short_target_is_an_error_in_forward(name, batch):
    net, target = attached(name)
    with pytest.raises(ValueError, match=r'(?s)Expected.*found.*layer "0"'):
        net(torch.randn(batch or 6, 2, 5, 4), local_target=batch and target)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: o.NTXent()(torch.ones(3, 2)), "2 views of each sample"),
        (lambda: o.NTXent(views=1), "at least 2"),
        (lambda: o.CrossEntropy(), "either classes"),
        (lambda: o.CrossEntropy(head=nn.Tanh())(torch.ones(1, 2, 2), [0]), "Pool or flatten"),
        (lambda: o.PredSim(), "classes must be a positive integer"),
        (lambda: o.PredSim(3, "both"), "mode must be"),
        (lambda: o.PredSim(3, beta=2), "beta must lie"),
        (lambda: o.Reconstruction(nn.Tanh())(torch.ones(1, 2), torch.ones(1, 3)), "Resize"),
        (lambda: o.PatchInfoNCE()(torch.ones(1, 2, 6, 6)), "Lower steps"),
        (lambda: o.ChannelCompetition(3)(torch.ones(1, 4), [0]), "a multiple of 3"),
        (lambda: o.WeightedSum(), "at least one term"),
        (lambda: o.WeightedSum(wavy), r"term 0 as \(weight, objective\)"),
        (lambda: o.WeightedSum((1, wavy, "y"))(torch.ones(1), {}), "takes the part 'y'"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("mode", ["sim", "unsupervised"])
def test_predsim_on_a_batch_too_large_to_pair(mode, monkeypatch):
    monkeypatch.setattr("sidegrad.objectives._predsim._MOST_PAIRED", 4)
    output, before, target = torch.randn(18, 6), torch.randn(18, 4), labels().repeat(3)
    if mode == "sim":
        assert_same(o.PredSim(3, mode), ref.sim, output, target)
    else:
        assert_same(o.PredSim(mode=mode), ref.unsupervised_sim, output, before, layer_input=before)
