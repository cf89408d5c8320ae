"""The model, data and flags that the trainer examples share."""

import argparse
from pathlib import Path

import torch
from torch import nn

import sidegrad as sg

ACCUMULATE, RATE = 2, 0.05


def batches():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(4, (8, 32), generator=generator)
    inputs = torch.randn(8, 32, 16, generator=generator) + torch.eye(4, 16)[labels]
    return list(zip(inputs, labels, strict=True))


def build_net():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)
    )
    net = sg.attach(model, {"[02]": sg.objectives.SupCon()}, weight=0.5)
    x, y = batches()[0]
    net(x, local_target=y)  # sizes the heads, which DDP and trainers need
    return net


def parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--save", type=Path, help="write the trained wrapper's state here")
    return parser


def report(losses):
    print("local losses:", {name: round(float(loss), 3) for name, loss in losses.items()})
