"""Models from transformers, torchvision and timm, with random weights."""

import copy
import sys

import pytest
import torch
from torch import nn

import sidegrad as sg
from tests import oracles
from tests.project import run
from tests.steps import Wired, grads_of, loss_of, task, wavy

pytestmark = pytest.mark.usefixtures("float64")


def resnet():
    library = pytest.importorskip("transformers")
    config = library.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 2])
    stages = "resnet.encoder.stages"
    names = [f"{stages}.0", f"{stages}.1.layers.0"], [f"{stages}.1.layers.1.layer.1.convolution"]
    return library.ResNetForImageClassification(config), torch.randn(2, 3, 16, 16), *names


def vit():
    library = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = library.ViTConfig(
        num_hidden_layers=2, num_attention_heads=2, hidden_dropout_prob=0.1, **sizes
    )
    model = library.ViTForImageClassification(config)
    blocks = [n for n, m in model.named_modules() if type(m).__name__ == "ViTLayer"]
    linear = [n for n, m in model.named_modules() if isinstance(m, nn.Linear)]
    return model, torch.randn(2, 3, 8, 8), blocks, linear[:1]


def gpt2():
    library = pytest.importorskip("transformers")
    tokens = {"vocab_size": 11, "bos_token_id": 0, "eos_token_id": 0}
    config = library.GPT2Config(n_embd=8, n_layer=2, n_head=2, n_positions=5, **tokens)
    model = library.GPT2LMHeadModel(config)
    names = ["transformer.h.0"], ["transformer.h.1.mlp.c_fc", "lm_head"]
    return model, torch.randint(11, (2, 5)), *names


def torchvision_resnet():
    model = pytest.importorskip("torchvision").models.resnet18(num_classes=3)
    return model, torch.randn(3, 3, 32, 32), ["layer1.0", "layer3"], ["layer2.0.downsample.0"]


def timm_resnet():
    model = pytest.importorskip("timm").create_model("resnet18", num_classes=3)
    return model, torch.randn(3, 3, 32, 32), ["layer1.0", "layer3"], ["layer2.0.downsample.0"]


MODELS = [resnet, vit, gpt2]
MODELS += [pytest.param(m, marks=pytest.mark.peers) for m in (torchvision_resnet, timm_resnet)]


def logits_task(output):
    return task(getattr(output, "logits", output))


def first(output):
    return output[0] if isinstance(output, tuple) else output


@pytest.mark.parametrize("make", MODELS)
@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
def test_gradients(make, reach, way):
    model, data, blocks, layers = make()
    model = Wired(lambda self, x: self.m(data), m=model)
    reaches = {f"m.{name}": reach for name in blocks} | {f"m.{name}": "layer" for name in layers}
    objectives, x = dict.fromkeys(reaches, wavy), torch.ones(1)
    expected = oracles.gradients(model, objectives, x, logits_task, reach=reaches, pick=first)
    net = sg.attach(model, objectives, reach=reaches, pick={f"m.{name}": first for name in blocks})
    torch.manual_seed(1)
    loss_of(net, way, x, task=logits_task).backward()
    torch.testing.assert_close((grads_of(net, x), net.losses), expected)


@pytest.mark.parametrize("make", [vit, gpt2])
@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
def test_the_library_s_own_checkpointing_and_loss(make, reach, way):
    model, data, blocks, _ = make()
    labels, results = data if make is gpt2 else torch.tensor([0, 1]), []
    for checkpointed in (False, True):
        twin = copy.deepcopy(model)
        if checkpointed:
            twin.gradient_checkpointing_enable({"use_reentrant": False})
        net = sg.attach(twin, dict.fromkeys(blocks, wavy), reach=reach, pick=first)
        torch.manual_seed(1)
        loss_of(net, way, data, labels=labels, task=lambda output: output.loss).backward()
        results.append(([p.grad for p in net.parameters()], net.losses))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("make", MODELS)
def test_feedback_with_the_weights_themselves_is_backprop(make):
    model, data, *_ = make()
    stock = {n: m for n, m in model.named_modules() if type(m) in (nn.Linear, nn.Conv2d)}
    net = sg.attach(model, feedback={n: sg.feedback.Fixed(m.weight) for n, m in stock.items()})
    ours, plain = (
        torch.autograd.grad(logits_task(each.eval()(data)), model.parameters())
        for each in (net, model)
    )
    torch.testing.assert_close(ours, plain)


def test_injection_compiles_whole_through_a_model_output():
    model, data, _, layers = resnet()
    net = sg.attach(model, dict.fromkeys(layers, wavy))
    torch.compiler.reset()
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    grads = [torch.autograd.grad(task(f(data).logits), net.parameters()) for f in (compiled, net)]
    torch.testing.assert_close(*grads)


WITHOUT_SIDEGRAD = """
import sys
sys.modules["sidegrad"] = None  # any import of it fails
import torch, transformers
x, expected = torch.load("batch.pt")
saved = transformers.ResNetForImageClassification.from_pretrained("saved", dtype=x.dtype)
for model in (torch.load("whole.pt", weights_only=False), saved.to(x.device)):
    torch.testing.assert_close(torch.export.export(model, (x,)).module()(x).logits, expected)
    print("same")
"""


@pytest.mark.exhaustive
def test_the_trained_model_loads_and_exports_without_sidegrad(tmp_path):
    model, x, blocks, layers = resnet()
    objectives = dict.fromkeys(blocks, sg.objectives.SupCon())
    feedback = dict.fromkeys(layers, sg.feedback.Random())
    net = sg.attach(model, objectives, reach={blocks[0]: "isolated"}, feedback=feedback)
    optimizer = torch.optim.Adam(net.parameters())
    logits_task(net(x, local_target=[0, 0])).backward()
    optimizer.step()
    torch.save((x, net.eval()(x, local_target=[0, 0]).logits.detach()), tmp_path / "batch.pt")
    torch.save(net.model, tmp_path / "whole.pt")
    net.remove().save_pretrained(tmp_path / "saved")
    assert run(sys.executable, "-c", WITHOUT_SIDEGRAD, cwd=tmp_path).split() == ["same"] * 2
