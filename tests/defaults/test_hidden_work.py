"""What sidegrad does besides the user's own call leaves no trace."""

import copy
import random
import sys
import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

import sidegrad as sg
from sidegrad import objectives as o
from tests.compiling import Counting
from tests.project import run
from tests.steps import Wired, half_square, lin, loss_of, one, toy


def reassigned(self, x):
    self.p = 0.9 * self.p + x
    return self.p


def created(self, x):
    self.made = 0.9 * getattr(self, "made", 0) + x
    return self.made


def registered(self, x):
    if not hasattr(self, "late"):
        self.register_buffer("late", torch.zeros(1, 1))
    return self.late.mul_(0.9).add_(x).clone()


def from_nothing(self, x):
    self.empty = x + 0.9 * self.empty.sum()
    return self.empty


def within(self, x):
    self.holder.state["p"] = (0.9 * self.holder.state["p"][0] + x,)
    return self.holder.state["p"][0]


TRACES = {
    "reassigned": reassigned,
    "created": created,
    "a late buffer": registered,
    "an empty buffer": from_nothing,
    "in an object": within,
    "in place": lambda self, x: self.p.mul_(0.9).add_(x).clone(),
    "a deque": lambda self, x: self.seen.append(x) or sum(self.seen),
    "an array": lambda self, x: x * float(self.array.__iadd__(1)[0]),
}


@pytest.mark.parametrize("trace", TRACES.values(), ids=TRACES)
@pytest.mark.parametrize("trial", ["train_only", "optimizer", "initialize", "audit", "split"])
def test_a_trial_forward_leaves_no_trace(trace, trial):
    state = {"p": torch.zeros(1, 1), "seen": deque(), "array": np.zeros(1)}
    holder = SimpleNamespace(state={"p": (0,)})
    layer = Wired(lambda self, x: self.f(trace(self, x)), f=lin(5), holder=holder, **state)
    layer.register_buffer("empty", torch.zeros(0))
    sgd = (lambda parameters: torch.optim.SGD(parameters, 1.0)) if trial == "optimizer" else None
    net = sg.attach(
        nn.Sequential(layer), {"0": lambda y, _: y.sum()}, reach=sg.Isolated(optimizer=sgd)
    )
    before = {
        "train_only": lambda: net.train_only("0"),
        "initialize": lambda: net.initialize(one()),
        "audit": lambda: sg.audit(net, one()),
        "split": lambda: sg.split(net.model, 1, one()),
    }
    before.get(trial, int)()
    net(one()).backward()
    assert (5 - layer.f.weight if sgd else layer.f.weight.grad) == 1


def test_a_trial_draws_from_no_generator():
    def draws(self):
        return random.random(), np.random.rand(), torch.rand(1, generator=self.own).item()

    model = Wired(lambda self, x: self.f(x) * sum(draws(self)), f=lin(1), own=torch.Generator())
    net, found = sg.attach(model, {"f": half_square}), []
    for trials in (0, 1):
        random.seed(0), np.random.seed(0), model.own.manual_seed(0)
        for _ in range(trials):
            net.initialize(one())
        found.append(draws(model))
    assert found[0] == found[1]


def test_a_module_that_builds_itself_in_a_trial_stays_built():
    def build(self, x):
        if not self.is_built:
            self.is_built, self.f = True, nn.Linear(1, 1)
        return self.f(x)

    net = sg.attach(nn.Sequential(lin(1), Wired(build, is_built=False)), {"0": half_square})
    net.initialize(one())
    before = list(map(id, net.parameters()))
    net(one())
    assert (list(map(id, net.parameters())), len(before)) == (before, 3)


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
@pytest.mark.parametrize("summed", [False, True])
def test_a_hebbian_rule_leaves_all_but_the_weight_without_a_gradient(reach, summed):
    rule = o.WeightedSum((1, o.Hebbian())) if summed else o.Hebbian()
    net = sg.attach(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), {"1": rule}, reach=reach)
    net(torch.randn(4, 2), return_local_loss=True)[1].backward()
    assert [n for n, p in net.named_parameters() if p.grad is not None] == ["model.1.weight"]


@pytest.mark.parametrize("objective", [o.CrossEntropy, o.SupCon])
def test_update_bn_with_a_batch_norm_in_a_head(objective):
    head, x = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 2)), torch.randn(16, 2) + 3
    net = sg.attach(nn.Sequential(nn.Linear(2, 3)), {"0": objective(head=head)})
    average = AveragedModel(net)
    if objective is o.SupCon:  # it predicts nothing, so only labels would run its head
        with pytest.raises(RuntimeError, match=r'layer "0".*update_bn\(loader, averaged'):
            update_bn([x], average)
        return
    update_bn([x], average)
    norm, features = average.module.objectives["0"].head[0], net.model(x).detach()
    torch.testing.assert_close(
        (norm.running_mean, norm.running_var), (features.mean(0), features.var(0))
    )


def test_first_calls_that_overlap_leave_the_compiler_on_in_other_threads():
    inside, may_leave = ([threading.Event() for _ in range(2)] for _ in range(2))

    def first_call(i):
        model = Wired(lambda m, x: (inside[i].set(), may_leave[i].wait(30), m.f(x))[2], f=lin(1))
        sg.attach(model, {"f": o.SupCon()})(torch.ones(2, 1), local_target=[0, 0])

    counter, threads = (
        Counting("eager"),
        [threading.Thread(target=first_call, args=[i]) for i in (0, 1)],
    )
    function = torch.compile(lambda x: x + 1, backend=counter)
    for thread, event in zip(threads, inside, strict=True):
        thread.start(), event.wait(30)
    function(one())
    for thread, event in zip(threads, may_leave, strict=True):
        event.set(), thread.join(), function(one())
    assert len(counter.runs) == 3


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs boxed_grads_call")
def test_a_boxed_function_that_overwrites_its_own_buffer(way):
    class Product(torch.autograd.Function):
        boxed_grads_call = True

        @staticmethod
        def forward(ctx, x, w):
            ctx.buffer = x.clone()
            return x * w

        @staticmethod
        def backward(ctx, grads):
            return None, ctx.buffer.mul_(grads.pop())

    model = Wired(lambda self, x: Product.apply(x, self.w), w=nn.Parameter(3 * one()))
    loss_of(sg.attach(model, half_square), way, 2 * one()).backward()
    assert model.w.grad == 14


WITHOUT_NAMES = """
import sys, torch, torch._dynamo.symbolic_convert
torch.optim.SGD([torch.ones(1)]).step()
sys.modules["torch._dynamo.comptime"] = None
del torch._dynamo.symbolic_convert.InstructionTranslator
del torch._C._dynamo.eval_frame._FrameAction
import sidegrad as sg
net = sg.attach(torch.nn.Linear(2, 2), sg.objectives.CrossEntropy(2))
net(torch.ones(2, 2), local_target=[0, 1]).sum().backward()
torch.optim.SGD(net.parameters()).step()
print(*net.metrics())
"""


@pytest.mark.exhaustive
def test_eager_use_needs_no_private_name_of_dynamo():
    assert run(sys.executable, "-c", WITHOUT_NAMES).split() == ["loss/model", "weight/model"]


def test_a_copy_watches_its_own_loop():
    net = sg.attach(toy(), {"1": half_square})
    twin = copy.deepcopy(net)
    for each in (net, twin, twin):
        each(one()).backward()
    torch.optim.SGD(net.parameters()).step()
    with pytest.raises(RuntimeError, match="several backward passes"):
        torch.optim.SGD(twin.parameters()).step()
