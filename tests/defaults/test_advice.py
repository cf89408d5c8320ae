"""Cause an error, copy the code that its message gives, and compare the result with autograd.

Each case is a program with a slip, and the text in the message that is put in its place.
"""

import functools
import re
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import Wired, task, wavy

pytestmark = pytest.mark.usefixtures("float64")

# `a`, `b` and `c` are linear layers. The objective is on `b`.
PROGRAM = """
model = Wired(lambda self, x: {forward}, a=a, b={b}, c=c)
net = sg.attach(model, {{{key}: {objective}}}, {options})
optimizer = torch.optim.SGD({trained}.parameters(), 0)
{before}
for _ in range(3):
    optimizer.zero_grad()
    {backward}
    optimizer.step()
"""
USUAL = {
    "forward": "self.c(self.b(self.a(x)))",
    "b": "b",
    "key": "'b'",
    "objective": "wavy",
    "options": "",
    "trained": "net",
    "before": "",
    "backward": "task(net(x, local_target=y)).backward()",
}
RETURNED = "out, local = net(x, {}); (task(out) + local).backward()"
STEPPING = "reach=sg.Isolated(optimizer=functools.partial(torch.optim.SGD, lr=0))"


def layer(n):
    return wavy(n.b(n.a(n.x).detach()))


def plain(n):
    return task(n.c(n.b(n.a(n.x))))


def added(n):
    return plain(n) + layer(n)


def upstream(n):
    return plain(n) + wavy(n.b(n.a(n.x)))


def isolated(n):
    return task(n.c(n.b(n.a(n.x)).detach())) + wavy(n.b(n.a(n.x)))


def classified(n, of=lambda output: output):
    head = n.net.objectives["b"].head
    return plain(n) + F.cross_entropy(head(of(n.b(n.a(n.x).detach()))), n.y)


def case(advice, expected, fix, **slip):
    """`fix` has the parts of the program that change. In them, {} stands for `advice`."""
    return pytest.param(advice, expected, slip, fix, id=f"{expected.__name__}: {advice}")


