"""What the capture of a step in a CUDA graph needs. The replays themselves need a GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sidegrad as sg
from tests import standin
from tests.devices.test_accelerator import CASES, SAMPLING, build, no_stalls, step
from tests.steps import conv_block

pytestmark = [pytest.mark.device, pytest.mark.usefixtures("accelerator")]
pytestmark += [pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")]


class Recording(TorchDispatchMode):
    """Notes each operator with all of its arguments that a graph would freeze."""

    def __init__(self):
        super().__init__()
        self.calls, self.draws_on_host = [], False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        frozen = [self._frozen(leaf) for leaf in tree_leaves((args, kwargs))]
        self.calls.append((operator, frozen))
        if torch.Tag.nondeterministic_seeded in operator.tags:
            self.draws_on_host |= tree_leaves(result)[0].is_cpu
        return result

    def _frozen(self, leaf):
        if not isinstance(leaf, torch.Tensor):
            return repr(leaf) if isinstance(leaf, float) else leaf  # a NaN does not equal itself
        return leaf.tolist() if leaf.is_cpu else (leaf.shape, leaf.dtype)


def with_option(name):
    model = nn.Sequential(conv_block()[:3], conv_block()[:3], nn.Linear(5, 2))
    weight = torch.tensor(0.5)
    options = {
        "weight": {"weight": weight},
        "share": {"weight": sg.Share(weight, conflict="project")},
        "teacher": {"target": sg.targets.Teacher(copy.deepcopy(model).eval())},
        "window": {"reach": sg.Isolated(2), "weight": weight},
    }[name]
    objective = sg.objectives.Hint() if name == "teacher" else sg.objectives.SupCon()
    net = sg.attach(model, {"[01]": objective}, **options)
    return net, torch.randn(4, 3, 5, 5), torch.arange(4) % 2, weight


def assert_can_be_captured(net, x, labels, device, weight=None):
    step(net, "injected", x, labels, torch.bfloat16)
    recordings = [Recording(), Recording(), Recording()]  # the first still builds the plans
    for recording in recordings:
        x, labels = torch.rand_like(x), labels.roll(1)
        if weight is not None:
            weight.mul_(2)
        with no_stalls(device), recording:
            step(net, "injected", x, labels, torch.bfloat16)
        assert not recording.draws_on_host
    assert recordings[1].calls == recordings[2].calls


@pytest.mark.parametrize("case", [case for case in CASES if case not in SAMPLING])
def test_every_step_runs_the_same_operators(case, device):
    assert_can_be_captured(*(part.to(device) for part in build(case, "layer")), device)


@pytest.mark.parametrize("name", ["weight", "share", "teacher", "window"])
def test_so_does_every_option_while_a_weight_changes(name, device):
    net, x, labels, weight = with_option(name)
    assert_can_be_captured(net, x, labels, device, weight)


def test_a_draw_on_the_host_is_noticed(device):
    with pytest.raises(AssertionError, match="draws_on_host"):
        assert_can_be_captured(*(part.to(device) for part in build("sampled", "layer")), device)


@pytest.mark.parametrize("case", [*SAMPLING, "weight"])
def test_what_a_replay_would_freeze_is_refused(case, way, device, monkeypatch):
    net, x, labels = (part.to(device) for part in build(case, "layer"))
    if case == "weight":
        net.weights = torch.tensor(0.5, device="cpu")
    step(net, way, x, labels)
    monkeypatch.setattr(torch.get_device_module(device), "is_current_stream_capturing", lambda: 1)
    with pytest.raises(RuntimeError, match=r'(?s)(?=.*layer ").*the same value in every replay'):
        step(net, way, x, labels)


@pytest.mark.parametrize("name", ["weight", "share", "teacher", "window"])
def test_replays_give_the_eager_gradients(name, device):
    if device.type == standin.NAME:
        pytest.skip("the stand-in has no graphs")
    net, x, labels, weight = with_option(name)
    warming, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    warming.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(warming):
        step(net, "injected", x, labels)
    torch.cuda.current_stream().wait_stream(warming)
    with torch.cuda.graph(graph):
        captured = step(net, "injected", x, labels)
    x.normal_(), weight.fill_(2)
    graph.replay()
    torch.testing.assert_close(captured, step(net, "injected", x, labels), rtol=1e-4, atol=1e-5)
