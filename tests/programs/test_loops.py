"""Random training loops. Each equals plain autograd, or is refused before a wrong step."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import sidegrad as sg
from tests.compiling import Counting
from tests.steps import Probe

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("float64")]
FORMS = [
    lambda each, n: each.mean() / n,
    lambda each, n: (each / n).mean(),
    lambda each, n: (each / (n * len(each))).sum(),
    lambda each, n: torch.nan_to_num(each.mean() / n),
    lambda each, n: each.mean() / n + 0.01 * each.square().mean(),
    lambda each, n: 0.5 * each.mean() / n,
]


def draw(seed):
    r = random.Random(seed)
    loop = SimpleNamespace(form=r.choice(FORMS), batches=r.choice([1, 1, 2, 4]))
    loop.optimizer = r.choice(["plain", "fused", "closure", "two", "hand", "data"])
    loop.scales = loop.optimizer in ("plain", "fused", "two") and r.random() < 0.4
    loop.overflows = loop.scales and r.random() < 0.5
    loop.stated = r.choice(["nothing", "scaler", "all"])
    loop.by_grad, loop.discards, loop.clips = (r.random() < odds for odds in (0.25, 0.2, 0.3))
    loop.clearing, loop.is_late = r.choice(["none", "zeros", "data"]), r.random() < 0.3
    loop.reach, loop.calls = r.choice(["layer", "upstream", "isolated"]), r.choice([1, 1, 2])
    loop.unused = r.choice([(), (), (), (1,), (0, 3), (0, 1, 2, 3)])  # steps with a lost call
    loop.opens = r.choice(["", "", "", "attack", "generator"])  # why the input requires grad
    loop.stated = r.choice([loop.stated] * 3 + ["number", "read"])
    loop.is_in_place = r.random() < 0.3
    if loop.is_in_place and loop.calls == 1 and r.random() < 0.7:
        loop.stated, loop.form = "model", FORMS[r.randrange(3)]
    return loop


class Returning(nn.Sequential):
    """Its output is its own loss."""

    def forward(self, x):
        return super().forward(x).cos().mean(0, keepdim=True)


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)), Probe(3)


def states(loop, parameters, call, device):
    """The weights after each step. `call` gives the loss of each sample, and any local loss."""
    scaler = torch.amp.GradScaler(device.type, 1024.0, enabled=loop.scales)
    gain = torch.ones((), requires_grad=True)
    parameters = [*parameters, *[gain] * (loop.opens == "generator")]
    parts = [parameters[:3], parameters[3:]] if loop.optimizer == "two" else [parameters]
    optimizers = [torch.optim.SGD(p, 0.1, fused=loop.optimizer == "fused") for p in parts]

    def clear():
        for p in (p for p in parameters if p.grad is not None):
            if loop.clearing == "none":
                p.grad = None
            else:
                (p.grad.data if loop.clearing == "data" else p.grad).zero_()

    def gradients(step, batches):
        if not loop.is_late:
            clear()
        for i in range(batches):
            scale = {
                "nothing": None,
                "scaler": scaler,
                "all": (scaler, 1 / batches),
                "number": 1 / batches,
                "model": sg.ModelLoss(),
                "read": scaler.get_scale() / batches,
            }[loop.stated]
            inputs = [
                torch.arange(12.0).view(4, 3).add(step + i + k).sin() for k in range(loop.calls)
            ]
            if loop.opens:
                inputs = [
                    x * gain if loop.opens == "generator" else x.requires_grad_() for x in inputs
                ]
            if step in loop.unused:
                call(inputs[0].detach(), scale)
            found = [call(x, scale) for x in inputs]
            spike = torch.inf if loop.overflows and step == 1 else 1
            loss = sum(spike * loop.form(each, batches) + local / batches for each, local in found)
            loss = scaler.scale(loss)
            if loop.is_late and not i:
                clear()
            if not loop.by_grad:
                loss.backward()
                continue
            for p, grad in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
                p.grad = grad.clone() if p.grad is None else p.grad.add_(grad)

    for step in range(4):
        if loop.discards and not loop.by_grad:
            gradients(9, 1)
        if loop.optimizer == "closure":
            optimizers[0].step(lambda step=step: gradients(step, loop.batches))
        else:
            gradients(step, loop.batches)
            for optimizer in optimizers if loop.clips else ():
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)
            for optimizer in optimizers if loop.optimizer not in ("hand", "data") else ():
                scaler.step(optimizer)
            for p in parameters if loop.optimizer in ("hand", "data") else ():
                (p.data if loop.optimizer == "data" else p.detach()).sub_(0.1 * p.grad)
            scaler.update()
        yield [p.detach().clone() for p in parameters]


def by_autograd(loop, device):
    model, head = build()

    def call(x, _):
        hidden = model[1](first := model[0](x))
        local = head(model[1](first.detach()) if loop.reach == "layer" else hidden, None)
        return model[2](hidden.detach() if loop.reach == "isolated" else hidden).cos(), local

    return list(states(loop, [*model.parameters(), *head.parameters()], call, device))


def check(seed, device, compiled=False):
    loop, (model, head) = draw(seed), build()
    is_own = loop.stated == "model"
    model = Returning(*model) if is_own else model
    net = sg.attach(model, {"1": head}, reach=loop.reach, inplace=loop.is_in_place)
    ours = model if loop.is_in_place else net
    ours = torch.compile(ours, backend=Counting()) if compiled else ours
    loss_of = (lambda output: output) if is_own else torch.cos
    has_number = loop.stated in ("all", "number", "read", "model")
    leaks = loop.opens and loop.reach != "layer" and not has_number
    must_refuse = loop.batches > 1 and not has_number
    must_refuse |= loop.scales and loop.stated in ("nothing", "number")
    found = states(
        loop, [*net.parameters()], lambda x, s: (loss_of(ours(x, local_scale=s)), 0), device
    )
    if not (must_refuse or leaks):
        expected = by_autograd(loop, device)
        if len(loop.unused) < 4 or is_own:
            torch.testing.assert_close(list(found), expected, msg=f"Seed {seed}")
            return "exact"
        # The next call shows a step by hand, and a scaler skips the step that overflows.
        done = []
        with pytest.raises(RuntimeError, match=r'layer "1" was lost.*Views.*no_grad'):
            done.extend(found)
        assert len(done) == 2 or loop.overflows or loop.optimizer in ("hand", "data")
        torch.testing.assert_close(done, expected[: max(len(done), 2)])
        return "refused"
    if loop.optimizer in ("hand", "data") and not leaks:  # the next call is the first chance
        next(found)
    with pytest.raises(RuntimeError, match=r'layer "1".*local_scale=.*return_local_loss=True'):
        next(found)
    return "refused"


def test_random_loops(device):
    outcomes = Counter(check(seed, device) for seed in range(250 if device.type == "cpu" else 80))
    assert min(outcomes["exact"], outcomes["refused"]) > outcomes.total() / 4


@pytest.mark.exhaustive
def test_random_compiled_loops(device):
    assert {check(seed, device, compiled=True) for seed in range(12)} == {"exact", "refused"}
