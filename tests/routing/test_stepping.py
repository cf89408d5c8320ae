"""Blocks that step at their cuts end with the weights of an ordinary loop."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import Wired, half_square, lin, loss_of, one, task, toy

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.device]

ADAM = partial(torch.optim.AdamW, lr=0.05)
SGD = partial(torch.optim.SGD, lr=0.125)


def build(window, stepping):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3), nn.Dropout(0.1)) for _ in range(3))
    model = nn.Sequential(*blocks, nn.Linear(3, 2))
    model[1][0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    reach = {"0.0": "layer"} | {
        n: sg.Isolated(window, optimizer=ADAM if n in stepping else None) for n in "012"
    }
    return sg.attach(model, {("[012]", "0.0"): sg.objectives.CrossEntropy(2)}, reach=reach)


def train(net, way, steps, optimizer, schedules):
    for step in steps:
        torch.manual_seed(step)
        x, y = torch.randn(6, 3), torch.randint(2, (6,))
        optimizer.zero_grad()
        loss_of(net, way, x, task=task, local_target=y).backward()
        optimizer.step()
        for schedule in schedules:
            schedule.step()


def ready(net):
    torch.manual_seed(0)  # for the heads
    net.initialize(torch.ones(2, 3), local_target=[0, 1])
    optimizers = [ADAM(net.parameters()), *net.optimizers.values()]
    return optimizers[0], [ExponentialLR(each, 0.5) for each in optimizers]


@pytest.mark.parametrize("stepping", ["012", "02"])
@pytest.mark.parametrize("window", [1, 2, 4])
def test_the_weights_of_an_ordinary_loop_with_a_schedule_and_resumed(window, stepping, way):
    ordinary, first, resumed = build(window, ""), build(window, stepping), build(window, stepping)
    train(ordinary, way, range(4), *ready(ordinary))
    optimizer, schedules = ready(first)
    assert list(first.optimizers) == list(stepping)
    train(first, way, range(2), optimizer, schedules)
    assert all(p.grad is None for name in stepping for p in first.block_parameters()[name])

    saved = [
        each.state_dict() for each in (first, optimizer, *first.optimizers.values(), *schedules)
    ]
    optimizer, schedules = ready(resumed)
    parts = (resumed, optimizer, *resumed.optimizers.values(), *schedules)
    for part, state in zip(parts, copy.deepcopy(saved), strict=True):
        part.load_state_dict(state)
    train(resumed, way, range(2, 4), optimizer, schedules)
    torch.testing.assert_close(resumed.state_dict(), ordinary.state_dict())


def test_each_block_steps_before_the_next_one_runs():
    model, seen = toy(), []
    model[1].register_forward_pre_hook(lambda *_: seen.append(model[0].weight.item()))
    net = sg.attach(model, {"[01]": half_square}, reach=sg.Isolated(optimizer=SGD))
    net(one(), local_scale=2).backward()
    assert seen[-1] == 2 - 0.125 * 2 * 2
    assert model[1].weight == 3 - 0.125 * 2 * 12


def test_what_never_steps():
    net = sg.attach(toy(), {"0": sg.objectives.CrossEntropy(2)}, reach=sg.Isolated(optimizer=SGD))
    net.initialize(one(), local_target=[0])
    before = copy.deepcopy(net.state_dict())
    optimizer = SGD(net.block_parameters()[None])
    assert sg.audit(net, one(), local_target=[0], optimizer=optimizer).problems == []
    net.predict(one())
    with torch.no_grad():
        net(one(), local_target=[0], return_local_loss=True)
    with pytest.raises(RuntimeError, match=r'layer "0".*eval mode.*freeze BatchNorm alone'):
        net.eval()(one(), local_target=[0]).backward()
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("case", ["tied", "tied to the rest", "scaler", "checkpoint"])
def test_refusals_come_before_any_step(case, device):
    wiring = {
        "checkpoint": lambda self, x: checkpoint(self.b, self.a(x), use_reentrant=False),
    }.get(case, lambda self, x: self.c(self.b(self.a(x))))
    model = Wired(wiring, a=lin(2), b=lin(3), c=lin(5))
    if "tied" in case:
        (model.b if case == "tied" else model.c).weight = model.a.weight
    net = sg.attach(model, {"[ab]": half_square}, reach=sg.Isolated(optimizer=SGD))
    scale = torch.amp.GradScaler(device.type) if case == "scaler" else None
    with pytest.raises(RuntimeError, match=r'layer "[ab]".*remove optimizer='):
        net(one(), local_scale=scale)
    assert model.a.weight == 2


@pytest.mark.parametrize("options", [{"window": 0}, {"skips": "keep"}, {"optimizer": 0.1}])
def test_bad_options(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        sg.Isolated(**options)
