"""Check ResNet-18 with SupCon on every conv and feature-map contrast on the last one.

It runs under bfloat16 autocast, as one inductor graph, against plain autograd in float64.
"""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring
from benchmarks.steps import resnet
from sidegrad import objectives as o


def dense_contrast(rows, labels):
    z, own = F.normalize(rows, dim=1), torch.eye(len(rows), dtype=torch.bool, device=rows.device)
    scores, positives = z @ z.T / 0.1, (labels[:, None] == labels) & ~own
    pull = (scores * positives).sum(1) / positives.sum(1)
    return (scores.masked_fill(own, -torch.inf).logsumexp(1) - pull).mean()


def by_hand(net, x, y, reach, dtype):
    """The gradients of the model from hooks, which run each conv again for `"layer"`."""
    model, losses = copy.deepcopy(net.model).to(dtype), []

    def hook_for(objective):
        has_maps = isinstance(objective, o.WeightedSum)
        weight, bias = (p.detach().to(dtype) for p in objective.parameters())

        def hook(conv, inputs, output):
            output = conv.forward(inputs[0].detach()) if reach == "layer" else output
            cells = math.isqrt(weight.shape[1] // conv.out_channels)
            rows = F.linear(F.adaptive_avg_pool2d(output, cells).flatten(1), weight, bias)
            with torch.autocast(x.device.type, enabled=False):
                losses.append(dense_contrast(rows.to(dtype), y))
                if has_maps:
                    samples = torch.arange(len(x), device=x.device).repeat_interleave(512)
                    losses.append(
                        dense_contrast(output.to(dtype).flatten(2).flatten(0, 1), samples)
                    )

        return hook

    for name, objective in net.objectives.items():
        model.get_submodule(name).register_forward_hook(hook_for(objective))
    with torch.autocast(x.device.type, torch.bfloat16, enabled=dtype == torch.float32):
        loss = F.cross_entropy(model(x.to(dtype)), y)
    return flat(torch.autograd.grad(loss + sum(losses), list(model.parameters())))


def flat(grads):
    return torch.cat([grad.double().flatten() for grad in grads])


def main():
    args = measuring.flags(__doc__, rounds=1)
    with args.device:
        model, x, y = resnet.resnet18(), torch.randn(8, 3, 32, 32), torch.arange(8) % 4
    *convs, last = (module for module in model.modules() if isinstance(module, nn.Conv2d))
    both = o.WeightedSum((1, o.SupCon()), (1, o.FeatureMapContrast()))
    net = sg.attach(model, {tuple(convs): o.SupCon(), last: both})
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = F.cross_entropy(torch.compile(net, fullgraph=True)(x, local_target=y), y)
    exact = by_hand(net, x, y, "layer", torch.float64)
    found = {
        "sidegrad, one inductor graph": flat(torch.autograd.grad(loss, list(model.parameters()))),
        "by hand, eager": by_hand(net, x, y, "layer", torch.float32),
        "by hand, with the wrong reach": by_hand(net, x, y, "upstream", torch.float32),
    }
    rows = [[name, f"{(g - exact).norm() / exact.norm():.3f}"] for name, g in found.items()]
    measuring.print_table(["Under bfloat16 autocast", "Gradient error against float64"], rows)
    print(measuring.provenance(args.device))


if __name__ == "__main__":
    main()
