"""When objectives run, in steps that mix the routes."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import Wired, half_square, lin, loss_of, one, toy_grads

pytestmark = pytest.mark.device


class Remembering(nn.Module):
    """Half the squared distance to the previous output that `memory` saw."""

    def __init__(self, memory):
        super().__init__()
        self.memory = memory

    def forward(self, output, target):
        loss = half_square(output - self.memory.value, target)
        self.memory.value = output.detach().clone()
        return loss


def memory():
    module = nn.Module()
    module.register_buffer("value", torch.zeros(1, 1))
    return module


def test_objectives_after_a_cut_run_in_their_own_layers_backward():
    model, events = nn.Sequential(lin(2), lin(3), lin(5)), []

    def noting(name):
        return lambda y, _: events.append(f"loss {name}") or y.sum()

    for i in (1, 2):
        model[i].weight.register_hook(lambda _, i=i: events.append(f"grad {i}"))
    output = sg.attach(model, {name: noting(name) for name in "012"}, reach={"0": "isolated"})(
        one().expand(2**16, 1)
    )
    assert events == ["loss 0"]
    output.sum().backward()
    assert events == ["loss 0", "loss 2", "grad 2", "loss 1", "grad 1"]


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_cut_waits_for_an_earlier_call_with_the_same_state(way, checkpointed):
    def wiring(self, x):
        first = self.a(x)
        return checkpoint(self.b, first, use_reentrant=False) if checkpointed else self.b(first)

    shared = memory()
    objectives = {"a": Remembering(shared), "b": Remembering(shared)}
    net = sg.attach(Wired(wiring, a=lin(2), b=lin(3)), objectives, reach={"a": "isolated"})
    sum(loss_of(net, way, k * one(), task=lambda y: 0 * y.sum()) for k in (1, 2)).backward()
    # The outputs are 2, 6, 4 and 12, so the distances are 2, 4, -2 and 8.
    assert toy_grads(net) == (2 * 1 - 2 * 2, 4 * 2 + 8 * 4)
    assert shared.value == 12


def test_a_failed_call_takes_no_turn(way):
    shared = memory()
    model = Wired(lambda self, x, key: {0: self.f(x)}[key], f=lin(2))
    net = sg.attach(model, {"f": Remembering(shared)})
    with pytest.raises(KeyError) as kept:  # as a notebook keeps the last traceback
        loss_of(net, way, 10 * one(), 1)
    loss_of(net, way, one(), 0).backward()
    assert (toy_grads(net), kept.type) == ((3,), KeyError)


def test_a_pass_through_a_module_does_not_run_its_earlier_runs():
    cell, passes = nn.Sequential(nn.LayerNorm(2), nn.Linear(2, 2)), []

    def wiring(self, x):
        for _ in range(6):
            x = self.cell(x.sin())
            x.grad_fn.register_prehook(lambda _: passes.append(1))
        return x

    net = sg.attach(Wired(wiring, cell=cell), {"cell": half_square})
    net(torch.randn(3, 2, requires_grad=True)).sum().backward()
    assert len(passes) == 2 * 6


@pytest.mark.parametrize("length", [4, 5])
def test_a_checkpoint_recomputes_a_sequence_first_output_as_its_objective_takes_it(length):
    grads = []
    for run in (lambda layer, x: layer(x)), partial(checkpoint, use_reentrant=False):
        torch.manual_seed(0)
        model, x = Calling(nn.RNN(3, 6), run), torch.randn(length, 4, 3)
        net = sg.attach(model, {"layer": sg.objectives.Relational()}, pick=0)
        for _ in range(2):  # the first call follows the axes
            net.zero_grad()
            net(x, local_target=torch.arange(8.0).view(4, 2).square()).sum().backward()
        grads.append(model.layer.weight_hh_l0.grad)
    torch.testing.assert_close(*grads)


class Calling(nn.Module):
    def __init__(self, layer, run):
        super().__init__()
        self.layer, self.run = layer, run

    def forward(self, x):
        return self.run(self.layer, x)[0]
