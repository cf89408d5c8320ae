"""The main job: a loss on every conv of a ResNet-18, compiled, in float16, with accumulation."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from tests import oracles
from tests.compiling import Counting

pytestmark = pytest.mark.peers
BATCHES, WEIGHT, RATE = 2, 0.1, 0.1


def founding(maps):
    """Each map's positives are the other maps of its sample."""
    units = F.normalize(maps.flatten(0, 1).flatten(1))
    itself, samples = torch.eye(len(units)).bool(), torch.arange(len(units)) // maps.shape[1]
    scores, positives = units @ units.T / 0.1, (samples == samples[:, None]) & ~itself
    return scores.masked_fill(itself, -torch.inf).logsumexp(1).mean() - scores[positives].mean()


def by_autograd(model, heads, batches):
    """The update in float64. Each conv runs a second time, on its detached input."""
    losses = []

    def add(conv, inputs, _):
        maps = conv._conv_forward(inputs[0].detach(), conv.weight, None)
        if (head := heads.get(conv)) is None:
            losses.append(founding(maps))
        else:
            cells = 3 if 9 * maps.shape[1] <= 4096 else 2
            rows = F.linear(F.adaptive_avg_pool2d(maps, cells).flatten(1), head.weight, head.bias)
            losses.append(oracles.contrast(rows, y, 0.1))

    for conv in (m for m in model.modules() if isinstance(m, nn.Conv2d)):
        conv.register_forward_hook(add)
    for x, y in batches:
        losses.clear()
        ((F.cross_entropy(model(x.double()), y) + WEIGHT * sum(losses)) / BATCHES).backward()


def test_the_update_is_the_oracle_s():
    from torchvision.models import resnet18

    model = resnet18(num_classes=2)
    for module in model.modules():  # rounding would flip a ReLU, and BatchNorm would magnify that
        module.relu = nn.Softplus() if hasattr(module, "relu") else None
    model.maxpool = nn.AvgPool2d(2)
    names = [name for name, m in model.named_modules() if isinstance(m, nn.Conv2d)]
    objectives = dict.fromkeys(names, sg.objectives.SupCon(head=None))
    objectives[names[0]] = sg.objectives.FeatureMapContrast()
    net = sg.attach(model, objectives, weight=WEIGHT)
    batches = [(torch.randn(6, 3, 40, 40), torch.arange(6) % 2) for _ in range(BATCHES)]
    net.initialize(batches[0][0], local_target=batches[0][1])
    plain, twins = copy.deepcopy((model, dict(net.objectives)))
    heads = {plain.get_submodule(name): twins[name].double().head for name in names[1:]}
    by_autograd(plain.double(), heads, batches)

    counter, scaler = Counting(), torch.amp.GradScaler("cpu", 128)
    compiled = torch.compile(net, backend=counter, fullgraph=True)
    optimizer = torch.optim.SGD(net.parameters(), RATE, fused=True)
    for x, y in batches:
        with torch.autocast("cpu", torch.float16):
            logits = compiled(x, local_target=y, local_scale=(scaler, 1 / BATCHES))
            loss = F.cross_entropy(logits, y) / BATCHES
        scaler.scale(loss).backward()
    scaler.step(optimizer)

    assert counter.graphs <= 2  # the scaler's factor becomes a tensor
    pairs = [(model.get_submodule(name), plain.get_submodule(name)) for name in names]
    pairs += [(net.objectives[name].head, twins[name].head) for name in names[1:]]
    for ours, right in pairs:
        update, expected = ours.weight - right.weight, -RATE * right.weight.grad
        assert (update - expected).norm() < 0.05 * expected.norm()
