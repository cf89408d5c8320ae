"""Placement and the absence of host syncs, with no accelerator.

Meta tensors hold no values, so any read of one raises.
"""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import sidegrad as sg
from sidegrad.objectives import FeatureMapContrast, SupCon
from tests.steps import conv_block, loss_of

OBJECTIVES = {
    "supcon": SupCon,
    "cold": lambda: SupCon(1e-3),
    "maps": FeatureMapContrast,
    "options": lambda: FeatureMapContrast(positives="class", positives_inside_log=True),
    "sampled": lambda: FeatureMapContrast(sampled_anchors=5),
}


class OneDevice(TorchDispatchMode):
    """Fails an operator that mixes devices, unless it copies from the host or takes a scalar."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {a.device for a in args if isinstance(a, torch.Tensor) and a.ndim}
        assert len(devices) <= 1 or func is torch.ops.aten.copy_.default, func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("labels", ["beside", "list"])
def test_a_step_on_meta_tensors(objective, labels, way, reach):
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
