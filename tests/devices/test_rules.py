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


@pytest.mark.parametrize("kind", ["contrast", "logits"])
def test_a_scheduled_temperature_stays_out_of_cuda_graphs(kind, monkeypatch):
    monkeypatch.setattr("sidegrad._kernels.logits._LOGITS_AT_ONCE", 64)
    objective = (
        o.SupCon(head=nn.Flatten())
        if kind == "contrast"
        else o.SoftTargets(head=nn.Linear(4, 4), channel_dim=-1)
    )
    x = torch.randn(6, 5, 4)
    target, graphs = torch.arange(6) % 2 if kind == "contrast" else x.cos(), []

    def backend(module, _):
        nodes = [n for m in module.modules() if hasattr(m, "graph") for n in m.graph.nodes]
        ours = [n.target for n in nodes if getattr(n.target, "namespace", "") == "sidegrad"]
        graphs.append({torch.Tag.cudagraph_unsafe in operator.tags for operator in ours})
        return module

    compiled = torch.compile(objective, backend=backend, fullgraph=True)
    for objective.temperature in (0.5, 0.6, 0.7):
        torch.testing.assert_close(compiled(x, target), objective(x, target))
    assert (graphs[0], graphs[-1]) == ({False}, {True})


def test_muon_with_a_conv_weight_that_had_no_size():
    net = sg.attach(nn.Conv2d(2, 2, 1), o.CrossEntropy(head=sg.heads.Conv(2)))
    optimizer = torch.optim.Muon([p for p in net.parameters() if p.ndim == 2])
    net(torch.randn(2, 2, 4, 4), local_target=[0, 1]).sum().backward()
    with pytest.raises(RuntimeError, match=r"Muon.*the model itself.*net\.initialize"):
        optimizer.step()
