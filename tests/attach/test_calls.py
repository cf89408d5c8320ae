import gc
import weakref
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import Wired, half_square, loss_of, one, toy, toy_grads, wavy

Pair = namedtuple("Pair", "y extra")


@dataclass(frozen=True, slots=True)
class Result:
    y: torch.Tensor


STRUCTURES = {
    "tuple": (lambda y: (None, y.long(), y), lambda out: out[2]),
    "nested": (lambda y: {"a": [1, (y, y.detach())]}, lambda out: out["a"][1][0]),
    "named tuple": (lambda y: Pair(y, "text"), lambda out: out.y),
    "torch's tuple": (lambda y: y.max(0), lambda out: out.values),
    "dataclass": (Result, lambda out: out.y),
    "object": (lambda y: SimpleNamespace(y=y), lambda out: out.y),
    "distribution": (lambda y: torch.distributions.Normal(y, 1), lambda out: out.mean),
    "view changed in place": (lambda y: y[0], lambda out: out.relu_()),
}


@pytest.mark.parametrize("structure", STRUCTURES)
def test_output_of_any_structure(structure, way):
    pack, unpack = STRUCTURES[structure]
    net = sg.attach(Wired(lambda self, x: pack(self.f(x)), f=toy()), {"f.1": half_square})
    assert type(net(one())) is type(pack(one()))
    loss_of(net, way, one(), task=lambda out: unpack(out).sum()).backward()
    assert toy_grads(net) == (3, 14)


def test_a_loss_on_several_outputs_injects_once():
    net = sg.attach(Wired(lambda s, x: ((y := s.f(x)), y, 2 * y), f=toy()), {"f.1": half_square})
    first, same, second = net(one())
    assert first is same
    (first + second).backward()
    assert toy_grads(net) == (9, 6 + 12)


@pytest.mark.parametrize("pick", ["y", lambda out: out["y"]])
def test_pick_by_key_or_function(pick, way):
    model = Wired(lambda self, x: {"x": x, "y": self.f(x)}, f=toy())
    net = sg.attach(model, half_square, pick=pick)
    loss_of(net, way, x=one(), task=lambda out: out["y"].sum()).backward()
    assert toy_grads(net) == (21, 14)


def test_no_grad_skips_injection_but_not_the_returned_loss():
    net = sg.attach(toy(), {"1": half_square}, weight=0.5)
    with torch.no_grad():
        assert (net(one()), net.losses) == (6, {})
        assert (net(one(), return_local_loss=True), net.losses) == ((6, 9), {"1": 18})
        net(2 * one())
    assert net.losses == net.metrics() == {}


def test_losses_are_never_stale():
    net = sg.attach(toy(), {"1": half_square})
    net(one()).backward()
    kept = net.losses
    first, second = net(2 * one()), net(3 * one())
    assert (net.losses, kept) == ({}, {"1": 18})
    second.backward()
    assert net.losses == {"1": 162}
    first.backward()
    assert net.losses == {"1": 72}


def test_zero_weight_skips_the_objective(way):
    net = sg.attach(toy(), {"1": pytest.fail}, weight=0)
    loss_of(net, way, one()).backward()
    assert (toy_grads(net), net.losses) == ((3, 2), {})


def test_bad_assignments_change_no_weight():
    net = sg.attach(toy(), {"1": wavy})
    with pytest.raises(KeyError, match=r"'0' has no objective.*\['1'\]"):
        net.weights["0"] = 1
    with pytest.raises(ValueError, match='weight of layer "1" must be a finite'):
        net.weights["1"] = float("nan")
    assert net.weights == {"1": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"local_scale": float("inf")}, "finite"),
        ({"local_scale": torch.ones(2)}, "scalar"),
        ({"local_scale": 2, "return_local_loss": True}, "injection only"),
    ],
)
def test_bad_scales(options, message):
    with pytest.raises(ValueError, match=f"local_scale.*{message}"):
        sg.attach(toy(), {"1": wavy})(one(), **options)


def test_a_module_that_never_ran(way):
    net = sg.attach(nn.MultiheadAttention(2, 1), {nn.Linear: wavy})
    with pytest.raises(RuntimeError, match=r'"out_proj" has an .* never ran.*select the parent'):
        loss_of(net, way, *torch.ones(3, 1, 2))


def test_a_module_that_ran_without_grad(way):
    model = Wired(torch.no_grad()(lambda self, x: self.f(x)), f=toy())
    with pytest.raises(RuntimeError, match=r'layer "f\.1" ran without grad'):
        loss_of(sg.attach(model, {"f.1": wavy}), way, one())


