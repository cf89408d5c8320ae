"""Heads that are part of the model."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad.objectives import CrossEntropy
from tests.steps import half_square, lin, loss_of, one, toy_grads

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("float64")]

LABELS = [0, 1, 2, 0]


def three_layers():
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))), torch.randn(4, 3)


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
def test_the_rule_of_a_layer_in_a_head_applies(reach, way):
    m, x = three_layers()
    rule = sg.feedback.Fixed(torch.zeros(3, 3))
    net = sg.attach(m, {"1": CrossEntropy(head=m[2])}, feedback={"2": rule}, reach=reach)
    loss_of(net, way, x, local_target=LABELS).backward()
    assert not m[1].weight.grad.any()
    assert m[2].weight.grad.all()


def test_a_learned_matrix_in_a_head_gets_the_whole_gradient_of_its_weight(way):
    m, x = three_layers()
    net = sg.attach(m, {"0": CrossEntropy(head=m[2])}, feedback={"2": sg.feedback.KolenPollack()})
    loss_of(net, way, x, local_target=LABELS).backward()
    torch.testing.assert_close(net.feedback["2"].backward_weight.grad, m[2].weight.grad)


def test_a_function_that_calls_a_layer_meets_its_rule():
    m = nn.Sequential(lin(2), lin(3))
    rule = sg.feedback.Fixed(5 * one())
    net = sg.attach(m, {"0": lambda y, _: half_square(m[1](y), _)}, feedback={"1": rule})
    loss_of(net, "returned", one()).backward()
    assert toy_grads(m) == (5 + 30, 2 + 12)


def test_a_head_that_holds_later_isolated_layers(way):
    m, x = three_layers()
    twin, labels = copy.deepcopy(m), torch.tensor(LABELS)
    objectives = {"0": CrossEntropy(head=m[1:]), "1": CrossEntropy(head=nn.Identity())}
    net = sg.attach(m, objectives, reach="isolated")
    loss_of(net, way, x, local_target=labels).backward()
    second = twin[1](twin[0](x).detach())
    local = F.cross_entropy(twin(x), labels) + F.cross_entropy(second, labels)
    (local + twin[2](second.detach()).sum()).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (m, twin)))
    torch.testing.assert_close(sum(net.losses.values()), local.detach())


def test_direct_feedback_in_a_head_is_refused(way):
    m, x = three_layers()
    net = sg.attach(m, {"1": CrossEntropy(head=m[2])}, feedback={"2": sg.feedback.Direct()})
    with pytest.raises(
        RuntimeError,
        match=r'(?s)"2" is also used in a head, but its Direct.*a layer of its own.*layer "1"',
    ):
        loss_of(net, way, x, local_target=LABELS).backward()
