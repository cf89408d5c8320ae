"""Heads and matrices that have no size yet, and states that do not fit."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import AveragedModel

import sidegrad as sg
from sidegrad import feedback, objectives
from sidegrad.objectives import CrossEntropy
from tests.steps import Wired, loss_of

LABELS = [0, 1, 0, 1]
assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)


def lazy_net(**options):
    torch.manual_seed(0)
    layers = [nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 3), nn.Linear(3, 3)]
    head = nn.Sequential(nn.LazyBatchNorm1d(), nn.Tanh())
    terms = objectives.SupCon(sampled_anchors=2), objectives.DRTP(2), CrossEntropy(head=head)
    total = objectives.WeightedSum(*((1, term) for term in terms))
    rules = {"3": feedback.SignSymmetric("brSF"), "4": feedback.Direct()}
    return sg.attach(nn.Sequential(*layers), {"[01]": total}, feedback=rules, **options)


def batch():
    return torch.arange(12.0).sin().view(4, 3)


def step(net):
    loss_of(net, "injected", batch(), local_target=LABELS).backward()
    return [p.grad for p in net.parameters()], net.losses, net.state_dict()


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_initialize_sizes_everything_and_changes_nothing_else(reach, mode):
    expected = step(lazy_net(reach=reach))
    net = lazy_net(reach=reach, weight=0)
    with mode():
        net.initialize(batch(), local_target=LABELS)
    assert not any(map(is_lazy, (*net.parameters(), *net.buffers())))
    assert net.losses == {}
    assert all(p.grad is None for p in net.parameters())
    net.weights["0"] = net.weights["1"] = 1
    assert_same(step(net), expected)


def test_initialize_restarts_the_generators_of_a_lazy_layer():
    model, rule = nn.Sequential(nn.Linear(3, 3), nn.LazyLinear(2)), feedback.SignSymmetric("brSF")
    nets = [sg.attach(copy.deepcopy(model), feedback={"1": rule}) for _ in range(2)]
    nets[0].initialize(batch())
    for net in nets:
        net(batch())
    assert_same(*(net.feedback["1"].streams for net in nets))


def test_initialize_keeps_the_input_the_losses_and_the_gradients():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(3, 3), nn.Linear(3, 3))
    net, x = sg.attach(model, {"[12]": CrossEntropy(2)}, weight={"2": 0}), batch()
    _, losses, _ = step(net)
    grad = model[1].weight.grad.clone()
    net.initialize(x, local_target=LABELS, return_local_loss=True)
    assert_same((x, net.losses, model[1].weight.grad), (batch(), losses, grad))
    assert net.objectives["2"].head.weight.shape == (2, 3)


def test_initialize_names_an_unsized_layer_that_does_not_run():
    model = Wired(lambda self, x: self.a(x), a=nn.Linear(3, 3), b=nn.Linear(3, 3))
    with pytest.raises(RuntimeError, match=r'layer "b" has an objective but never ran'):
        sg.attach(model, {"b": CrossEntropy(2)}, weight=0).initialize(batch(), local_target=LABELS)


@pytest.mark.parametrize("use_buffers", [False, True])
def test_an_average_made_before_the_first_call(use_buffers):
    net = lazy_net()
    average, seen = AveragedModel(net, use_buffers=use_buffers), []
    for _ in range(2):
        step(net)
        for parameter in net.parameters():
            parameter.data.add_(1)
        seen.append([p.detach().clone() for p in net.parameters()])
        average.update_parameters(net)
    means = [(a + b) / 2 for a, b in zip(*seen, strict=True)]
    torch.testing.assert_close(list(average.parameters()), means)
    assert_same(*(n.objectives["0"].state_dict()["1.projection"] for n in (net, average.module)))


def test_an_average_of_a_head_that_has_no_size_names_the_layer_and_the_fix():
    net = sg.attach(nn.Sequential(nn.Linear(3, 3)), {"0": CrossEntropy(2)}, weight=0)
    average = AveragedModel(net)
    average.update_parameters(net)
    with pytest.raises(
        ValueError, match=r'head of layer "0" is not initialized yet.*net\.initialize'
    ):
        average.update_parameters(net)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_type_leaves_the_generators_of_brsf_alone(dtype):
    net = sg.attach(nn.Linear(3, 3), feedback=feedback.SignSymmetric("brSF"))
    grads = []
    for each in (copy.deepcopy(net).type(dtype), net.to(dtype)):
        x = batch().to(dtype).requires_grad_()
        grads.append(torch.autograd.grad(each(x).sum(), x))
    assert_same(*grads)


MISFITS = {
    "classifier": CrossEntropy,
    "predsim": objectives.PredSim,
    "drtp": objectives.DRTP,
    "patches": objectives.PatchInfoNCE,
    "lazy": lambda n: CrossEntropy(head=nn.Sequential(nn.Flatten(), nn.LazyLinear(n))),
    "lazy conv": lambda n: CrossEntropy(head=nn.Sequential(nn.LazyConv2d(n, 9), nn.Flatten())),
}


@pytest.mark.parametrize("kind", MISFITS)
@pytest.mark.parametrize("nested", [False, True])
def test_a_head_of_another_size_is_refused_at_the_load(kind, nested):
    def make(size):
        net = sg.attach(nn.Conv2d(1, 2, 1), MISFITS[kind](size))
        return nn.ModuleDict({"outer": net}) if nested else net, net

    (stored, inner), (holder, net) = make(7), make(4)
    inner.initialize(torch.ones(4, 1, 9, 9), local_target=LABELS)
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(RuntimeError, match=r"Expected a size of \d+ .*objectives\./.*Nothing was"):
        holder.load_state_dict(stored.state_dict())
    assert_same(net.state_dict(), before)
    make(7)[0].load_state_dict(stored.state_dict())


DAMAGE = {
    "objectives./1.0.draws._extra_state": lambda state, key: state.update({key: state[key][:-8]}),
    "objectives./0.0.draws._extra_state": lambda state, key: state.update({key: None}),
    "feedback./3.streams": lambda state, key: state.update({key: state[key][:1]}),
    "model.4.weight": lambda state, key: state.update({key: state[key][:1]}),
    "model.4.bias": lambda state, key: state.pop(key),
    "objectives./1.0.head.bias": lambda state, key: state.update({key: "text"}),
    "surplus": lambda state, key: state.update({key: torch.ones(1)}),
}


@pytest.mark.parametrize("key", DAMAGE)
@pytest.mark.parametrize("assign", [False, True])
def test_a_damaged_state_names_its_key_and_changes_nothing(key, assign):
    trained = lazy_net()
    step(trained)
    for parameter in trained.parameters():
        parameter.data.add_(1)
    state, expected, net = trained.state_dict(), step(lazy_net()), lazy_net()
    DAMAGE[key](state, key)
    parameters = list(net.parameters())
    with pytest.raises(RuntimeError, match=key):
        net.load_state_dict(state, assign=assign)
    assert all(a is b for a, b in zip(net.parameters(), parameters, strict=True))
    assert_same(step(net), expected)
