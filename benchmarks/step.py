"""A training step with a trivial objective on each conv of four conv-BatchNorm-ReLU blocks."""

import argparse
import copy
from functools import partial

import measuring
import torch
from torch import nn

import sidegrad as sg

BASELINE = "losses summed, reaching upstream"


def objective(output, target=None):
    return output.square().mean()


def by_hand(model, x, second_forward):
    local = 0
    for conv, norm, relu in model:
        output = conv(x)
        local = local + objective(conv(x.detach()) if second_forward else output)
        x = relu(norm(output))
    return x.mean() + local


def returned(net, x):
    output, local = net(x, return_local_loss=True)
    return output.mean() + local


def step(model, loss):
    model.zero_grad()
    loss(model).backward()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=100)
    args = parser.parse_args()
    measuring.keep_freed_memory()
    torch.manual_seed(0)
    with args.device:
        layers = [
            (nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(4)
        ]
        model = nn.Sequential(*(nn.Sequential(*block) for block in layers))
        x = torch.randn(32, 64, 16, 16)
    net = sg.attach(copy.deepcopy(model), {nn.Conv2d: objective})
    steps = {
        BASELINE: partial(step, model, lambda m: by_hand(m, x, second_forward=False)),
        "sidegrad, injected": partial(step, net, lambda n: n(x).mean()),
        "sidegrad, returned loss": partial(step, net, lambda n: returned(n, x)),
        "second forward by hand": partial(
            step, model, lambda m: by_hand(m, x, second_forward=True)
        ),
    }

    steps["second forward by hand"]()
    for name in ("sidegrad, injected", "sidegrad, returned loss"):
        steps[name]()
        for ours, theirs in zip(net.parameters(), model.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-3, atol=1e-5)

    times = measuring.milliseconds(steps, args.device, args.rounds, warm_up=5)
    rows = [
        [name, measuring.spread(t, digits=1), measuring.spread(t / times[BASELINE], digits=2)]
        for name, t in times.items()
    ]
    print(measuring.provenance(args.device), end="\n\n")
    measuring.print_table(["Step", "Time (ms)", "Ratio"], rows)


if __name__ == "__main__":
    main()
