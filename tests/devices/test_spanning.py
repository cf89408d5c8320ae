"""Models that span two devices, or the host and a device."""

import copy

import pytest
import torch
from torch import nn

import sidegrad as sg
from tests.steps import Probe, Wired, half_square, lin, loss_of, one, task, toy_grads, wavy

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("accelerator")]


@pytest.fixture(params=["two devices", "host first", "host last"])
def pair(request, device):
    if request.param != "two devices":
        return ("cpu", device) if request.param == "host first" else (device, "cpu")
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    return device, torch.device(device.type, 1)


def move(device):
    return Wired(lambda _, x: x.to(device))


def test_an_attached_layer_in_a_block_injects_once(pair, way):
    inner = sg.attach(lin(2).to(pair[0]), half_square)
    block = nn.Sequential(inner, move(pair[1]), lin(3).to(pair[1]))
    loss_of(sg.attach(block, half_square), way, one().to(pair[0])).backward()
    assert toy_grads(block) == (23, 14)


def test_a_backward_state_in_a_block_is_updated_once(pair, way):
    def count(self, x):
        x.register_hook(lambda _: self.state.update(lambda value: value + 1))
        return x.to(pair[1])

    counter = Wired(count, state=sg.BackwardState(torch.zeros(())))
    block = nn.Sequential(lin(2).to(pair[0]), counter, lin(3).to(pair[1]))
    loss_of(sg.attach(block, half_square), way, one().to(pair[0])).backward()
    assert counter.state.value == 1


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
@pytest.mark.parametrize("rule", [None, sg.feedback.KolenPollack(), sg.feedback.Direct()])
@pytest.mark.usefixtures("float64")
def test_every_route_gives_what_one_device_gives(pair, reach, rule, way):
    layers, head = [nn.Linear(3, 3) for _ in range(5)], Probe(3)
    x, labels = torch.randn(4, 3), torch.tensor([0, 0, 1, 1])
    results = []
    for first, second in (pair, ("cpu", "cpu")):
        a, b, c, d, e = copy.deepcopy(layers)
        block = nn.Sequential(b.to(first), move(second), nn.Tanh(), c.to(second))
        model = nn.Sequential(a.to(first), block, d.to(second), move(first), e.to(first))
        objectives = {"0": copy.deepcopy(head).to(first), "1": sg.objectives.SupCon(head=nn.Tanh())}
        net = sg.attach(model, objectives | {"2": wavy}, reach=reach, feedback=rule and {"4": rule})
        scale = {"local_scale": torch.tensor(1.0).to(first)} if way == "injected" else {}
        loss_of(net, way, x.to(first), task=task, local_target=labels, **scale).backward()
        results.append(([p.grad for p in net.parameters()], net.losses))
    torch.testing.assert_close(*results, check_device=False)


def test_a_default_head_on_a_block_comes_to_life_beside_the_output(pair, way):
    block = nn.Sequential(nn.Linear(3, 3).to(pair[0]), move(pair[1]))
    net = sg.attach(block, sg.objectives.CrossEntropy(2))
    loss_of(net, way, torch.randn(2, 3).to(pair[0]), local_target=[0, 1]).backward()
    assert net.objectives[""].head.weight.grad.device == torch.device(pair[1])


def test_a_head_or_a_matrix_that_is_left_behind_is_named_in_forward(pair, way):
    x = torch.ones(2, 3).to(pair[1]).requires_grad_()
    rules = [sg.feedback.Random(), sg.feedback.Direct()]
    for options in ({"objectives": Probe(3)}, *({"feedback": rule} for rule in rules)):
        net = sg.attach(nn.Linear(3, 3), **options).to(pair[0])
        net(x.to(pair[0]))
        net.model.to(pair[1])
        with pytest.raises(RuntimeError, match=r"(?s)(?=.*the model itself).*net\.to\(device\)"):
            loss_of(net, way, x)
