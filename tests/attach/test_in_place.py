"""`inplace=True`, `ModelLoss`, a second `attach`, and `sg.remove`."""

import copy
import gc
import inspect
import io
from functools import partial
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from sidegrad.targets import Argument, Teacher
from tests.compiling import Counting

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("float64")]
LABELS = Argument("batch", pick="y")


class Model(nn.Module):
    """It takes a dict, calls itself for the logits, and returns a loss for each sample."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 2)

    def features(self, x):
        return self.second(self.first(x).tanh())

    def forward(self, batch):
        if not isinstance(batch, dict):
            return self.last(self.features(batch))
        logits = self(batch["x"])
        return {"loss": F.cross_entropy(logits, batch["y"], reduction="none"), "logits": logits}


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))

    def forward(self, output, target):
        return F.cross_entropy(self.layers(output), target)


def batch(seed=0, size=6):
    return {
        "x": torch.arange(3.0 * size).add(seed).sin().view(size, 3),
        "y": torch.arange(size) % 2,
    }


def build(reach="layer", **options):
    model, head = Model(), Head()
    plain = nn.ModuleList(copy.deepcopy((model, head)))
    options = {"target": LABELS, "inplace": True, "local_scale": sg.ModelLoss("loss")} | options
    return model, sg.attach(model, {"second": head}, reach=reach, **options), plain


def by_hand(plain, data, reach="layer"):
    """The model's loss for each sample, plus the local loss."""
    model, head = plain
    hidden = model.first(data["x"]).tanh()
    output = model.second(hidden)
    local = head(model.second(hidden.detach()) if reach == "layer" else output, data["y"])
    logits = model.last(output.detach() if reach == "isolated" else output)
    return F.cross_entropy(logits, data["y"], reduction="none"), local


def assert_same_gradients(net, plain):
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (net, plain)))


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
@pytest.mark.parametrize("how", ["eager", "early", "compiled", "compiled in place"])
def test_the_factor_of_the_models_loss(reach, how, monkeypatch):
    monkeypatch.setattr("sidegrad._engine.early._LARGE", 0 if how == "early" else 2**15)
    model, net, plain = build(reach)
    counter = Counting()
    if how == "compiled in place":
        model.compile(backend=counter)
    call = torch.compile(model, backend=counter) if how == "compiled" else model
    for seed, factor in enumerate((0.25, 1024.0, 3.0)):
        (factor * call(batch(seed))["loss"].sum()).backward()
        losses, local = by_hand(plain, batch(seed), reach)
        (factor * (losses.sum() + local)).backward()
    assert_same_gradients(net, plain)
    torch.testing.assert_close(net.losses["second"], local.detach())
    assert bool(counter.runs) == ("compiled" in how)
    torch.optim.SGD(net.parameters(), 0.1).step()  # accumulation needs no number


def test_a_mean_of_the_losses_and_two_views_of_different_sizes():
    model, net, plain = build()
    views = batch(0, 6), batch(1, 4)
    sum(output["loss"].sum() for output in model(sg.Views(*views))).div(5).backward()
    sum(losses.sum() + local for losses, local in map(partial(by_hand, plain), views)).div(
        5
    ).backward()
    assert_same_gradients(net, plain)


def test_views_of_different_sizes_are_refused_where_samples_are_paired():
    views = sg.Views(torch.ones(4, 3), torch.ones(1, 3))
    with pytest.raises(ValueError, match=r"(?s)batch sizes \[4, 1\].*the model itself"):
        sg.attach(nn.Linear(3, 3), o.NTXent())(views)
    teacher = Teacher(nn.Linear(3, 3), swap_views=True)
    with pytest.raises(ValueError, match=r"the model itself.*swap_views.*\[4, 1\]"):
        sg.attach(nn.Linear(3, 3), F.mse_loss, target=teacher)(views)


@pytest.mark.parametrize(
    ("pick", "message"),
    [
        (None, "finds 2 tensors"),
        ("total", "finds no loss"),
        (lambda d: d["loss"].sum(), "a new tensor"),
    ],
)
def test_a_loss_that_cannot_be_found(pick, message):
    with pytest.raises(TypeError, match=f'layer "second".*{message}'):
        build(local_scale=sg.ModelLoss(pick))[0](batch())


def test_a_backward_that_misses_the_picked_loss():
    with pytest.raises(RuntimeError, match=r'layer "second".*ModelLoss'):
        build()[0](batch())["logits"].sum().backward()


def test_the_wrappers_keywords_and_the_models_hooks():
    model, net, plain = build(target=None, local_scale=0.5)
    seen = []
    model.register_forward_hook(lambda *_: seen.append(None))
    x, y = batch().values()
    losses, local = by_hand(plain, batch())
    torch.testing.assert_close(model(x, local_target=y, return_local_loss=True)[1], local)
    for call in (model, net):
        (F.cross_entropy(call(x, local_target=y), y) / 2).backward()
    (losses.mean() + local).backward()
    assert_same_gradients(net, plain)
    with torch.no_grad():
        torch.testing.assert_close(model(x, local_target=y), model(x))
    assert len(seen) == 5


