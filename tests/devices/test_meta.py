"""Placement and layout, with no accelerator.

Meta tensors hold no values, so any read of one raises.
"""

from functools import partial

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sidegrad as sg
from sidegrad.objectives import SupCon
from tests.builtins import OBJECTIVES, RULES
from tests.steps import conv_block, loss_of


class OneDevice(TorchDispatchMode):
    """Fails an operator that mixes devices, unless it copies from the host or takes a scalar."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {a.device for a in args if isinstance(a, torch.Tensor) and a.ndim}
        assert len(devices) <= 1 or func is torch.ops.aten.copy_.default, func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize(
    ("labels", "reach", "way"),
    [
        ("beside", "layer", "injected"),
        ("list", "upstream", "returned"),
        ("beside", "isolated", "injected"),
    ],
)
def test_a_step_on_meta_tensors(objective, labels, reach, way):
    model = nn.Sequential(conv_block(), conv_block(), nn.Conv2d(3, 6, 1), nn.Linear(5, 6)).to(
        "meta"
    )
    net = sg.attach(model, dict.fromkeys(["0.0", "1", "3"], OBJECTIVES[objective]()), reach=reach)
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
    for objective, kind, message in (
        (lambda y, _: y.sum() * y.sum().item(), RuntimeError, r"item\(\) cannot be called on meta"),
        (lambda y, _: (y @ stray).sum(), AssertionError, "aten.mv"),
    ):
        net = sg.attach(nn.Linear(2, 2, device="meta"), objective)
        with OneDevice(), pytest.raises(kind, match=message):
            net(x).sum().backward()


def test_a_head_that_is_not_attached_follows_its_input():
    assert SupCon()(torch.empty(4, 3, device="meta"), [0, 0, 1, 1]).is_meta
