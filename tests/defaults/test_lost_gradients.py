"""No local gradient is lost, and none leaks, without an error."""

import copy
import sys
import types
from contextlib import suppress

import pytest
import torch
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from tests.compiling import Counting
from tests.steps import Wired, half_square, one, toy, toy_grads, wavy

pytestmark = pytest.mark.device
LOST = r'layer "\d" was lost.*sg\.Views.*return_local_loss=True.*torch\.no_grad\(\)'


def steps_until_refused(step, *optimizers, match):
    """How many steps were taken."""
    done = []

    def train():
        for i in range(6):
            step(i)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            done.append(i)

    if match is None:
        train()
    else:
        with pytest.raises(RuntimeError, match=match):
            train()
    return len(done)


def sgd(module):
    return torch.optim.SGD(module.parameters(), 1e-6)


@pytest.mark.parametrize("how", ["upstream", "layer", "isolated", "compiled"])
@pytest.mark.parametrize("optimizers", [1, 2])
def test_a_call_that_no_backward_reaches(how, optimizers):
    net = sg.attach(toy(), {"0": half_square}, reach=how.replace("compiled", "layer"))
    counter = Counting()
    call = torch.compile(net, backend=counter, fullgraph=True) if how == "compiled" else net

    def step(_):
        output = call(one())
        call(2 * one())
        output.backward()

    parts = [net] if optimizers == 1 else net.model
    assert steps_until_refused(step, *map(sgd, parts), match=LOST) == 2


def test_views_give_the_lost_gradient():
    net = sg.attach(toy(), {"0": half_square}, reach="upstream")
    net(sg.Views(one(), 2 * one()))[0].backward()
    assert toy_grads(net)[0] == 13


@pytest.mark.parametrize("why", ["skipped", "no_grad", "off", "returned", "later", "own optimizer"])
def test_calls_that_lose_nothing(why):
    reach = sg.Isolated(optimizer=lambda p: torch.optim.SGD(p, 1e-6))
    net = sg.attach(toy(), {"0": half_square}, reach=reach if why == "own optimizer" else "layer")
    other = toy()
    optimizer = sgd(other)

    def step(i):
        options = {"off": {"local_scale": 0}, "returned": {"return_local_loss": True}}.get(why, {})
        with torch.set_grad_enabled(why != "no_grad"):
            output = net(one(), **options)
        other(one()).backward()
        optimizer.step()  # as a discriminator does, before the generator's backward
        if why == "later" or (why == "skipped" and i % 3):
            output.backward()

    rest = torch.optim.SGD(net.model[1:].parameters())
    assert steps_until_refused(step, rest, match=None) == 6


def test_a_block_in_the_task_s_window_steps_with_no_task_loss():
    reach = sg.Isolated(2, optimizer=lambda p: torch.optim.SGD(p, 0.01))
    net = sg.attach(toy(), {"?": half_square}, reach=reach)
    net(one(), return_local_loss=True)[1].backward()
    assert net.model[1].weight.item() == pytest.approx(3 - 0.12)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_perceptual_loss(frozen):
    generator = toy()

    def attached(objective, **options):
        return sg.attach(toy().requires_grad_(not frozen), {"1": objective}, **options)

    def returned(net):
        return net(generator(one()), local_target=one(), return_local_loss=True)[1]

    net = attached(half_square, reach="upstream")
    assert steps_until_refused(lambda _: net(generator(one())), sgd(generator), match=LOST) == 2
    if frozen:
        with pytest.raises(RuntimeError, match=r'layer "1".*reach="upstream"'):
            returned(attached(half_square))
    net = attached(o.Hint(), reach="upstream")
    refusal = r'head of layer "1".*no optimizer'
    assert (
        steps_until_refused(lambda _: returned(net).backward(), sgd(generator), match=refusal) == 2
    )


@pytest.mark.parametrize("reach", ["upstream", "isolated"])
def test_a_scaler_alone_is_no_consent_to_a_leak(reach, device):
    generator, net = toy(), sg.attach(toy(), {"0": half_square}, reach=reach)
    output = net(generator(one()), local_scale=torch.amp.GradScaler(device.type, 4))
    with pytest.raises(RuntimeError, match=r'layer "0".*local_scale=0'):
        output.backward()
    assert toy_grads(generator) == (None, None)


