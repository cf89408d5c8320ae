"""Injection gives what the returned loss gives, though its objectives run later and elsewhere."""

import contextvars
import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from sidegrad import objectives
from tests.steps import Wired, half_square, lin, loss_of, one, toy_grads, wavy

pytestmark = pytest.mark.device


def test_context_variables(way):
    gain = contextvars.ContextVar("gain", default=1)
    net = sg.attach(lin(2), lambda y, _: gain.get() * half_square(y, _))
    token = gain.set(10)
    loss = loss_of(net, way, one())
    gain.reset(token)
    loss.backward()
    assert toy_grads(net) == (21,)


def test_the_default_device(way, device):
    net = sg.attach(lin(2), lambda y, _: half_square(y @ torch.eye(1), _))
    loss_of(net, way, one()).backward()
    assert toy_grads(net) == (3,)

    seen = []
    net, x = sg.attach(lin(2), lambda y, _: seen.append(torch.eye(1).is_meta) or y.sum()), one()
    with torch.device("meta"):
        loss = loss_of(net, way, x)
    loss.backward()
    assert seen == [True]


class Remembers(nn.Module):
    """Half the squared distance to the previous output."""

    def __init__(self):
        super().__init__()
        self.register_buffer("memory", one())

    def forward(self, output, target):
        previous, self.memory = self.memory, output.detach().clone()
        return half_square(output - previous, target)


@pytest.mark.parametrize("runs", ["one call", "a checkpoint", "two calls", "backwards reversed"])
def test_an_objective_with_state_runs_in_the_order_of_forward(runs, way, reach):
    def run(self, *inputs):
        layer = partial(checkpoint, self.f, use_reentrant=False) if "check" in runs else self.f
        return sum(map(layer, inputs))

    net = sg.attach(Wired(run, f=lin(1)), {"f": Remembers()}, reach=reach)
    if runs in ("one call", "a checkpoint"):
        losses = [loss_of(net, way, one(), 3 * one())]
    else:
        losses = [loss_of(net, way, x) for x in (one(), 3 * one())]
    for loss in [sum(losses)] if runs == "two calls" else losses[::-1]:
        loss.backward()
    assert (toy_grads(net), net.objectives["f"].memory) == ((10,), 3)


def test_state_that_layers_share_and_a_second_backward(way):
    shared = Remembers()
    first, second = (Wired(lambda self, y, _: self.part(y, _), part=shared) for _ in range(2))
    net = sg.attach(nn.Sequential(lin(2), lin(3)), {"0": first, "1": second})
    loss = loss_of(net, way, one())
    loss.backward(retain_graph=True)
    loss.backward()
    assert (toy_grads(net), shared.memory) == ((2 * (3 + 1), 2 * (2 + 8)), 6)


def test_state_in_a_functional_layer():
    weight, objective = one().requires_grad_(), Remembers()
    sum(sg.functional.linear(x * one(), weight, objective=objective) for x in (1, 3)).backward()
    assert (weight.grad, copy.deepcopy(objective).memory) == (10, 3)


def test_a_forward_that_is_dropped_or_outdated_holds_up_no_other():
    objective = Wired(lambda s, y, _: s.part(s.k * y, _), part=Remembers(), k=nn.Parameter(one()))
    net = sg.attach(lin(1), objective)
    net(5 * one())
    outdated = net(7 * one())
    objective.k.detach().mul_(1)
    net(3 * one()).backward()
    assert (toy_grads(net.model), objective.part.memory) == ((3 + 6,), 3)
    with pytest.raises(RuntimeError, match="changed in place"):
        outdated.backward()


def set_weight(objective):
    objective.weights[0] = 5


CHANGES = {
    "weights": (lambda: objectives.WeightedSum((1, wavy)), set_weight),
    "temperature": (objectives.SupCon, lambda objective: setattr(objective, "temperature", 5)),
    "beta": (lambda: objectives.PredSim(2), lambda objective: setattr(objective, "beta", 0.1)),
    "mode": (lambda: objectives.CrossEntropy(head=nn.BatchNorm1d(3)), nn.Module.eval),
}


@pytest.mark.parametrize("change", CHANGES)
def test_our_own_settings_count_as_they_were_in_forward(change):
    make, edit = CHANGES[change]
    net, x = sg.attach(nn.Linear(2, 3), make()), torch.randn(4, 2)
    twin = copy.deepcopy(net)
    loss_of(twin, "returned", x, local_target=[0, 0, 1, 1]).backward()
    loss = loss_of(net, "injected", x, local_target=[0, 0, 1, 1])
    for each in (net, twin):
        edit(each.objectives[""])
    loss.backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (net, twin)))
    assert repr(net) == repr(twin)
    assert net.objectives[""].training == twin.objectives[""].training


def test_a_users_own_attribute_is_read_in_backward():
    objective = Wired(lambda self, y, _: self.gain * half_square(y, _), gain=1)
    output = sg.attach(layer := lin(2), objective)(one())
    objective.gain = 10
    output.backward()
    assert toy_grads(layer) == (21,)


def test_an_objective_that_works_in_place_serves_two_backwards(way, reach):
    def objective(y, _, layer_input):
        return (y.relu_() * layer_input.mul_(2)).sum() / 2

    net = sg.attach(lin(2), objective, reach=reach)
    loss = loss_of(net, way, one())
    loss.backward(retain_graph=True)
    loss.backward()
    assert toy_grads(net) == (4,)


def test_a_leaf_that_the_objective_makes_for_itself(way):
    net = sg.attach(lin(2), lambda y, _: torch.tensor(0.0, requires_grad=True) + half_square(y, _))
    loss_of(net, way, one()).backward()
    assert toy_grads(net) == (3,)
