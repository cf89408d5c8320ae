"""What reaches a compiled graph, beyond the matrix. Every case has in-place ops."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.compiling import Counting
from tests.steps import Probe, Wired, assert_matches_oracle, loss_of, task, wavy

pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.compiles]
DEPTH = 10  # torch keeps 8 graphs for one function


class Residual(nn.Module):
    def __init__(self, width=3):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return F.relu(y, inplace=True)


def residual_net(depth=2):
    blocks = nn.Sequential(*(Residual() for _ in range(depth)))
    return nn.Sequential(nn.Conv2d(2, 3, 1), blocks, nn.Flatten(), nn.Linear(48, 2))


def batch():
    return torch.randn(4, 2, 4, 4), torch.tensor([0, 1, 0, 1])


def assert_as_eager(net, compiled, way, *args, **kwargs):
    """The eager engine has its own oracles. The compiled call comes first, and sizes the heads."""
    found = []
    for call in (compiled, net):
        net.zero_grad()
        loss_of(call, way, *args, task=task, **kwargs).backward()
        found.append(([p.grad for p in net.parameters()], net.losses, net.balance))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("names", [["1.0", "1.1"], ["0", "1.0.conv", "1.1", ""]])
def test_one_graph_with_heads_that_have_no_size_yet(names, reach, way):
    (x, y), counter = batch(), Counting()
    objectives = {name: sg.objectives.SupCon() for name in names}
    net = assert_matches_oracle(
        *(residual_net(), objectives, x, way),
        target=y,
        reach=reach,
        wrap=lambda net: torch.compile(net, backend=counter),
    )
    assert (counter.graphs, counter.missed(net)) == (1, [])


def test_sizing_runs_the_model_once():
    calls, model = [], Wired(lambda self, x: (calls.append(1), self.f(x))[1], f=nn.Linear(2, 2))
    objective = sg.objectives.CrossEntropy(head=nn.LazyLinear(2))
    net = torch.compile(sg.attach(model, {"f": objective}), backend=Counting(), fullgraph=True)
    net(torch.ones(2, 2), local_target=torch.arange(2))
    assert calls == [1]


OPTIONS = {
    "share": lambda: {"weight": sg.Share(0.3, conflict="project")},
    "share of a view": lambda: {"weight": sg.Share(0.3), "pick": lambda y: y[:, :, 1:]},
    "mask": lambda: {"mask": lambda y: torch.arange(4) <= (y + 2)[:, None, None].expand(4, 4, 4)},
    "teacher": lambda: {"target": sg.targets.Teacher(residual_net().train())},
    "itself": lambda: {"target": sg.targets.Layer("1")},
    "rules": lambda: {"feedback": {nn.Conv2d: sg.feedback.KolenPollack()}},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.exhaustive
def test_options_stay_in_the_graph(name):
    (x, y), counter, options = batch(), Counting(), OPTIONS[name]()
    objective = sg.objectives.Hint() if "target" in options else sg.objectives.SupCon()
    net = sg.attach(residual_net(), {"1.0": objective, "1.1.conv": objective}, **options)
    assert_as_eager(
        net, torch.compile(net, backend=counter, fullgraph=True), "injected", x, local_target=y
    )
    assert counter.graphs == 1


def test_the_balance_is_that_of_the_last_run():
    layer = nn.Linear(3, 3)
    net = sg.attach(nn.Sequential(layer, nn.Tanh(), layer), {"0": wavy}, weight=sg.Share(0.3))
    compiled = torch.compile(net, backend=Counting(), fullgraph=True)
    assert_as_eager(net, compiled, "injected", torch.randn(2, 3), local_scale=4.0)


@pytest.mark.parametrize("window", [1, 2])
def test_isolated_blocks_compile_with_their_objectives_and_share_graphs(window, way):
    (x, y), counter = batch(), Counting()
    objectives = {Residual: sg.objectives.CrossEntropy(2)}
    net = sg.attach(residual_net(DEPTH), objectives, reach=sg.Isolated(window))
    net.initialize(x, local_target=y)
    assert_as_eager(net, torch.compile(net, backend=counter), way, x, local_target=y)
    assert counter.missed(net) == []
    assert counter.graphs <= 6
    for name, objective in net.objectives.items():
        assert counter.together(net.model.get_submodule(name).conv.weight, objective.head.weight)


def test_compiled_isolated_blocks_keep_no_activations():
    def kept(depth):
        saved = {}
        net = sg.attach(residual_net(depth), {Residual: wavy}, reach="isolated")
        for block in net.model[1]:
            block.register_forward_pre_hook(
                torch.compiler.disable(lambda m, args: note(saved, m, args[0]))
            )
        output = torch.compile(net, backend=Counting())(batch()[0])
        assert len(saved) == depth
        assert output.requires_grad
        return sum(not each.expired() for each in saved.values())

    def note(saved, module, x):
        saved[module] = torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage())

    assert kept(8) == kept(3) < 3  # those that a graph was traced on


@pytest.mark.parametrize("first", ["compile", "attach"])
@pytest.mark.parametrize(
    ("key", "options"),
    [
        (Residual, {}),
        (Residual, {"reach": "isolated"}),
        ("1.*.conv", {}),
        ("1.*.norm", {"reach": "upstream", "weight": sg.Share(0.3)}),
    ],
)
def test_compiled_blocks_stay_compiled(first, key, options):
    (x, y), counter, model = batch(), Counting(), residual_net(DEPTH)

    def compile_blocks():
        for block in model[1]:
            block.compile(backend=counter, fullgraph=True)

    if first == "compile":
        compile_blocks()
        model(x).sum().backward()
    net = sg.attach(model, {key: sg.objectives.SupCon()}, **options)
    if first == "attach":
        compile_blocks()

    def eagerly(*args, **kwargs):
        with torch.compiler.set_stance("force_eager"):
            return net(*args, **kwargs)

    net.initialize(x, local_target=y)
    counter.runs.clear()
    found = []
    for call in (net, eagerly):
        net.zero_grad()
        task(call(x, local_target=y)).backward()
        found.append(([p.grad for p in net.parameters()], net.losses, net.balance))
    torch.testing.assert_close(*found)
    assert counter.missed(model[1]) == []
    assert counter.graphs <= 3


def test_compiled_blocks_stay_compiled_in_a_checkpoint(reach, way):
    counter = Counting()
    model = Wired(lambda self, x: checkpoint(self.f, x, use_reentrant=False), f=Residual(2))

    def wrap(net):
        net.model.f.compile(backend=counter)
        return net

    assert_matches_oracle(model, {"f": Probe(32)}, batch()[0], way, reach=reach, wrap=wrap)
    assert counter.missed(model) == []


def test_an_objective_that_cannot_compile_runs_eagerly_by_itself(way):
    (x, y), counter = batch(), Counting()
    objectives = {"1.0": Probe(48), "1.1": torch.compiler.disable(wavy)}

    def wrap(net):
        return torch.compile(net, backend=counter)

    net = assert_matches_oracle(residual_net(), objectives, x, way, target=y, wrap=wrap)
    assert counter.missed(net) == []


def test_a_break_in_one_net_does_not_spread_to_the_next():
    counter, x = Counting(), batch()[0]
    for objective in (torch.compiler.disable(wavy), wavy):
        counter.runs.clear()
        torch.compile(sg.attach(residual_net(), {"0": objective}), backend=counter)(x)
    assert len(counter.runs) == 1


def test_a_loss_that_avoids_the_output_is_refused_between_graphs():
    kept, model = [], nn.Sequential(Residual(2), nn.Tanh())
    model[0].compile(backend=Counting())
    model[0].register_forward_hook(lambda _, __, output: kept.append(output))
    sg.attach(model, {"0.conv": wavy})(batch()[0])
    with pytest.raises(RuntimeError, match=r'"0.conv" without passing through the net'):
        kept[0].sum().backward()


@pytest.mark.parametrize("kind", [lambda w: w, sg.Share])
def test_a_tensor_as_a_weight_changes_with_no_new_graph(kind, way):
    (x, _), counter, model, weight = batch(), Counting(), residual_net(), torch.tensor(0.5)
    plain, counts = sg.attach(copy.deepcopy(model), {"1.0": wavy}), set()
    net = sg.attach(model, {"1.0": wavy}, weight=kind(weight))
    for call in (torch.compile(net, backend=counter, fullgraph=True), net):
        for value in (0.5, 2.0, 0.0):
            net.zero_grad(), plain.zero_grad(), weight.fill_(value)
            plain.weights = kind(value)
            losses = [loss_of(each, way, x, task=task) for each in (call, plain)]
            sum(losses).backward()
            torch.testing.assert_close(*([p.grad for p in n.parameters()] for n in (net, plain)))
            counts.add(counter.graphs)
    assert (len(counts), len(counter.runs)) == (1, 3)


@pytest.mark.parametrize(
    ("weight", "message"),
    [(torch.ones(2), "a real scalar"), (torch.ones((), requires_grad=True), "would never learn")],
)
def test_tensors_that_are_no_weights(weight, message):
    with pytest.raises(ValueError, match=f'layer "0".*{message}'):
        sg.attach(residual_net(), {"0": wavy}, weight=weight)


def test_the_functional_layers_compile():
    x, weight = (
        torch.randn(2, 2, 4, 4, requires_grad=True),
        torch.randn(3, 2, 3, 3).requires_grad_(),
    )

    def loss():
        return task(sg.functional.conv2d(x, weight, objective=wavy, local_weight=0.5).relu_())

    expected = task(F.conv2d(x, weight).relu()) + 0.5 * wavy(F.conv2d(x.detach(), weight))
    found = torch.compile(loss, backend=Counting(), fullgraph=True)()
    torch.testing.assert_close(*(torch.autograd.grad(t, [x, weight]) for t in (found, expected)))


def test_chunked_logits_stay_chunked(monkeypatch):
    monkeypatch.setattr("sidegrad._kernels.logits._LOGITS_AT_ONCE", 200)
    graphs, counter = [], Counting()
    objective = sg.objectives.DenseCrossEntropy(head=nn.Linear(3, 50), shift=1)
    net = sg.attach(nn.Linear(3, 3), objective)

    def backend(graph, inputs):
        graphs.extend(m.graph for m in graph.modules() if hasattr(m, "graph"))
        return counter(graph, inputs)

    compiled = torch.compile(net, backend=backend, fullgraph=True)
    labels = torch.randint(50, (2, 9))
    assert_as_eager(net, compiled, "injected", torch.randn(2, 9, 3), local_target=labels)
    values = [node.meta.get("example_value") for graph in graphs for node in graph.nodes]
    assert 150 <= max(v.numel() for v in values if isinstance(v, torch.Tensor)) <= 200


class Centred(nn.Module):
    """It reads its state, and then writes to it, as a queue of negatives does."""

    def __init__(self, write):
        super().__init__()
        self.write = write
        self.register_buffer("centre", torch.randn(4, 3))

    def forward(self, output, target):
        loss = (output - self.centre).square().sum()
        self.write(self.centre, output.detach())
        return loss


WRITES = {
    "lerp_": lambda state, new: state.lerp_(new, 0.5),
    "rows": lambda state, new: state.__setitem__(slice(2), new[:2]),
    "data": lambda state, new: state.data.lerp_(new, 0.5),
}


@pytest.mark.parametrize(
    ("write", "where"), [("data", "layer"), ("rows", "isolated"), ("lerp_", "functional")]
)
def test_state_that_is_overwritten_after_it_was_read(write, where):
    grads = []
    for compile in (lambda f: f), lambda f: torch.compile(f, backend=Counting()):
        torch.manual_seed(0)
        layer, objective = nn.Linear(2, 3), Centred(WRITES[write])
        if where == "functional":
            net = Wired(lambda m, x: sg.functional.linear(x, m.f.weight, objective=m.o), f=layer)
            net.o = objective
        else:
            net = sg.attach(layer, objective, reach=where)
        net = compile(net)
        sum(net(torch.randn(4, 2)).sum() for _ in range(2)).backward()
        grads.append((layer.weight.grad, objective.centre))
    torch.testing.assert_close(*grads)


def test_only_what_is_overwritten_is_copied():
    graphs, x = [], torch.randn(4, 2)
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    net = sg.attach(model, {"0": Centred(WRITES["lerp_"]), "1": lambda y, t: y.sum() * t.sum()})
    torch.compile(net, backend=lambda graph, _: graphs.append(graph) or graph)(
        x, local_target=x.detach()[1:]
    )
    assert graphs[0].code.count("sidegrad.kept") == 1


@pytest.mark.parametrize("reach", [sg.Isolated(2), "layer"])
def test_a_compiled_part_of_any_batch_size_takes_several_passes(reach):
    parts = [Residual(2) for _ in range(3)]
    model, grads = nn.Sequential(*map(nn.Sequential, parts)), []
    nets = [sg.attach(each, {"?": wavy}, reach=reach) for each in (copy.deepcopy(model), model)]
    counter = Counting()
    for part in parts:
        part.compile(backend=counter, dynamic=True)
    x = batch()[0]
    for net in nets:
        task(net(x)).backward()
        grads.append([p.grad for p in net.parameters()])
    torch.testing.assert_close(*grads)
    assert counter.missed(model) == []