@pytest.mark.parametrize(
    ("result", "pick", "message"),
    [
        (lambda y: (y, y), None, r'found a tuple of 2.*pick=\{"b": 0\}'),
        (lambda y: None, None, "found None"),
        (lambda y: y.long(), None, "floating-point.*int64"),
        (lambda y: (y, y), 2, "pick=2 failed"),
        (lambda y: y, 0, "a tensor has no parts"),
    ],
)
def test_outputs_that_no_objective_can_take(result, pick, message, way, reach):
    model = Wired(lambda self, x: self.b(x), b=Wired(lambda self, x: result(self.f(x)), f=toy()))
    with pytest.raises(TypeError, match=f'layer "b".*{message}'):
        loss_of(sg.attach(model, {"b": wavy}, pick=pick, reach=reach), way, one())


def test_an_output_that_cannot_carry_gradients():
    net = sg.attach(Wired(lambda self, x: self.f(x).argmax(), f=toy()), {"f.1": wavy})
    with pytest.raises(TypeError, match=r'layer "f\.1".*return_local_loss=True'):
        net(one())


@pytest.mark.parametrize("name", ["0", "0.1"])
def test_a_loss_that_bypasses_the_output_is_refused(name):
    model, features = nn.Sequential(toy(), nn.Tanh()), []
    model[0].register_forward_hook(lambda _, __, output: features.append(output))
    net = sg.attach(model, {name: half_square})
    net(one())
    with pytest.raises(RuntimeError, match=f'reached layer "{name}" without passing through'):
        features.pop().backward()
    (0 * net(one()) + features.pop()).backward()
    assert toy_grads(net) == (21 if name == "0" else 3, 14)


@pytest.mark.parametrize("name", ["1", ""])
def test_the_step_after_an_exception_is_right(name, way):
    net = sg.attach(toy(), {name: lambda y, divisor: y.square().sum() * (1 / divisor)})
    with pytest.raises(RuntimeError, match="shapes"):
        loss_of(net, way, torch.ones(1, 2), local_target=2)
    with pytest.raises(ZeroDivisionError):
        loss_of(net, way, one(), local_target=0).backward()
    net.zero_grad()
    net.model(one()).backward()
    loss_of(net, way, one(), local_target=2).backward()
    assert toy_grads(net) == (3 + (3 if name else 21), 2 + 14)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("name", ["1", ""])
def test_a_step_is_freed_without_the_garbage_collector(way, backward, name):
    net = sg.attach(toy(), {name: half_square})
    x, target = one(), one()
    alive = [weakref.ref(x), weakref.ref(target)]
    gc.disable()
    try:
        loss = loss_of(net, way, x, local_target=target)
        if backward:
            loss.backward()
        del x, target, loss
        assert [ref() for ref in alive] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["f.1", "f"])
def test_a_checkpoint_drops_the_objectives_copy_too(name):
    storages = []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if operator is torch.ops.aten.clone.default:
                storages.append(weakref.ref(result.untyped_storage()))
            return result

    model = Wired(lambda self, x: checkpoint(self.f, x, use_reentrant=False), f=toy())
    with Copies():
        output = sg.attach(model, {name: half_square})(one())
    assert [ref() for ref in storages] == [None]
    output.backward()
    assert toy_grads(model)[1] == 14


def test_metrics_are_flat_detached_scalars_that_later_steps_leave_alone():
    model, weight = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), torch.tensor(0.5)
    objectives = dict.fromkeys(["", "0", "1"], lambda output, _: output.square().mean())
    net = sg.attach(model, objectives, weight={"": 0, "0": weight, "1": sg.Share(0.25)})
    assert list(net.metrics()) == ["weight/model", "weight/0", "share/1"]
    net(torch.randn(4, 3)).sum().backward()
    found, balance = net.metrics(), net.balance["1"]
    expected = {f"loss/{name}": net.losses[name].item() for name in "01"}
    expected |= {"weight/model": 0, "weight/0": 0.5, "share/1": 0.25}
    for field in ("task_norm", "local_norm", "cosine"):
        expected[f"balance/1/{field}"] = getattr(balance, field).item()
    weight.fill_(2)
    net(torch.randn(4, 3)).sum().backward()
    assert {key: value.item() for key, value in found.items()} == expected
    assert not any(value.requires_grad or value.ndim for value in found.values())
