"""Decoupled greedy learning (Belilovsky et al. 2020), and backprop on the same net and schedule."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from recipes.cifar.data import cropped_and_flipped
from recipes.published import loop

BATCH = 128


def block(before, after, pools=False):
    layers = nn.Conv2d(before, after, 3, padding=1, bias=False), nn.BatchNorm2d(after)
    return nn.Sequential(*[nn.MaxPool2d(2)] * pools, *layers, nn.ReLU(inplace=True))


def build_model():
    """The last block and the classifier after it learn from the task's loss."""
    model = nn.Sequential(
        block(3, 64), block(64, 128, True), block(128, 128), block(128, 256, True)
    )
    model.extend([nn.AdaptiveAvgPool2d(2), nn.Flatten()])
    for _ in range(2):
        model.extend([nn.Linear(1024, 1024), nn.BatchNorm1d(1024), nn.ReLU(inplace=True)])
    return model.append(nn.Linear(1024, 10))


def train(args, splits, name):
    model, images = build_model().to(args.device), splits.whole_train
    objectives = {"[012]": sg.objectives.CrossEntropy(head=sg.heads.DGL(10))}
    net = sg.attach(model, objectives, reach="isolated") if name == "dgl" else sg.attach(model)
    net.to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, 0.9, weight_decay=5e-4, fused=True)
    for epoch in loop.epochs(args, name, args.epochs, [net, optimizer]):
        optimizer.param_groups[0]["lr"] = 0.1 * 0.2 ** (50 * epoch // args.epochs // 15)
        for x, y in loop.batches(images, BATCH):
            with loop.autocast(args):
                x = loop.standardised(cropped_and_flipped(x, "constant"))
                loss = F.cross_entropy(net(x, local_target=y), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    model.eval()
    return loop.evaluate(args, lambda x: model(loop.standardised(x)), splits.test)[1]


def main():
    methods = {name: partial(train, name=name) for name in ("dgl", "backprop")}
    loop.reproduce(__doc__, methods, {"dgl": 89.86}, epochs=50)
