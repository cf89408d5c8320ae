"""How many graphs a run takes, and several calls in one graph."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import sidegrad as sg
from sidegrad import objectives as o
from tests.compiling import Counting
from tests.steps import Wired, loss_of, task, wavy

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.compiles]


def small():
    return nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 2))


def grads(*nets):
    return [torch.zeros_like(p) if p.grad is None else p.grad for n in nets for p in n.parameters()]


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("result", [lambda y: y, torch.sin, torch.flatten, lambda y: y.sum()])
def test_two_calls_of_which_the_loss_uses_one(result, used):
    net, (a, b), found = sg.attach(small(), {"0": wavy}), torch.randn(2, 4, 3), []

    def both(a, b):
        return result(net(a)), result(net(b))

    for call in (both, torch.compile(both, backend=Counting(), fullgraph=True)):
        net.zero_grad()
        (0 * call(a, b)[used].sum()).backward()
        found.append(grads(net))
    torch.testing.assert_close(*found)
    assert found[0][0].any()


def test_two_wrappers_in_one_graph_with_a_backward_for_each():
    nets, x = nn.ModuleList(sg.attach(small(), {"0": wavy}) for _ in range(2)), torch.randn(4, 3)
    model, found = Wired(lambda self, x: [net(x) for net in self.nets], nets=nets), []
    for call in (model, torch.compile(model, backend=Counting(), fullgraph=True)):
        nets.zero_grad()
        for output in call(x):
            task(output).backward(retain_graph=True)
        torch.optim.SGD(nets.parameters(), 0.0).step()
        found.append(grads(nets))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("compiled", ["net", "layers"])
def test_stages_that_are_checkpointed_layer_by_layer(compiled):
    def in_pieces(self, x):
        return checkpoint_sequential(self.stage, 2, x, use_reentrant=False)

    net = sg.attach(Wired(in_pieces, stage=small()), {"stage": wavy}, may_skip=True)
    twin, x = copy.deepcopy(net), torch.randn(4, 3)
    for each in [twin] if compiled == "net" else twin.model.stage:
        each.compile(backend=Counting())
    sum(task(each(x)) for each in (net, twin)).backward()
    torch.testing.assert_close(
        (grads(twin), twin.losses), (grads(net), {"stage": wavy(net.model(x))})
    )


@pytest.mark.parametrize("start", [0.0, 0.25])
@pytest.mark.exhaustive
def test_ten_seeds_with_a_schedule_a_short_batch_and_validation(start):
    counter, graphs = Counting(), []
    for seed in range(10):
        torch.manual_seed(seed)
        objectives, teacher = (
            {"0": o.SupCon(), "2": o.Hint(), "": wavy},
            sg.targets.Teacher(small()),
        )
        net = sg.attach(small(), objectives, target={"2": teacher})
        call, optimizer = torch.compile(net, backend=counter), torch.optim.SGD(net.parameters())
        counter.runs.clear()
        for weight in (start, 0.5, 0.75, 1.0):
            net.weights = weight
            for size in (8, 8, 6):
                y = torch.arange(size) % 2
                F.cross_entropy(call.train()(torch.randn(size, 3), local_target=y), y).backward()
                optimizer.step(), optimizer.zero_grad()
            with torch.no_grad():
                call.eval()(torch.randn(5, 3))
        assert len(counter.runs) >= 14  # a new wrapper is eager at first, and to size its heads
        graphs.append(counter.graphs)
    assert graphs[0] == graphs[-1] <= (4 if start else 5)  # weights of zero take their own


SCHEDULED = {
    "local_scale": (lambda: wavy, None),
    "temperature": (o.SupCon, torch.arange(4) % 2),
    "temperature of logits": (o.SoftTargets, torch.eye(4, 5)),
    "label_smoothing": (lambda: o.CrossEntropy(2), torch.arange(4) % 2),
    "label_smoothing of probabilities": (lambda: o.CrossEntropy(2), torch.eye(2).repeat(2, 1)),
    "beta": (lambda: o.PredSim(2), torch.arange(4) % 2),
    "variance": (o.Decorrelation, None),
    "threshold": (o.ForwardForward, torch.arange(4) % 2),
}


@pytest.mark.parametrize("name", SCHEDULED)
def test_a_changing_number_takes_two_graphs(name, monkeypatch):
    monkeypatch.setattr("sidegrad._kernels.logits._LOGITS_AT_ONCE", 80)  # so that it takes chunks
    (make, target), counter, x = SCHEDULED[name], Counting(), torch.randn(4, 3)
    net = sg.attach(small(), {"0": make()})
    compiled = torch.compile(net, backend=counter, fullgraph=True)
    for value in (0.5, 0.3, 1.0, 0.1):
        options, found = {name: value} if name == "local_scale" else {}, []
        if not options:
            setattr(net.objectives["0"], name.split()[0], value)
        for call in (compiled, net):
            net.zero_grad()
            task(call(x, local_target=target, **options)).backward()
            found.append(grads(net))
        torch.testing.assert_close(*found)
    assert counter.graphs == 2


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch cannot trace such a hook")
@pytest.mark.parametrize("name", ["0", "0.b", "1"])
def test_a_block_that_hooks_a_tensor(name, reach, way):
    def hooking(self, x):
        (hidden := self.a(x)).register_hook(lambda grad: 2 * grad)
        return self.b(hidden)

    model = nn.Sequential(Wired(hooking, a=nn.Linear(3, 3), b=nn.Linear(3, 3)), nn.Linear(3, 3))
    net, x, found = sg.attach(model, {name: wavy}, reach=reach), torch.randn(4, 3), []
    for call in (net, torch.compile(net, backend=Counting(), fullgraph=True)):
        net.zero_grad()
        loss_of(call, way, x, task=task).backward()
        found.append((grads(net), net.losses))
    torch.testing.assert_close(*found)
