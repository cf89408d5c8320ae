"""Train three conv blocks in isolation with SupCon, beside backprop and a frozen control."""

import torch
from torch import nn

import sidegrad as sg
from recipes.fashion import loop, probing

BATCH = 64
METHODS = ("backprop", "isolated", "control")


def build_model():
    blocks = [
        nn.Sequential(
            nn.Conv2d(before, after, 3, padding=1),
            nn.BatchNorm2d(after),
            nn.ReLU(),
            nn.MaxPool2d(2),
        )
        for before, after in [(1, 16), (16, 32), (32, 64)]
    ]
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(64 * 3 * 3, 10))
    return model.to(memory_format=torch.channels_last)


def train(method, args, data):
    torch.manual_seed(args.seed)
    model = build_model().to(args.device)
    if method == "control":  # what random features and a classifier reach by themselves
        probing.calibrate(model[:-1], data[0])
        return probing.with_probe(model[:-1], *data)
    objectives = {"[012]": sg.objectives.SupCon()} if method == "isolated" else None
    net = sg.attach(model, objectives, reach="isolated")
    optimizer = torch.optim.Adam(net.parameters())
    total = loop.steps(args, data, BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.rate, total)
    name = f"blocks-{method}"
    loop.fit(name, args, net, optimizer, schedule, data, BATCH, loop.classify(net))
    return model


def main():
    args, data, held_out = loop.parse(__doc__, epochs=7, methods=METHODS, images=30_000, rate=1e-2)
    for method in args.methods:
        accuracy = probing.accuracy(train(method, args, data), *held_out)
        print(f"{method:10} {args.split} accuracy {accuracy:.2f}%")