def test_the_model_stays_what_it_was():
    model, net, (bare, _) = build()
    assert (type(model), list(model.state_dict())) == (Model, list(bare.state_dict()))
    assert inspect.signature(model.forward) == inspect.signature(bare.forward)
    del net
    gc.collect()
    twin = copy.deepcopy(model)
    for each in (model, twin, bare):
        each(batch())["loss"].sum().backward()
    assert_same_gradients(twin, bare)
    assert not torch.allclose(model.second.weight.grad, bare.second.weight.grad)
    for each in (model, twin):
        torch.save(each, file := io.BytesIO())
        assert b"sidegrad" not in file.getvalue()


def test_a_copy_of_the_wrapper_is_in_place_too():
    _, net, plain = build()
    twin = copy.deepcopy(net)
    twin.model(batch())["loss"].sum().backward()
    losses, local = by_hand(plain, batch())
    (losses.sum() + local).backward()
    assert_same_gradients(twin, plain)
    assert all(p.grad is None for p in net.parameters())


def test_a_trainer_that_binds_the_forwards_function_to_the_model():
    model, net, _ = build()
    function = model.forward.__func__
    model.forward = MethodType(lambda *args: function(*args), model)
    copy.deepcopy(model)(batch())["loss"].sum().backward()
    assert net.losses == {}
    model(batch())["loss"].sum().backward()
    assert list(net.losses) == ["second"]
    sg.remove(model).features(batch()["x"])


def test_a_layer_that_runs_outside_a_call():
    model, *_ = build()
    with pytest.raises(RuntimeError, match=r'layer "second" ran with grad outside.*no_grad'):
        model.features(batch()["x"])
    with torch.no_grad():
        model.features(batch()["x"])


@pytest.mark.parametrize("set_to_none", [True, False])
def test_clearing_the_models_gradients_clears_the_heads(set_to_none):
    model, net, plain = build()
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (net, plain)]
    for seed in range(6):
        model(batch(seed))["loss"].sum().backward()
        losses, local = by_hand(plain, batch(seed))
        (losses.sum() + local).backward()
        assert_same_gradients(net, plain)
        if seed % 2:
            for optimizer, owner in zip(optimizers, (model, plain), strict=True):
                optimizer.step()
                owner.zero_grad(set_to_none)


def test_a_head_with_an_optimizer_of_its_own_keeps_its_gradients():
    model, net, _ = build()
    optimizer, head = torch.optim.SGD(model.parameters(), 0), net.objectives["second"]
    own, bias, grads = torch.optim.SGD(head.parameters(), 0), head.layers[1].bias, []
    own.step()
    for _ in range(3):
        model(batch())["loss"].sum().backward()
        grads.append(bias.grad.clone())
        optimizer.step(), optimizer.zero_grad()
    torch.testing.assert_close(grads[2], 3 * grads[0])


def test_the_heads_follow_the_models_mode_and_device(device):
    with torch.device("cpu"):
        model, teacher = nn.Linear(3, 4), nn.Linear(3, 5)
        net = sg.attach(model, o.Hint(), target=Teacher(teacher), inplace=True)
        net.initialize(torch.ones(2, 3))
    model.to(device).eval()(torch.ones(2, 3)).sum().backward()
    assert not any(module.training for module in net.modules())
    assert {p.device for p in (*net.parameters(), *teacher.parameters())} == {device}


def test_a_second_attach_replaces_the_first():
    model, first, plain = build(inplace=False)
    with pytest.raises(ValueError, match="reach"):  # a refused one leaves it as it is
        sg.attach(model, {"second": Head()}, reach="all")
    first(batch())
    second = sg.attach(model, {"second": copy.deepcopy(plain[1])}, target=LABELS, reach="upstream")
    with pytest.raises(RuntimeError, match="replaced by a later attach"):
        first(batch())
    second(batch())["loss"].sum().backward()
    losses, local = by_hand(plain, batch(), "upstream")
    (losses.sum() + local).backward()
    assert_same_gradients(second, plain)
    assert not any("forward" in vars(module) for module in second.remove().modules())


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("layer", ["", "second"])
def test_remove_needs_no_wrapper(inplace, layer):
    model = Model()
    sg.attach(model, {layer: lambda y, _: y.sum()}, inplace=inplace)(torch.ones(2, 3))
    if inplace:
        with pytest.raises(ValueError, match=r"sg\.remove\(model\)"):
            sg.attach(model, {"first": lambda y, _: y.sum()})
    gc.collect()
    assert sg.remove(model) is model
    assert not any("forward" in vars(module) for module in model.modules())
    assert sg.remove(sg.attach(model, {layer: lambda y, _: y.sum()})) is model
