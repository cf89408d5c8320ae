"""Train the MLP of Nøkland and Eidnes (2019) by backprop and with their local losses."""

import torch
from torch import nn

import sidegrad as sg
from recipes.fashion import loop, probing

BATCH, WIDTH = 128, 1024
METHODS = ("backprop", "pred", "sim", "predsim")


def build_model(activation):
    layers = [nn.Flatten()]
    for before in (28 * 28, WIDTH, WIDTH):
        block = nn.Sequential(nn.Linear(before, WIDTH), nn.BatchNorm1d(WIDTH), activation())
        layers += [block, nn.Dropout(0.025)]
    return nn.Sequential(*layers, nn.Linear(WIDTH, 10))


def train(method, args, data):
    torch.manual_seed(args.seed)
    model = build_model(nn.LeakyReLU if "sim" in method else nn.ReLU)
    objectives = None if method == "backprop" else {"[135]": sg.objectives.PredSim(10, method)}
    net = sg.attach(model, objectives, reach="isolated").to(args.device)
    optimizer = torch.optim.Adam(net.parameters(), args.rate, fused=True)
    total = loop.steps(args, data, BATCH)
    schedule = loop.staircase(optimizer, total, (0.5, 0.75, 0.875, 0.94), 0.25)

    def loss(images, labels):
        return loop.classify(net)(loop.jittered(images, 2), labels)

    loop.fit(f"mlp-{method}", args, net, optimizer, schedule, data, BATCH, loss)
    return model


def main():
    args, data, held_out = loop.parse(__doc__, epochs=200, methods=METHODS, rate=5e-4)
    for method in args.methods:
        error = 100 - probing.accuracy(train(method, args, data), *held_out)
        print(f"{method:10} {args.split} error {error:.2f}%")
