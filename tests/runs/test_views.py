"""Views, and objectives that join the runs of their layer."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from sidegrad import objectives as o
from tests.compiling import Counting
from tests.runs.losses import LABELS, LOSSES, ntxent, supcon
from tests.steps import Wired, loss_of, task, wavy

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("float64")]


def encoder(depth=3):
    blocks = (
        nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.BatchNorm2d(2), nn.Tanh())
        for _ in range(depth)
    )
    return nn.Sequential(*blocks)


def pooling_head():
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.BatchNorm1d(8), nn.Linear(8, 3))


def crops(sizes=(5, 5, 3)):
    return [torch.randn(4, 2, size, size) for size in sizes]


def grads(module):
    return [torch.zeros_like(p) if p.grad is None else p.grad for p in module.parameters()]


def by_autograd(model, heads, views, loss, reach, window=1, used=None):
    """Each loss has forwards of its own, which are detached where its reach ends."""
    isolated = reach == "isolated"

    def output(x, first, last):
        return model[first : last + 1](model[:first](x).detach())

    total = sum(task(output(x, max(0, 3 - window) if isolated else 0, 2)) for x in views[:used])
    for i, head in enumerate(heads):
        first = max(0, i + 1 - window) if isolated else i if reach == "layer" else 0
        total = total + 0.7 * loss([head(output(x, first, i)) for x in views])
    total.backward()


def assert_right(kind, reach, way, *, window=1, head=pooling_head, used=None, wrap=None):
    model, views = encoder(), crops()
    chosen = sg.Isolated(window) if reach == "isolated" else reach
    net = sg.attach(model, {"[01]": kind(head=head and head())}, reach=chosen, weight=0.7)
    net.initialize(sg.Views(*views), local_target=LABELS)
    plain, heads = copy.deepcopy((model, [each.head for each in net.objectives.values()]))
    options = {
        "local_target": torch.tensor(LABELS),
        "task": lambda outputs: sum(map(task, outputs[:used])),
    }
    loss_of(wrap(net) if wrap else net, way, sg.Views(*views), **options).backward()
    by_autograd(plain, heads, views, LOSSES[kind], reach, window, used)
    torch.testing.assert_close(grads(net), grads(nn.ModuleList([plain, *heads])))


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("head", [None, pooling_head])
@pytest.mark.parametrize(
    ("reach", "window"), [("layer", 1), ("upstream", 1), ("isolated", 1), ("isolated", 2)]
)
def test_views_of_two_sizes(kind, head, reach, window, way):
    assert_right(kind, reach, way, window=window, head=head)


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
def test_a_view_that_the_task_does_not_use_still_gets_its_gradient(reach):
    assert_right(o.NTXent, reach, "injected", used=1)


@pytest.mark.parametrize(
    ("kind", "reach"),
    [(o.NTXent, "layer"), (o.VICReg, "upstream"), (o.SupCon, "isolated"), (o.BarlowTwins, "layer")],
)
@pytest.mark.compiles
def test_compiled(kind, reach):
    counter = Counting()

    def wrap(net):
        return torch.compile(net, backend=counter, fullgraph=reach != "isolated")

    assert_right(kind, reach, "injected", used=2, wrap=wrap)
    assert counter.graphs == 1 or (reach == "isolated" and counter.runs)


@pytest.mark.parametrize("around", ["model", "wrapper"])
@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
def test_in_checkpoints(around, reach, way):
    model, views, found = encoder(2), sg.Views(*crops()), []
    for checkpointed in (None, around):

        def wiring(self, x, where=checkpointed):
            return checkpoint(self.f, x, use_reentrant=False) if where == "model" else self.f(x)

        net = sg.attach(Wired(wiring, f=copy.deepcopy(model)), {"f.0": o.NTXent()}, reach=reach)

        def loss(views, net=net):
            return loss_of(net, way, views, task=lambda outputs: sum(map(task, outputs)))

        (
            checkpoint(loss, views, use_reentrant=False)
            if checkpointed == "wrapper"
            else loss(views)
        ).backward()
        found.append((grads(net), net.losses))
    torch.testing.assert_close(*found)


def test_each_view_has_its_own_share(way):
    layer, views = nn.Linear(3, 3), torch.randn(2, 4, 3)
    net = sg.attach(layer, o.NTXent(head=nn.Flatten()), weight=sg.Share(0.5))
    loss_of(net, way, sg.Views(*views), task=lambda outputs: sum(map(task, outputs))).backward()
    outputs = [layer(x) for x in views]
    g, u = (
        torch.autograd.grad(loss, outputs) for loss in (sum(map(task, outputs)), ntxent(outputs))
    )
    both = [a + 0.5 * a.norm() * b / b.norm() for a, b in zip(g, u, strict=True)]
    torch.testing.assert_close(
        grads(layer), torch.autograd.grad(outputs, list(layer.parameters()), both)
    )


def two_in_one(encode):
    return Wired(lambda self, *views: torch.cat([self.enc(x) for x in views]), enc=encode)


@pytest.mark.parametrize("reach", ["upstream", "isolated"])
def test_a_model_that_encodes_both_views_itself(reach, way):
    encoder = nn.PReLU()  # which leaves these inputs as they are
    net = sg.attach(two_in_one(encoder), {"enc": o.NTXent(head=nn.Flatten())}, reach=reach)
    loss_of(net, way, torch.eye(4), torch.eye(4)).backward()
    assert net.losses["enc"].item() == pytest.approx(0.000272, rel=0.01)


def test_an_isolated_layer_that_runs_more_often_than_at_first():
    net = sg.attach(
        two_in_one(nn.Linear(3, 3)), {"enc": o.NTXent(head=nn.Flatten())}, reach="isolated"
    )
    net(x := torch.randn(4, 3))
    with pytest.raises(RuntimeError, match=r'layer "enc" ran once in earlier calls.*again'):
        net(x, 2 * x)
    for views in ([x, 2 * x], [x, 2 * x, 3 * x]):
        net(*views)
        torch.testing.assert_close(net.losses["enc"], ntxent(list(map(net.model.enc, views))))


@pytest.mark.parametrize("kind", [o.NTXent, o.VICReg, o.BarlowTwins])
@pytest.mark.parametrize("how", ["layer", "isolated", "compiled", "summed"])
def test_two_calls_with_one_run_each_are_refused_unless_the_views_are_stated(kind, how, way):
    def loss(**options):
        objective = kind(head=nn.Flatten(), **options)
        objective = o.WeightedSum((1, objective)) if how == "summed" else objective
        net = sg.attach(layer, objective, reach="isolated" if how == "isolated" else "layer")
        call = torch.compile(net, backend=Counting(), fullgraph=True) if how == "compiled" else net
        total = sum(loss_of(call, way, x, task=lambda y: 0 * y.sum()) for x in stacks)
        net.remove()
        return total

    layer, stacks = nn.Linear(3, 3), torch.randn(2, 8, 3)
    with pytest.raises(RuntimeError, match=r"the model itself.*sg\.Views.*views=2"):
        loss().backward()
    layer.zero_grad()
    loss(views=2).backward()
    expected = sum(LOSSES[kind](layer(x).chunk(2)) for x in stacks)
    torch.testing.assert_close(
        grads(layer), torch.autograd.grad(expected, list(layer.parameters()))
    )


@pytest.mark.parametrize("kind", [o.NTXent, o.VICReg, o.BarlowTwins])
def test_with_stated_views_each_run_holds_them_all(kind):
    net, stacks = sg.attach(nn.Linear(3, 3), kind(head=nn.Flatten(), views=3)), torch.randn(2, 9, 3)
    expected = sum(LOSSES[kind](net.model(x).chunk(3)) for x in stacks)
    torch.testing.assert_close(net(sg.Views(*stacks), return_local_loss=True)[1], expected)


@pytest.mark.parametrize("kind", LOSSES)
def test_masked_samples_change_nothing(kind):
    views, valid = torch.randn(2, 5, 3), torch.arange(5) < 4
    views[:, 4] = torch.nan
    net = sg.attach(nn.Linear(3, 3), kind(head=nn.Flatten()), target=0, mask=1)
    loss = net(sg.Views(*views), local_target=([*LABELS, 0], valid), return_local_loss=True)[1]
    torch.testing.assert_close(loss, LOSSES[kind](list(net.model(views[:, :4]))))


def test_supcon_joins_views_and_no_other_runs():
    layer, x = nn.Linear(3, 3), torch.randn(4, 3)
    net = sg.attach(nn.Sequential(layer, layer), {"0": o.SupCon(head=nn.Flatten())})
    loss = net(x, local_target=LABELS, return_local_loss=True)[1]
    torch.testing.assert_close(loss, supcon([layer(x)]) + supcon([layer(layer(x))]))


@pytest.mark.parametrize("compiled", [False, True])
def test_the_terms_of_a_sum_join_or_not_as_they_would_alone(compiled, way):
    def near_input(output, target, *, layer_input):
        return F.mse_loss(output, layer_input) * F.mse_loss(output, target)

    terms = (
        (1, o.NTXent(head=nn.Flatten())),
        (1, o.SupCon(head=nn.Flatten()), 0),
        (1, near_input, 1),
    )
    sources = sg.targets.LocalTarget(), sg.targets.Argument(0)
    net, views = (
        sg.attach(layer := nn.Linear(3, 3), o.WeightedSum(*terms), target=sources),
        torch.randn(2, 4, 3),
    )
    call = torch.compile(net, backend=Counting(), fullgraph=True) if compiled else net
    options = {"local_target": torch.tensor(LABELS), "task": lambda outputs: 0 * outputs[0].sum()}
    loss_of(call, way, sg.Views(*views), **options).backward()
    outputs = list(layer(views))
    expected = ntxent(outputs) + supcon(outputs) + sum(F.mse_loss(layer(x), x) ** 2 for x in views)
    torch.testing.assert_close(
        grads(layer), torch.autograd.grad(expected, list(layer.parameters()))
    )


def test_an_objective_of_one_s_own_gets_each_run_in_its_memory_format():
    def objective(outputs, target, *, layer_input):
        seen.append(([t.is_contiguous() for t in outputs], target, len(layer_input)))
        return sum(wavy(t.relu_()) for t in outputs)

    objective.joins_runs, seen, (a, b, _) = True, [], crops()
    net = sg.attach(nn.Sequential(nn.Identity()), {"0": objective}, reach="upstream")
    views = a.requires_grad_(), b.contiguous(memory_format=torch.channels_last)
    (0 * net(sg.Views(*views), local_target="as it is", local_scale=1)[0].sum()).backward()
    assert seen == [([True, False], "as it is", 2)]
    torch.testing.assert_close(a.grad, torch.autograd.grad(wavy(a.relu()), a)[0])


def test_other_arguments_and_calls_without_grad():
    model = Wired(lambda self, x, gain, shift: self.f(x) * gain + shift, f=nn.Linear(3, 3))
    net, (a, b) = sg.attach(model, {"f": o.CrossEntropy(2)}), torch.randn(2, 4, 3)
    with torch.no_grad():
        found = net(sg.Views(a, b), 2, shift=sg.Views(0, 1))
    torch.testing.assert_close(found, (model(a, 2, 0), model(b, 2, 1)))
    both = net.predict(sg.Views(a, b), 1, 0)
    torch.testing.assert_close(both["f"], tuple(net.predict(x, 1, 0)["f"] for x in (a, b)))


def test_views_that_do_not_fit():
    net, x = sg.attach(two_in_one(nn.Linear(3, 3)), {"enc": o.NTXent()}), torch.randn(4, 3)
    with pytest.raises(ValueError, match="at least one view"):
        sg.Views()
    with pytest.raises(ValueError, match=r"batch sizes \[4, 2\]"):
        net(sg.Views(x, x[:2]))
    with pytest.raises(ValueError, match=r'(?s)batch sizes \[4, 2\].*views=2.*layer "enc"'):
        net(x, x[:2])
    with pytest.raises(ValueError, match="equally many views"):
        net(sg.Views(x, x), sg.Views(x))


@pytest.mark.parametrize("reach", ["layer", "isolated"])
def test_the_audit(reach):
    net, views = sg.attach(encoder(), {"[01]": o.NTXent()}, reach=reach), sg.Views(*crops())
    report = sg.audit(net, views, task_loss=lambda outputs: task(outputs[0]))
    net(views, return_local_loss=True)[1].backward()
    for name, found in report.objectives.items():
        norm = nn.utils.get_total_norm(grads(net.model.get_submodule(name)))
        assert (found.loss, found.norm) == pytest.approx((net.losses[name].item(), norm.item()))
    assert not report.problems


@pytest.mark.parametrize("window", [1, 2])
def test_a_block_that_joins_its_views_steps_once(window):
    model, views = encoder(), sg.Views(*crops())
    steps = sg.Isolated(window, optimizer=lambda parameters: torch.optim.SGD(parameters, 0.1))
    pairs = zip((copy.deepcopy(model), model), (steps, sg.Isolated(window)), strict=True)
    ours, plain = (sg.attach(m, {"[01]": o.NTXent()}, reach=reach) for m, reach in pairs)
    for net in (ours, plain):
        sum(map(task, net(views))).backward()
        torch.optim.SGD(net.parameters(), 0.1).step()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())


def test_one_block_at_a_time():
    net, views = sg.attach(encoder(), {"?": o.NTXent()}, reach="isolated"), crops()
    net.train_only("1")
    net(sg.Views(*views))[0].sum().backward()
    model, head = net.model, net.objectives["1"].head
    expected = ntxent([head(model[1](model[0].eval()(x))) for x in views])
    torch.testing.assert_close(
        grads(model[1]), torch.autograd.grad(expected, [*model[1].parameters()])
    )
    assert model[0][0].weight.grad is None
