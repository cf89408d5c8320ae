"""Placement and the absence of host syncs, with no accelerator.

Meta tensors hold no values, so any read of one raises.
"""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sidegrad as sg
from sidegrad import feedback, objectives
from sidegrad.objectives import FeatureMapContrast, SupCon
from tests.steps import conv_block, loss_of


def with_images(labels):
    return torch.zeros(len(labels), 3, 5, 5, device=getattr(labels, "device", "meta")), labels


OBJECTIVES = {
    "supcon": SupCon,
    "cold": lambda: SupCon(1e-3),
    "maps": FeatureMapContrast,
    "options": lambda: FeatureMapContrast(positives="class", positives_inside_log=True),
    "sampled": lambda: FeatureMapContrast(sampled_anchors=5),
    "views": objectives.NTXent,
    "classifier": lambda: objectives.CrossEntropy(2),
    "predsim": lambda: objectives.PredSim(2),
    "unsupervised": lambda: objectives.PredSim(mode="unsupervised"),
    "patches": lambda: objectives.PatchInfoNCE(2),
    "goodness": objectives.ForwardForward,
    "competition": lambda: objectives.ChannelCompetition(3),
    "decorrelation": lambda: objectives.Decorrelation(1.0),
    "drtp": lambda: objectives.DRTP(2),
    "infopro": lambda: objectives.WeightedSum((1, objectives.InfoPro(), with_images)),
}
RULES = {
    "random": feedback.Random,
    "kolen-pollack": feedback.KolenPollack,
    "direct": feedback.Direct,
    **{name: partial(feedback.SignSymmetric, name) for name in ("uSF", "frSF", "brSF")},
}


class OneDevice(TorchDispatchMode):
    """Fails an operator that mixes devices, unless it copies from the host or takes a scalar."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {a.device for a in args if isinstance(a, torch.Tensor) and a.ndim}
        assert len(devices) <= 1 or func is torch.ops.aten.copy_.default, func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(
    ("labels", "reach"), [("beside", "layer"), ("list", "upstream"), ("beside", "isolated")]
)
def test_a_step_on_meta_tensors(objective, labels, reach, way):
    model = nn.Sequential(conv_block(), conv_block(), nn.Linear(5, 2)).to("meta")
    net = sg.attach(model, dict.fromkeys(["0.0", "1", "2"], OBJECTIVES[objective]()), reach=reach)
    x = torch.empty(4, 3, 5, 5, device="meta")
    target = [0, 0, 1, 1] if labels == "list" else torch.empty(4, dtype=torch.long, device="meta")
    scaling = {"local_scale": torch.empty((), device="meta")} if way == "injected" else {}
    with OneDevice():
        loss_of(net, way, x, local_target=target, **scaling).backward()
    results = [*net.losses.values(), *(p.grad for p in net.parameters())]
    assert len(net.losses) == 3
    assert {result.device.type for result in results} == {"meta"}


@pytest.mark.parametrize("rule", RULES)
def test_feedback_and_a_reversible_stack_on_meta_tensors(rule):
    stack = sg.Reversible(*(sg.Coupling(conv_block(2, 2), nn.Tanh()) for _ in range(2)))
    model = nn.Sequential(nn.Conv2d(3, 4, 1), stack, nn.Conv2d(4, 2, 1)).to("meta")
    net = sg.attach(model, feedback={"2": RULES[rule]()})
    with OneDevice():
        net(torch.empty(4, 3, 5, 5, device="meta")).sum().backward()
    assert all(tensor.is_meta for tensor in (*net.buffers(), *(p.grad for p in net.parameters())))


class OneLayout(TorchDispatchMode):
    """Collects the operators that make maps in another layout than channels_last."""

    def __init__(self):
        super().__init__()
        self.strays = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for made in result if isinstance(result, tuple) else [result]:
            if isinstance(made, torch.Tensor) and made.shape[2:] == (5, 5) and made.stride(1) > 1:
                self.strays.append(func)
        return result


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
@pytest.mark.parametrize("rule", [None, "random", "brSF"])
def test_channels_last_is_kept_from_end_to_end(reach, rule, way):
    def energy(output, target):
        return (output * weights).sum()

    model = nn.Sequential(conv_block()[:3], conv_block()[:3], conv_block()[:3])
    rules = rule and {nn.Conv2d: RULES[rule]()}
    net = sg.attach(model, {"0.0": energy, "1": energy}, reach=reach, feedback=rules)
    x, weights = (torch.randn(4, 3, 5, 5).to(memory_format=torch.channels_last) for _ in range(2))
    net.to(memory_format=torch.channels_last)
    with OneLayout() as watch:
        loss_of(net, way, x, task=partial(energy, target=None)).backward()
        assert not watch.strays
        x.contiguous()
    assert watch.strays


def test_meta_tensors_catch_a_sync_and_a_stray_tensor():
    x = torch.empty(2, 2, device="meta")
    stray = torch.ones(2, device="cpu")
    for objective in (lambda y, _: y.sum() * y.sum().item(), lambda y, _: (y @ stray).sum()):
        net = sg.attach(nn.Linear(2, 2, device="meta"), objective)
        with OneDevice(), pytest.raises((RuntimeError, AssertionError)):
            net(x).sum().backward()


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_a_step_on_a_real_gpu_never_syncs(objective, way, device):
    if device.type != "cuda":
        pytest.skip("needs CUDA")
    net = sg.attach(
        nn.Sequential(conv_block()), dict.fromkeys(["0", "0.0"], OBJECTIVES[objective]())
    )
    x, labels = torch.randn(4, 3, 5, 5), torch.tensor([0, 0, 1, 1])
    net(x, local_target=labels)  # sizing a head copies it from the host
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss_of(net, way, x, local_target=labels).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(loss.device == device for loss in net.losses.values())


def test_a_head_that_is_not_attached_follows_its_input():
    assert SupCon()(torch.empty(4, 3, device="meta"), [0, 0, 1, 1]).is_meta
