"""Injection gives what the returned loss gives, though its objectives run later and elsewhere."""

import contextvars
import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import Wired, half_square, lin, loss_of, one, toy_grads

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


def test_state_changes_in_every_forward_whether_or_not_a_backward_follows(way):
    net = sg.attach(lin(1), objective := Remembers())
    loss_of(net, way, 7 * one())
    loss_of(net, way, 3 * one()).backward()
    assert (toy_grads(net.model), objective.memory) == ((3 + 3 * (3 - 7),), 3)
