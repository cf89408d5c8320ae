"""Batches with nothing to learn from."""

import pytest
import torch
from torch import nn

import sidegrad as sg
from tests.builtins import OBJECTIVES
from tests.steps import loss_of


@pytest.mark.parametrize("name", OBJECTIVES)
def test_an_empty_batch_gives_zero_to_every_parameter(name, way):
    net = sg.attach(nn.Conv2d(3, 3, 1), OBJECTIVES[name]())
    labels = torch.zeros(0, dtype=torch.long)
    loss_of(net, way, torch.ones(0, 3, 5, 5), local_target=labels).backward()
    assert net.losses == {"": 0}
    assert not any(p.grad.any() for p in net.parameters())


def test_forward_forward_leaves_out_ignored_samples():
    rows = torch.tensor([[2.0, 2.0], [2.0, 2.0], [torch.nan, 2.0]], requires_grad=True)
    loss = sg.objectives.ForwardForward()(rows, [1, 1, -100])
    assert loss.item() == pytest.approx(0.002476, abs=1e-6)
    assert not torch.autograd.grad(loss, rows)[0][2].any()
    assert sg.objectives.ForwardForward()(rows, [-100] * 3) == 0
