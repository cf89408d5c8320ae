"""An isolated layer that runs at each time step."""

import copy

import pytest
import torch
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from tests.steps import Wired, loss_of, task, wavy

pytestmark = pytest.mark.usefixtures("float64")
DETACH = sg.Isolated(skips="detach")


class Leaky(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.synapses, self.potential = nn.Linear(width, width), 0

    def forward(self, x):
        self.potential = 0.8 * self.potential + self.synapses(x)
        rate = self.potential.sigmoid()
        self.potential = self.potential - rate
        return rate


def over_time(self, sequence):
    for x in sequence:
        output = self.layers(x)
    return self.readout(output)


def build(width=3):
    layers = nn.Sequential(Leaky(width), Leaky(width))
    return Wired(over_time, layers=layers, readout=nn.Linear(width, 2))


def by_hand(model, sequence, rate=None):
    for x in sequence:
        for layer in model.layers:
            wavy(x := layer(x.detach())).backward()
            layer.potential = layer.potential.detach()
            for p in layer.parameters() if rate else ():
                p.data, p.grad = p.data - rate * p.grad, None
    task(model.readout(x.detach())).backward()


@pytest.mark.device
@pytest.mark.parametrize("rate", [None, 0.5])
def test_state_is_detached_between_runs_and_between_calls(rate, way):
    plain = copy.deepcopy(model := build())
    sgd = rate and (lambda parameters: torch.optim.SGD(parameters, rate))
    net = sg.attach(model, {Leaky: wavy}, reach=sg.Isolated(skips="detach", optimizer=sgd))
    for sequence in torch.randn(3, 4, 2, 3):
        sg.audit(net, sequence, task_loss=task)
        loss_of(net, way, sequence, task=task).backward()
        by_hand(plain, sequence, rate)
    torch.testing.assert_close(*([(p, p.grad) for p in m.parameters()] for m in (model, plain)))


@pytest.mark.device
def test_state_that_the_caller_carries():
    def wiring(self, x, state):
        self.kept = self.f(x) + state
        return self.g(self.kept)

    model, state = Wired(wiring, f=nn.Linear(3, 3), g=nn.Tanh()), torch.zeros(2, 3)
    net, expected = sg.attach(model, {"g": wavy}, reach=DETACH), 0
    for x in torch.randn(3, 2, 3):
        expected += torch.autograd.grad(wavy((model.f(x) + state.detach()).tanh()), model.f.bias)[0]
        net(x, state, return_local_loss=True)[1].backward()
        state = model.kept
    torch.testing.assert_close(model.f.bias.grad, expected)


def test_carried_state_is_refused_without_the_option():
    with pytest.raises(RuntimeError, match=r'layer "layers.0".*skips="detach"'):
        sg.attach(build(), {Leaky: wavy}, reach="isolated")(torch.randn(2, 2, 3))


def peak_bytes(function):
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item()


@pytest.mark.parametrize("optimizer", [None, torch.optim.SGD])
def test_memory_is_flat_in_time(optimizer):
    reach = sg.Isolated(skips="detach", optimizer=optimizer)
    net, y = sg.attach(build(32), {Leaky: o.CrossEntropy(2)}, reach=reach), torch.arange(8) % 2

    def peak(steps):
        sequence = torch.randn(steps, 8, 32)
        net.zero_grad()
        return peak_bytes(lambda: net(sequence, local_target=y).sum().backward())

    peak(3)
    assert peak(40) == peak(10)


def test_stacked_views_keep_memory_flat_in_depth():
    def peak(depth):
        layers = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(depth)))
        model, objective = Wired(lambda self, x: self.f(x), f=layers), o.VICReg(nn.Flatten())
        net, x = sg.attach(model, {"f.?": objective}, reach="isolated"), torch.randn(4096, 2)
        return peak_bytes(lambda: net(x).sum().backward())

    assert peak(9) < 1.1 * peak(3)


def test_float16_runs_have_scales_of_their_own():
    def loss(output, target):
        return target * wavy(output.float())

    layer, x, gains = nn.Linear(8, 8).float(), torch.randn(3, 4, 8).float(), [1e-6, 3e-5, 1e-7]
    model = Wired(lambda self, x: [self.f(each) for each in x], f=layer)
    expected = torch.autograd.grad(sum(map(loss, layer(x), gains)), layer.weight)[0]
    net = sg.attach(model, {"f": loss}, reach="isolated", target=sg.targets.PerRun())
    with torch.autocast("cpu", torch.float16):
        net(x, local_target=gains, return_local_loss=True)[1].backward()
    assert (layer.weight.grad - expected).norm() < 0.01 * expected.norm()


def test_a_window_with_an_optimizer_is_refused_before_any_step():
    model = Wired(over_time, layers=nn.Sequential(nn.Linear(3, 3)), readout=nn.Linear(3, 2))
    net = sg.attach(model, {"layers": wavy}, reach=sg.Isolated(2, optimizer=torch.optim.SGD))
    before = copy.deepcopy(net.state_dict())
    with pytest.raises(RuntimeError, match=r'layer "layers" runs more than once.*window=1'):
        net(torch.randn(2, 2, 3))
    torch.testing.assert_close(net.state_dict(), before)
