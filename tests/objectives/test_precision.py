"""Heads follow the call's autocast. Norms, softmaxes and sums do not."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sidegrad as sg
from sidegrad import objectives as o
from tests.compiling import Counting
from tests.steps import loss_of, task

pytestmark = pytest.mark.device


class Results(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.seen.append((operator.__name__.split(".")[0], result.dtype, result.numel()))
        return result


def error(found, expected):
    found, expected = (
        torch.cat([t.double().flatten() for t in each]) for each in (found, expected)
    )
    return (found - expected).norm() / expected.norm()


def grads(net):
    return [p.grad for p in net.parameters()]


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
@pytest.mark.parametrize(
    "objective",
    [o.SupCon, lambda: o.CrossEntropy(head=sg.heads.MLP(2)), lambda: o.Probe(2), o.NTXent],
)
def test_a_pooled_head_keeps_and_widens_nothing_of_the_outputs_size(objective, reach, way, device):
    net = sg.attach(nn.Sequential(nn.Conv2d(1, 4, 1)), {"0": objective()}, reach=reach)
    x, labels, alive = torch.randn(4, 1, 48, 48), torch.arange(4) % 2, []
    net.initialize(x, local_target=labels)
    reference = torch.multiprocessing.reductions.StorageWeakRef
    net.model[0].register_forward_hook(lambda *io: alive.append(reference(io[2].untyped_storage())))
    with Results() as results:
        with torch.autocast(device.type, torch.bfloat16):
            loss = loss_of(net, way, x, task=lambda y: y[0, 0, 0, 0] * 1, local_target=labels)
        assert alive[0].expired()
        loss.backward()
    large = [(name, dtype) for name, dtype, size in results.seen if size >= 4 * x.numel()]
    assert {dtype for _, dtype in large} == {torch.bfloat16}
    assert not {"clone", "_lazy_clone"} & {name for name, _ in large}
    assert {dtype for name, dtype, _ in results.seen if name == "addmm"} == {torch.bfloat16}
    assert all(loss.dtype == torch.float32 for loss in net.losses.values())


def test_a_subclass_or_a_hook_sees_the_whole_output():
    class Watching(o.SupCon):
        def forward(self, output, target):
            shapes.append(output.shape)
            return super().forward(output, target)

    shapes, hooked = [], o.SupCon()
    hooked.head.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    for objective in (Watching(), hooked):
        net = sg.attach(nn.Conv2d(1, 2, 1), objective)
        net(torch.randn(2, 1, 6, 6), local_target=[0, 0]).sum().backward()
    assert shapes == [(2, 2, 6, 6)] * 2


@pytest.mark.parametrize("in_a_sum", [False, True])
@pytest.mark.parametrize("follows", [False, True])
def test_an_objective_of_ones_own_chooses(follows, in_a_sum, way, device):
    def objective(output, target):
        seen.append((output.dtype, torch.is_autocast_enabled(device.type)))
        return output.sum()

    seen, objective.follows_autocast = [], follows
    net = sg.attach(nn.Linear(2, 2), o.WeightedSum((1, objective)) if in_a_sum else objective)
    with torch.autocast(device.type, torch.bfloat16):
        loss = loss_of(net, way, torch.ones(2, 2))
    loss.backward()
    assert seen == [(torch.bfloat16, True) if follows else (torch.float32, False)]


def test_the_contrastive_kernel_gets_half_precision(device, monkeypatch):
    from sidegrad._kernels import choice

    seen, run = [], choice.run
    monkeypatch.setattr(choice, "run", lambda *args: seen.append(args[2].dtype) or run(*args))
    objective = o.WeightedSum((1, o.SupCon()), (1, o.FeatureMapContrast()))
    with torch.autocast(device.type, torch.bfloat16):
        output = sg.attach(nn.Conv2d(1, 2, 1), objective)(
            torch.randn(2, 1, 4, 4), local_target=[0, 0]
        )
    output.sum().backward()
    assert seen == [torch.bfloat16] * 2


@pytest.mark.parametrize("weight", [1e-7, 1.0, 1e6])
def test_a_float16_head_of_an_isolated_block_stays_in_range(weight, device):
    net = sg.attach(nn.Conv2d(2, 4, 1), o.Hint(), reach="isolated", weight=weight)
    x, goal = torch.randn(2, 2, 64, 64), torch.randn(2, 8, 64, 64) + 1
    net.initialize(x, local_target=goal)
    exact = copy.deepcopy(net).double()
    exact(x.double(), local_target=goal.double(), return_local_loss=True)[1].backward()
    with torch.autocast(device.type, torch.float16):
        net(x, local_target=goal, return_local_loss=True)[1].backward()
    assert error(grads(net), grads(exact)) < 2e-3


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 2e-3), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("at_once", [4 * 8, 4 * 4096])
def test_early_exits_add_up_in_float32(at_once, dtype, tolerance, held, device, monkeypatch):
    """4,104 tokens with a feature near 30 overflow float16, and 513 chunks swamp bfloat16."""
    monkeypatch.setattr("sidegrad._kernels.logits._LOGITS_AT_ONCE", at_once)
    head, labels = nn.Linear(2, 4), torch.zeros(1, 4104, dtype=torch.long)
    nn.init.zeros_(head.weight)
    tokens = (torch.randn(1, 4104, 2) + 30).to(dtype)
    exact = copy.deepcopy(head.to(dtype if held else None)).double()
    F.cross_entropy(exact(tokens[0].double()), labels[0]).backward()
    with Results() as results, torch.autocast(device.type, dtype, enabled=not held):
        loss = o.DenseCrossEntropy(head=head)(tokens, labels)
    loss.backward()
    assert {kind for name, kind, _ in results.seen if name in ("mm", "addmm")} == {dtype}
    assert error(grads(head), grads(exact)) < tolerance


@pytest.mark.exhaustive
def test_a_residual_net_under_autocast_is_one_inductor_graph(device):
    """The main job in small. `benchmarks/steps/main_job.py` runs it on ResNet-18."""
    if device.type == "gpu":
        pytest.skip("inductor has no code for the stand-in")
    from tests.stacks.test_compiling import residual_net

    model, counter = residual_net(1), Counting("inductor")
    net = sg.attach(model, {"0": o.FeatureMapContrast(), "1.0.conv": o.SupCon()})
    x, labels = torch.randn(8, 2, 4, 4), torch.arange(8) % 2
    with torch.autocast(device.type, torch.bfloat16):
        loss = task(torch.compile(net, backend=counter)(x, local_target=labels))
    loss.backward()
    exact = copy.deepcopy(net).double()
    exact.zero_grad()
    task(exact(x.double(), local_target=labels)).backward()
    assert (counter.graphs, counter.missed(net)) == (1, [])
    assert error(grads(net), grads(exact)) < 0.05
