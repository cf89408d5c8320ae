"""The built-in objectives in one compiled graph."""

import copy

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import sidegrad as sg
from tests.builtins import OBJECTIVES
from tests.steps import loss_of, with_gradient

DRAWING = ["sampled", "patches", "generation"]


def step(net, size):
    generator = torch.Generator(torch.get_default_device()).manual_seed(size)
    x = torch.rand(size, 3, 5, 5, generator=generator)
    loss = loss_of(net, "returned", x, local_target=torch.arange(size) % 2)
    return torch.autograd.grad(loss, list(net.parameters()))


def sized(name):
    torch.compiler.reset()
    net = sg.attach(nn.Sequential(nn.Conv2d(3, 3, 1)), {"0": OBJECTIVES[name]()})
    step(net, 4)
    return net


@pytest.mark.parametrize("name", [name for name in OBJECTIVES if name not in DRAWING])
@pytest.mark.exhaustive
def test_one_graph_serves_every_batch_size(name):
    net, counter = sized(name), CompileCounterWithBackend("eager")
    compiled = torch.compile(net, backend=counter, fullgraph=True, dynamic=True)
    for size in (4, 6, 8):
        torch.testing.assert_close(step(compiled, size), step(net, size))
    assert counter.frame_count == 1


@pytest.mark.parametrize("name", DRAWING)
@pytest.mark.compiles
def test_objectives_that_draw_need_a_graph_break(name):
    net = sized(name)
    with pytest.raises(
        RuntimeError,
        match=r"draws its random numbers outside compiled graphs\. Use fullgraph=False",
    ):
        step(torch.compile(net, backend="eager", fullgraph=True), 4)
    torch.compiler.reset()
    objective, maps, labels = net.objectives["0"], torch.rand(4, 3, 5, 5), torch.arange(4) % 2
    losses = torch.compile(objective, backend="eager"), copy.deepcopy(objective)
    torch.testing.assert_close(*(with_gradient(lambda x, f=f: f(x, labels), maps) for f in losses))