CASES = [
    case(
        'reach="upstream"',
        lambda n: task(n.c(n.a(n.x).tanh())) + wavy(n.a(n.x).tanh()),
        {"options": "{}"},
        b="nn.Tanh()",
    ),
    case(
        "local_scale=1 / batches",
        added,
        {"backward": "for _ in 'ab': (task(net(x, {})) / batches).backward()"},
        backward="for _ in 'ab': (task(net(x)) / batches).backward()",
    ),
    case(
        "return_local_loss=True",
        added,
        {"backward": "for _ in 'ab': z, local = net(x, {}); (task(z) + local).div(2).backward()"},
        backward="for _ in 'ab': (task(net(x)) / 2).backward()",
    ),
    case(
        "local_scale=scaler",
        added,
        {
            "backward": "scaler.scale(task(net(x, {}))).backward(); "
            "scaler.step(optimizer); scaler.update()"
        },
        backward="scaler.scale(task(net(x))).backward(); scaler.step(optimizer)",
    ),
    case(
        "local_scale=(scaler, 1 / batches)",
        added,
        {
            "backward": "[scaler.scale(task(net(x, {})) / 2).backward() for _ in 'ab']; "
            "scaler.step(optimizer); scaler.update()"
        },
        backward="[scaler.scale(task(net(x, local_scale=scaler)) / 2).backward() for _ in 'ab']",
    ),
    case(
        "local_scale=0",
        plain,
        {"backward": "task(net.eval()(x.clone().requires_grad_(), {})).backward()"},
        options="reach='upstream'",
        backward="task(net.eval()(x.clone().requires_grad_())).backward()",
    ),
    case(
        "return_local_loss=True",
        added,
        {"backward": RETURNED},
        backward="torch.autograd.grad(task(net(x)), a.weight, create_graph=True)",
    ),
    case(
        "return_local_loss=True",
        lambda n: plain(n) + wavy(n.b(n.a(n.x).detach()) @ n.c.weight),
        {"backward": RETURNED},
        objective="lambda output, _: wavy(output @ c.weight)",
    ),
    case(
        "return_local_loss=True",
        added,
        {"backward": "local = net(x, {})[1]; (task(kept.pop()) + local).backward()"},
        before="kept = []; c.register_forward_hook(lambda *given: kept.append(given[2]))",
        backward="net(x); task(kept.pop()).backward()",
    ),
    case(
        "use_reentrant=False",
        added,
        {"forward": "self.c(checkpoint(self.b, self.a(x), {}))"},
        forward="self.c(checkpoint(self.b, self.a(x), use_reentrant=True))",
    ),
    case(
        "may_skip=True",
        lambda n: task(n.c(n.a(n.x))),
        {"options": "{}"},
        forward="self.c(self.a(x))",
    ),
    case(
        'net.weights["b"] = 0',
        lambda n: task(n.c(n.b(n.a(n.x)).detach())),
        {"before": "{}"},
        forward="self.c(torch.no_grad()(self.b)(self.a(x)))",
    ),
    case(
        'net.weights["b"] = 0',
        lambda n: task(n.c(n.b(n.a(n.x)).detach())),
        {"before": "a.requires_grad_(False), b.requires_grad_(False); {}"},
        before="a.requires_grad_(False), b.requires_grad_(False)",
    ),
    case(
        'reach=sg.Isolated(skips="detach")',
        lambda n: task(n.c((n.b(h := n.a(n.x)) + h).detach())) + wavy(n.b(h)),
        {"options": "{}"},
        forward="self.c(self.b(h := self.a(x)) + h)",
        options="reach='isolated'",
    ),
    case(
        "weight=1.0",
        isolated,
        {"options": "reach='isolated', {}"},
        options="reach='isolated', weight=sg.Share(1)",
    ),
    case(
        "one optimizer for all blocks",
        isolated,
        {"options": "reach=sg.Isolated()"},
        options=STEPPING,
        backward="task(net(x, local_scale=torch.ones(()))).backward()",
    ),
    case(
        'pick={"b": 0}',
        added,
        {"options": "{}"},
        b="Wired(lambda self, x: (self.inner(x), None), inner=b)",
        forward="self.c(self.b(self.a(x))[0])",
    ),
    case(
        "sg.objectives.WeightedSum((1, first), (1, second))",
        lambda n: added(n) + layer(n),
        {"objective": "{}", "before": ""},
        before="sg.attach(model, {'b': second})",
    ),
    case(
        "sg.attach(net.remove(), objectives)",
        added,
        {"before": "objectives = dict(b=wavy); net = {}"},
        before="sg.attach(net, dict(b=wavy))",
    ),
    case(
        "net.parameters()",
        classified,
        {"trained": "net"},
        objective="sg.objectives.CrossEntropy(2)",
        trained="model",
    ),
    case(
        'net.objectives["b"].requires_grad_(False)',
        classified,
        {"before": "{}"},
        objective="sg.objectives.CrossEntropy(2)",
        trained="model",
    ),
    case(
        "net(x, local_target=labels)",
        classified,
        {"backward": "task({}).backward()"},
        objective="sg.objectives.CrossEntropy(2)",
        backward="task(net(x)).backward()",
    ),
    case(
        "labels.long()",
        classified,
        {"backward": "task(net(x, local_target={})).backward()"},
        objective="sg.objectives.CrossEntropy(2)",
        backward="task(net(x, local_target=y.double())).backward()",
    ),
    case(
        "local_target=y.clone()",
        classified,
        {"backward": "out = net(x, {}); y.add_(0); task(out).backward()"},
        objective="sg.objectives.CrossEntropy(2)",
        backward="out = net(x, local_target=y); y.add_(0); task(out).backward()",
    ),
    case(
        "net.initialize(x, local_target=y)",
        classified,
        {"before": "{}; [p.numel() for p in net.parameters()]"},
        objective="sg.objectives.CrossEntropy(2)",
        before="[p.numel() for p in net.parameters()]",
    ),
    case(
        "sg.heads.MLP(10, channel_dim=-1)",
        classified,
        {"objective": "sg.objectives.CrossEntropy(head={})"},
        objective="sg.objectives.CrossEntropy(head=sg.heads.MLP(10), channel_dim=-1)",
    ),
    case(
        "return 0 * output.sum()",
        plain,
        {"objective": "lambda output, _: 0 * output.sum()"},
        objective="lambda output, _: torch.zeros(())",
    ),
    case(
        "fullgraph=False",
        isolated,
        {"before": "net = torch.compile(net, backend='aot_eager', {})"},
        options="reach='isolated'",
        before="net = torch.compile(net, backend='aot_eager', fullgraph=True)",
    ),
]


def run(parts):
    torch.manual_seed(0)
    a, b, c = (nn.Linear(3, 3) for _ in range(3))
    y = torch.tensor([0, 1, 1, 0])
    names = {"a": a, "b": b, "c": c, "x": torch.randn(4, 3), "y": y, "labels": y, "batches": 2}
    names |= {"first": wavy, "second": wavy, "scaler": torch.amp.GradScaler("cpu")}
    names |= {"functools": functools, "checkpoint": checkpoint, "Wired": Wired, "sg": sg}
    names |= {"torch": torch, "nn": nn, "task": task, "wavy": wavy}
    exec(PROGRAM.format(**USUAL | parts), names)
    return SimpleNamespace(**names)


@pytest.mark.parametrize(("advice", "expected", "slip", "fix"), CASES)
def test_the_advice_of_an_error_gives_the_right_gradient(advice, expected, slip, fix):
    with pytest.raises(Exception, match=re.escape(advice)):
        run(slip)
    found = run(slip | {part: code.replace("{}", advice) for part, code in fix.items()})
    trained = [p for p in nn.Sequential(found.a, found.b, found.c).parameters() if p.requires_grad]
    grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
    wanted = torch.autograd.grad(expected(found), trained, materialize_grads=True)
    torch.testing.assert_close(grads, list(wanted))
