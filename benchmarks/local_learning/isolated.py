"""Memory against depth: isolated blocks beside backprop, checkpointing and a loop by hand."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

import sidegrad as sg
from benchmarks.common import measuring
from benchmarks.local_learning import depth

SHAPE = (64, 32, 32, 32)
METHODS = (
    "a backward per block, by hand",
    "sidegrad, isolated",
    "backprop",
    "a checkpoint per block",
    "sqrt(blocks) checkpoints",
)


def build(device, method, blocks):
    torch.manual_seed(0)
    with device:
        body = nn.Sequential(*(depth.conv_block(SHAPE[1]) for _ in range(blocks)))
        head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(SHAPE[1], 10))
        x, y = torch.randn(SHAPE), torch.randint(10, SHAPE[:1])
    objectives = {f"0.{i}": sg.objectives.SupCon() for i in range(blocks)}
    net = sg.attach(nn.Sequential(body, head), objectives, reach="isolated")
    if method != "sidegrad, isolated":
        net.remove()

    def features(x):
        if method == "backprop":
            return body(x)
        if method == "sqrt(blocks) checkpoints":
            return checkpoint_sequential(body, round(blocks**0.5), x, use_reentrant=False)
        for block, objective in zip(body, objectives.values(), strict=True):
            if method == "a checkpoint per block":
                x = checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
                objective(x, y).backward()
                x = x.detach()
        return x

    def step():
        net.zero_grad()
        logits = net(x, local_target=y) if method == "sidegrad, isolated" else head(features(x))
        F.cross_entropy(logits, y).backward()
        return net

    return step


def main():
    args = measuring.flags(__doc__, rounds=15)
    measuring.assert_same_gradients(*(build(args.device, method, 3)() for method in METHODS[:2]))
    depth.compare(build, METHODS, (4, 8, 16, 32), 32, args, "isolated.png")
    print(measuring.provenance(args.device))


if __name__ == "__main__":
    main()
