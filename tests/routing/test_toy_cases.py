"""Weights (2, 3), input 1, the output as the task's loss, and y^2 / 2 on the second layer."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import Wired, half_square, loss_of, one, toy, toy_grads


@pytest.fixture(params=["linear", "block"])
def model(request):
    """The toy net, with its second layer on each route."""
    model = toy()
    if request.param == "block":
        model[1] = nn.Sequential(model[1])
    return model


def rewired(model, wiring):
    return Wired(lambda self, x: wiring(self.a, self.b, x), a=model[0], b=model[1])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (3, 14)),
        ({"reach": "upstream"}, (21, 14)),
        ({"weight": 0.5}, (3, 8)),
        ({"weight": -1}, (3, -10)),
    ],
)
def test_reach_and_weight(model, way, options, expected):
    net = sg.attach(model, {"1": half_square}, **options)
    loss_of(net, way, one()).backward()
    assert toy_grads(model) == expected
    assert net.losses == {"1": 18}
    assert not net.losses["1"].requires_grad


@pytest.mark.parametrize("scale", ["number", "tensor", "returned"])
def test_accumulation(model, scale):
    net = sg.attach(model, {"1": half_square})
    for _ in range(2):
        if scale == "returned":
            loss = loss_of(net, "returned", one())
        else:
            loss = net(one(), local_scale=0.5 if scale == "number" else torch.tensor([0.5]))
        (loss / 2).backward()
    assert toy_grads(model) == (3, 14)


def test_scale_and_weight_are_those_of_the_forward(model):
    net, scale = sg.attach(model, {"1": half_square}), torch.tensor(1.0)
    output = net(one(), local_scale=scale)
    scale.mul_(5)
    net.weights["1"] = 7
    output.backward()
    assert toy_grads(model) == (3, 14)


@pytest.mark.parametrize("half", [False, True])
def test_grad_scaler(model, way, half, device):
    net = sg.attach(model, {"1": half_square})
    optimizer = torch.optim.SGD(net.parameters())
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    scaling = {"local_scale": scaler} if way == "injected" else {}
    with torch.autocast(device.type, torch.float16, enabled=half):
        loss = loss_of(net, way, one(), **scaling)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    assert toy_grads(model) == (3, 14)


def test_output_detached_later(model, way):
    model = rewired(model, lambda a, b, x: b(a(x)).detach())
    loss_of(sg.attach(model, {"b": half_square}), way, one()).backward()
    assert toy_grads(model) == (None, 12)


def test_inside_a_checkpoint(model, way):
    calls = []

    def objective(output, target):
        calls.append(output)
        return half_square(output, target)

    model = rewired(model, lambda a, b, x: checkpoint(b, a(x), use_reentrant=False))
    net = sg.attach(model, {"b": objective})
    loss_of(net, way, one()).backward()
    assert (toy_grads(model), net.losses, len(calls)) == ((3, 14), {"b": 18}, 1)


def test_inside_a_reentrant_checkpoint(model, way):
    model = rewired(model, lambda a, b, x: checkpoint(b, a(x), use_reentrant=True))
    with pytest.raises(RuntimeError, match=r'layer "b" ran without grad.*use_reentrant=False'):
        loss_of(sg.attach(model, {"b": half_square}), way, one())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_around_the_wrapper(model, way, reentrant):
    net = sg.attach(model, {"1": half_square})
    x = one().requires_grad_()
    checkpoint(lambda x: loss_of(net, way, x), x, use_reentrant=reentrant).backward()
    assert (toy_grads(model), net.losses) == ((3, 14), {"1": 18})


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_attached_after_compiling(model, way, backend):
    torch.compiler.reset()
    model.compile(backend=backend)
    model(one())
    loss_of(sg.attach(model, {"1": half_square}), way, one()).backward()
    assert toy_grads(model) == (3, 14)


@pytest.mark.compiles
def test_compiled_with_a_weight_schedule(model, way):
    torch.compiler.reset()
    net = sg.attach(model, {"1": half_square})
    compiled = torch.compile(net, backend="aot_eager")
    for weight, expected in [(0, (3, 2)), (1, (3, 14)), (0.5, (3, 8)), (0.25, (3, 5))]:
        net.zero_grad()
        net.weights["1"] = weight
        loss_of(compiled, way, one()).backward()
        assert toy_grads(model) == expected
        assert net.losses == ({"1": 18} if weight else {})


@pytest.mark.parametrize("as_block", [False, True])
def test_objective_sees_the_output_before_an_in_place_relu(way, reach, as_block):
    seen, layer = [], nn.Linear(1, 2, bias=False)
    layer.weight.data = torch.tensor([[-1.0], [2.0]])

    def objective(output, target):
        seen.append(output.tolist())
        return half_square(output, target)

    model = nn.Sequential(nn.Sequential(layer) if as_block else layer, nn.ReLU(inplace=True))
    loss_of(sg.attach(model, {"0": objective}, reach=reach), way, one()).backward()
    assert seen == [[[-1, 2]]]
    assert layer.weight.grad.tolist() == [[-1], [3]]


def test_training_a_deep_copy_leaves_the_original(model, way):
    net = sg.attach(model, {"1": half_square})
    pending = loss_of(net, way, one())
    twin = copy.deepcopy(net)
    loss_of(twin, way, 2 * one()).backward()
    assert (toy_grads(twin), twin.losses) == ((6, 52), {"1": 72})
    assert toy_grads(model) == (None, None)
    pending.backward()
    assert (toy_grads(model), net.losses) == ((3, 14), {"1": 18})


def test_layer_called_twice(model, way):
    model = rewired(model, lambda a, b, x: b(b(a(x))))
    net = sg.attach(model, {"b": half_square})
    loss_of(net, way, one()).backward()
    assert toy_grads(model) == (9, 12 + 6 * 2 + 18 * 6)
    assert net.losses == {"b": 18 + 162}


def test_each_backward_of_one_graph_injects_once(model):
    net = sg.attach(model, {"1": half_square})
    output = net(one())
    output.backward(retain_graph=True)
    output.backward()
    assert (toy_grads(model), net.losses) == ((6, 28), {"1": 18})


def test_two_forwards_keep_their_own_targets(model, way):
    net = sg.attach(model, {"1": lambda y, target: (y * target).sum()})
    first, second = (loss_of(net, way, one(), local_target=t) for t in (10, 100))
    (first + second).backward()
    assert toy_grads(model) == (6, 4 + 20 + 200)
    assert net.losses == {"1": 600}


def test_autograd_grad_gets_the_gradients_and_writes_none(model, way):
    net = sg.attach(model, {"1": half_square})
    grads = torch.autograd.grad(loss_of(net, way, one()), list(net.parameters()))
    assert [g.item() for g in grads] == [3, 14]
    assert toy_grads(model) == (None, None)


def test_parameter_hooks_run_once_on_the_whole_gradient(model, way):
    seen = []
    next(model[1].parameters()).register_hook(lambda g: seen.append(g.item()) or 2 * g)
    loss_of(sg.attach(model, {"1": half_square}), way, one()).backward()
    assert (seen, toy_grads(model)) == ([14], (3, 28))


def test_eval_mode_trains_too(model, way):
    loss_of(sg.attach(model, {"1": half_square}).eval(), way, one()).backward()
    assert toy_grads(model) == (3, 14)
