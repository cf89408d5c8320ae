"""Memory of a whole step of 32 layers of Linear(1024, 1024), and of windows on deep conv nets."""

from functools import partial

import torch
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring
from benchmarks.local_learning import depth

SGD = partial(torch.optim.SGD, lr=1e-3)
REACHES = {
    "backprop": None,
    "isolated, one optimizer after backward": sg.Isolated(),
    "isolated, an optimizer at each cut": sg.Isolated(optimizer=SGD),
}


def objective(output, target):
    return output.square().mean()


def step_of(model, x, reach):
    net = sg.attach(model, {tuple(model): objective}, reach=reach) if reach else model
    optimizer = SGD(net.parameters())

    def step():
        net(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def wide(device, name):
    with device:
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(32)))
        return step_of(model, torch.randn(8, 1024), REACHES[name])


def deep(device, window, blocks):
    with device:
        model = nn.Sequential(*(depth.conv_block(32) for _ in range(blocks)))
        return step_of(model, torch.randn(32, 32, 32, 32), sg.Isolated(window))


def main():
    args = measuring.flags(__doc__, rounds=1)
    memory = {name: measuring.step_megabytes(wide, args.device, name)[0] for name in REACHES}
    rows = [[n, f"{mb:.0f}", f"{mb / memory['backprop']:.2f}"] for n, mb in memory.items()]
    measuring.print_table(["Method", "Extra memory (MB)", "Ratio"], rows)
    rows = [
        [
            str(window),
            *(f"{measuring.step_megabytes(deep, args.device, window, n)[0]:.0f}" for n in (8, 24)),
        ]
        for window in (1, 2, 4)
    ]
    measuring.print_table(["Window", "Extra memory, 8 blocks (MB)", "24 blocks (MB)"], rows)
    print(measuring.provenance(args.device))


if __name__ == "__main__":
    main()
