"""What CUDA and MPS ask of a step, beyond what the CPU does."""

import pytest
import torch
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from sidegrad._compiled.traced import _report_op
from tests import standin
from tests.standin.rules import Strict

pytestmark = pytest.mark.device


@pytest.fixture
def on_stand_in(device):
    if device.type != standin.NAME:
        pytest.skip("needs the stand-in")


@pytest.mark.usefixtures("on_stand_in")
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("name", ["SupCon", "CrossEntropy", "PredSim", "Reconstruction", "InfoPro"])
def test_heads_with_labels_and_masks_from_the_host(name, rank, device, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_mps", property(lambda t: not t.is_cpu))
    layer = getattr(nn, f"Conv{rank}d")(3, 4, 1)
    x, images = torch.randn(4, 3, *[4] * rank), torch.rand(4, 3, *[9] * rank)
    labels = torch.arange(4, device="cpu") % 2
    objective = getattr(o, name)(*[2] * (name in ("CrossEntropy", "PredSim")), channel_dim=1)
    target = {"Reconstruction": images, "InfoPro": (images, labels)}.get(name, labels)
    for mask in (None, torch.rand(4, *[4] * rank, device="cpu") < 0.8):
        with Strict():
            with torch.autocast(device.type, torch.bfloat16):
                loss = objective(layer(x), target, mask=mask)
            (gradient,) = torch.autograd.grad(loss, layer.weight)
        assert gradient.isfinite().all()


def test_the_checks_in_a_compiled_backward_stay_out_of_cuda_graphs():
    assert torch.Tag.cudagraph_unsafe in _report_op._opoverload.tags


def test_metrics_outlive_a_replay():
    net = sg.attach(nn.Linear(2, 2), lambda output, _: output.square().sum(), weight=sg.Share(0.1))
    net(torch.ones(1, 2)).sum().backward()
    metrics = net.metrics()
    before = {key: value.item() for key, value in metrics.items()}
    for tensor in (*net.losses.values(), *net.balance[""]):
        tensor.fill_(7)
    assert {key: value.item() for key, value in metrics.items()} == before


@pytest.mark.usefixtures("accelerator")
def test_isolated_blocks_refuse_reduce_overhead():
    net = sg.attach(nn.Sequential(nn.Linear(2, 2)), {"0": lambda y, _: y.sum()}, reach="isolated")
    with pytest.raises(RuntimeError, match=r'layer "0" is isolated.*Use the default mode'):
        torch.compile(net, mode="reduce-overhead")(torch.ones(1, 2))
    assert net.model[0].weight.grad is None