def test_an_input_that_the_local_gradient_does_not_reach():
    model = Wired(lambda self, x, later: self.f(x) * later, f=toy())
    later = one().requires_grad_()
    sg.attach(model, {"f": half_square}, reach="upstream")(one(), later).backward()
    assert later.grad == 6


@pytest.mark.parametrize("given", ["0.5", "tensor", "read", "read as a tensor"])
def test_a_number_that_lacks_the_scaler_s_factor(given, device):
    net, scaler = sg.attach(toy(), {"1": half_square}), torch.amp.GradScaler(device.type)
    for _ in range(2):
        scale = scaler.get_scale() / 2 if "read" in given else 0.5
        scale = torch.tensor(scale) if "tensor" in given else scale
        scaler.scale(net(one(), local_scale=scale) / 2).backward()
    optimizer = torch.optim.SGD(net.parameters(), 1.0)
    if "read" in given:
        scaler.step(optimizer)
    else:
        with pytest.raises(RuntimeError, match=r'layer "1".*GradScaler.*\(scaler, 1 / batches\)'):
            scaler.step(optimizer)
    assert net.model[1].weight == (3 - 14 if "read" in given else 3)


def test_deepspeed(monkeypatch):
    """Its engine calls the module that it holds, and has a hook on it."""
    engine = types.ModuleType("deepspeed.runtime.engine")
    exec("def forward(net, x, **kw): return net(x, **kw)\ndef hook(*_): pass", vars(engine))
    monkeypatch.setitem(sys.modules, engine.__name__, engine)
    net = sg.attach(toy(), {"1": half_square})
    engine.forward(net, one(), local_scale=0.25), net(one())
    with pytest.raises(RuntimeError, match=r'layer "1": DeepSpeed.*local_scale='):
        engine.forward(net, one())
    net.register_forward_pre_hook(engine.hook)
    with pytest.raises(RuntimeError, match="DeepSpeed"):
        net(one())
    with pytest.raises(RuntimeError, match="ZeRO-3"):
        net.pre_bwd_fn = None


@pytest.mark.parametrize("case", ["later layers", "head through data", "a skipped step"])
def test_loops_that_are_fine(case):
    objective = o.CrossEntropy(2) if "head" in case else wavy
    net = sg.attach(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), {"1": objective})
    other, before = toy(), net.model[1].weight.detach().clone()
    ours, theirs = torch.optim.SGD(net.model.parameters(), 0.1), sgd(other)
    for i in range(6):
        (net(torch.eye(2), local_target=[0, 1]).sum() + other(one()).sum()).backward()
        by_hand = net.model[1] if case == "later layers" else net.objectives
        for p in by_hand.parameters():
            p.data -= 0.1 * p.grad
            p.grad = None
        theirs.step()
        if case != "later layers":
            if i != 1:
                ours.step()
            ours.zero_grad()
    assert not torch.equal(net.model[1].weight, before)


@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("reach", ["layer", sg.Isolated(2)], ids=["layer", "window"])
def test_after_an_interrupt_the_next_call_is_right(reach, first):
    def build():
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Linear(2, 2), nn.Tanh()) for _ in range(2)]
        return sg.attach(nn.Sequential(*blocks), {"?": o.CrossEntropy(2)}, reach=reach)

    def step(net):
        net.zero_grad()
        net(torch.eye(2), local_target=[0, 1], local_scale=1.0).sum().backward()
        return [p.grad for p in net.parameters()]

    def interrupt_at(place):
        def trace(frame, event, _):
            here = frame.f_code, frame.f_lineno
            if here == place:
                raise KeyboardInterrupt
            places.setdefault(here)
            return trace if frame.f_code.co_filename.endswith(files) else None

        net = build() if first else copy.deepcopy(sized)
        on_this_thread = torch.autograd.set_multithreading_enabled(False)
        with on_this_thread, suppress(KeyboardInterrupt), torch.enable_grad():
            sys.settrace(trace)
            try:
                step(net)
            finally:
                sys.settrace(None)
        return net

    files = ("sizing.py", "_layer.py") if first else ("extra_passes.py", "windows.py")
    expected, places = step(sized := build()), {}
    interrupt_at(None)
    chosen = [place for place in places if place[0].co_filename.endswith(files)]
    assert len(chosen) > 15
    for place in chosen:
        torch.testing.assert_close(step(interrupt_at(place)), expected, msg=str(place))
