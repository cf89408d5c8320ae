"""Windows and detached skips, against plain autograd with one forward for each loss."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from sidegrad._torch import graph
from tests.programs.drawing import Gain
from tests.stacks.routes import assert_close
from tests.steps import Probe, Wired, assert_matches_oracle, loss_of, task, wavy

pytestmark = pytest.mark.usefixtures("float64")


def stage(fused=False):
    last = Gain("fused") if fused else nn.Dropout(0.2)
    return nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), last)


def chain(self, x, call=lambda i, layer, x: layer(x)):
    for i, layer in enumerate(self.stages):
        x = F.silu(call(i, layer, x), inplace=True)
    return self.last(x)


def densely(self, x, call=lambda i, layer, x: layer(x)):
    outputs = [call(0, self.stages[0], x)]
    for i, layer in enumerate(self.stages[1:], 1):
        outputs.append(call(i, layer, sum(outputs).tanh()))
    return self.last(sum(outputs))


def windowed(model, heads, windows, weights, x):
    """Each loss gets a forward in which the cuts before its window are detached."""
    total = 0
    for number, window in enumerate([*windows, windows[-1]]):
        outputs = []

        def call(i, layer, x, first=number - window + 1, outputs=outputs):
            if isinstance(layer[-1], Gain):
                outputs.append(layer[:-1](x).sin() * layer[-1].weight)
            else:
                outputs.append(layer(x))
            return (outputs[-1].detach() if i < first else outputs[-1]).clone()

        torch.manual_seed(1)
        output = model.wiring(model, x, call)
        is_task = number == len(windows)
        total = total + (
            task(output) if is_task else weights[number] * heads[number](outputs[number], None)
        )
    return total


@settings(max_examples=30)
@given(
    windows=st.lists(st.integers(1, 5), min_size=4, max_size=4),
    idle=st.integers(0, 7),
    tied=st.booleans(),
    kind=st.sampled_from(["plain", "fused", "checkpoints", "twice"]),
    wiring=st.sampled_from([chain, densely]),
)
def test_any_windows(way, windows, idle, tied, kind, wiring):
    stages = nn.ModuleList(stage(kind == "fused") for _ in windows)
    if tied:
        stages[2][0].weight = stages[0][0].weight
    model, heads = Wired(wiring, stages=stages, last=nn.Linear(3, 2)), [Probe(18) for _ in windows]
    plain, plain_heads = copy.deepcopy((model, nn.ModuleList(heads)))
    if kind == "checkpoints":
        model.wiring = lambda self, x: wiring(
            self, x, lambda _, f, x: checkpoint(f, x, use_reentrant=False)
        )
    weights = [0.7 * (i != idle) for i in range(4)]
    options = [heads, weights, map(sg.Isolated, windows)]
    heads, weight, reach = (dict(zip(stages, each, strict=True)) for each in options)
    net, x = (
        sg.attach(model, heads, weight=weight, reach=reach),
        torch.randn(4, 2, 3, 3).requires_grad_(),
    )
    torch.manual_seed(1)
    loss = loss_of(net, way, x, task=task)
    for retain in [True] * (kind == "twice") + [False]:
        ours = torch.autograd.grad(
            loss, [x, *net.parameters()], retain_graph=retain, materialize_grads=True
        )
    right = windowed(plain, plain_heads, windows, weights, x)
    theirs = [x, *plain.parameters(), *plain_heads.parameters()]
    torch.testing.assert_close(ours, torch.autograd.grad(right, theirs, materialize_grads=True))
    assert all(each[1].num_batches_tracked <= 1 + (kind == "checkpoints") for each in stages)


@pytest.mark.parametrize("window", [2, 3, 5])
def test_a_block_that_several_later_ones_read_steps_once_on_their_sum(window):
    model = Wired(densely, stages=nn.ModuleList(stage() for _ in range(4)), last=nn.Linear(3, 2))
    plain, x, steps = copy.deepcopy(model), torch.randn(4, 2, 3, 3), []

    def optimizer(parameters):
        made = torch.optim.SGD(parameters, 1.0)
        made.register_step_post_hook(lambda *_: steps.append(made))
        return made

    net = sg.attach(model, {"stages.?": wavy}, reach=sg.Isolated(window, optimizer=optimizer))
    net.initialize(x)
    torch.manual_seed(1)
    task(net(x)).backward()
    windowed(plain, [wavy] * 4, [window] * 4, [1] * 4, x).backward()
    assert len(steps) == len(set(steps)) == 4
    right = [p - p.grad for p in plain.stages.parameters()]
    torch.testing.assert_close(list(model.stages.parameters()), right)


def test_the_graph_behind_a_block_does_not_grow_with_depth():
    model, sizes = nn.Sequential(*(nn.Linear(2, 2) for _ in range(12))), []
    for layer in model:
        layer.register_forward_hook(lambda _, __, y: sizes.append(len(graph.walk([y.grad_fn]))))
    sg.attach(model, {"*": wavy}, reach=sg.Isolated(3))(torch.ones(2))
    assert sizes[0] < sizes[1] == sizes[-1]


def test_a_window_as_long_as_the_net_is_upstream(way):
    model = nn.Sequential(stage(), stage(), stage(), nn.Linear(3, 2))
    x, grads = torch.randn(4, 2, 3, 3), []
    for reach in (sg.Isolated(4), "upstream"):
        net = sg.attach(model, {"[012]": wavy}, reach=reach)
        torch.manual_seed(1)
        grads.append(torch.autograd.grad(loss_of(net, way, x, task=task), net.parameters()))
        net.remove()
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("window", [1, 2, 3])
def test_memory_grows_with_the_window_and_not_with_depth(window):
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)) for _ in range(8))
    )
    alive, counts = weakref.WeakSet(), []
    for block in model:
        block[1].register_forward_hook(
            lambda _, __, y: alive.add(y.untyped_storage()) or counts.append(len(alive))
        )
    net = sg.attach(model, {"?": wavy}, reach=sg.Isolated(window))
    gc.disable()
    try:
        output = net(torch.randn(3, 2))
        assert (max(counts), len(alive)) == (window, window - 1)
        output.sum().backward()
        assert not alive
    finally:
        gc.enable()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_window_in_half_precision(dtype, way):
    model, x = (
        nn.Sequential(*(nn.Linear(3, 3) for _ in range(4))).float(),
        torch.randn(5, 3).float(),
    )
    net, grads = sg.attach(model, {"[012]": wavy}, reach=sg.Isolated(2)), []
    for enabled in (True, False):
        with torch.autocast("cpu", dtype, enabled):
            loss = loss_of(
                net, way, x, task=task, **{"local_scale": 1} if way == "injected" else {}
            )
        grads.append(torch.autograd.grad(loss, net.parameters()))
    assert_close(*grads, 0.05)


def test_a_window_still_refuses_a_skip_and_a_second_derivative():
    def skipping(self, x):
        hidden = self.a(x)
        return self.b(hidden) + hidden

    layers = {"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)}
    net = sg.attach(Wired(skipping, **layers), {"b": wavy}, reach=sg.Isolated(2))
    with pytest.raises(RuntimeError, match=r'bypasses the cut after layer "b".*skips="detach"'):
        net(torch.ones(2))
    net = sg.attach(net.remove(), {"a": wavy}, reach=sg.Isolated(2), weight=0)
    with pytest.raises(RuntimeError, match=r'layer "a" is isolated.*create_graph'):
        torch.autograd.grad(net(torch.ones(2)).sum(), net.parameters(), create_graph=True)


def same(x):
    return x


def unet(self, x, around=same):
    first = self.a(x).tanh()
    second = self.b(F.avg_pool2d(first, 2))
    up = F.interpolate(self.c(second), scale_factor=2)
    return self.last(self.d(torch.cat([up, around(first)], 1)))


def dense(self, x, around=same):
    features = [self.a(x)]
    features.append(self.b(features[0]))
    features.append(self.d(torch.cat([around(features[0]), features[1]], 1)))
    return self.last(self.c(sum(map(around, features))))


def inside_a_residual(self, x, around=same):
    x = self.a(x)
    early = self.c(x)  # made before the cut, from its block
    out = self.d(torch.cat([self.b(x), around(x).mT], 1))
    skip = around(early)
    skip.add_(out)
    return self.last(skip + around(x))


def into_a_selected_layer(self, x, around=same):
    x = self.a(x)
    out = self.b(x)
    return self.last(
        self.d(torch.cat([out, checkpoint(self.c, around(x), use_reentrant=False)], 1))
    )


@pytest.mark.parametrize(
    ("wiring", "reaches"),
    [
        (unet, {"b": "isolated", "c": "isolated", "d": "upstream"}),
        (dense, {"b": "isolated", "d": "isolated"}),
        (inside_a_residual, {"b": "isolated", "d": "layer"}),
        (into_a_selected_layer, {"b": "isolated", "c": "layer"}),
    ],
)
def test_detached_skips(wiring, reaches, way):
    layers = {
        name: nn.Conv2d(4 if name == "d" else 2, 2, 1) for name in ["a", "b", "c", "d", "last"]
    }
    model, x = Wired(wiring, **layers), torch.randn(3, 2, 4, 4, requires_grad=True)
    by_hand = copy.deepcopy(model)
    by_hand.wiring = lambda self, x: wiring(self, x, torch.Tensor.detach)
    objectives = dict.fromkeys(reaches, wavy)
    right = assert_matches_oracle(by_hand, objectives, x, way, reach=reaches)

    detaching = {
        n: sg.Isolated(skips="detach") if r == "isolated" else r for n, r in reaches.items()
    }
    net = sg.attach(model, objectives, reach=detaching, weight=0.7)
    loss_of(net, way, x.clone(), task=task).backward()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (net, right)))


def test_a_skip_through_a_custom_function_is_refused_and_not_dropped():
    class Add(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a, b: a + b)
        backward = staticmethod(lambda ctx, grad: (grad, grad))

    def wiring(self, x):
        x = self.a(x)
        return Add.apply(self.c(self.b(x)), x).sin()

    model = Wired(wiring, **{name: nn.Linear(2, 2) for name in "abc"})
    with pytest.raises(RuntimeError, match='bypasses the cut after layer "b"'):
        sg.attach(model, {"b": wavy}, reach=sg.Isolated(skips="detach"))(torch.ones(2))


@pytest.mark.peers
def test_the_densenet_of_torchvision():
    models = pytest.importorskip("torchvision.models")
    model = models.DenseNet(4, (2, 2), 4, num_classes=3)
    net = sg.attach(model, {"*.denselayer?": wavy}, reach=sg.Isolated(skips="detach"))
    net.weights = 0
    net.weights["features.denseblock1.denselayer2"] = 1
    (0 * net(torch.randn(2, 3, 32, 32)).sum()).backward()
    trained = {
        n.rsplit(".", 2)[0]
        for n, p in model.named_parameters()
        if p.grad is not None and p.grad.any()
    }
    assert trained == {"features.denseblock1.denselayer2"}
