"""Mono-Forward (Gong et al. 2025) and backprop, as in the study by Spyra and Dzwinel (2025)."""

import copy
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from recipes.cifar.data import cropped_and_flipped
from recipes.published import loop

BATCH, WIDTH = 128, 2000


def build_model():
    layers = [nn.Linear(*pair) for pair in pairwise([3 * 32 * 32, *[WIDTH] * 3])]
    for layer in layers:
        nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
        nn.init.zeros_(layer.bias)
    return nn.Sequential(*(nn.Sequential(layer, nn.ReLU()) for layer in layers))


def rows(images):
    return loop.standardised(images).flatten(1)


def train_epoch(args, split, net, optimizer):
    for x, y in loop.batches(split, BATCH):
        with loop.autocast(args):
            loss = F.cross_entropy(net(rows(cropped_and_flipped(x)), local_target=y), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def has_stalled(history, patience):
    """Whether the lowest validation loss was `patience` epochs ago."""
    losses = [loss for loss, _ in history]
    return len(losses) > patience and min(losses[-patience:]) >= min(losses[:-patience])


def mono_forward(args, splits):
    """One layer after another. Each has a linear head, and the last head predicts."""
    objective = sg.objectives.CrossEntropy(head=nn.Linear(WIDTH, 10, bias=False))
    net = sg.attach(build_model(), {"?": objective}, reach="isolated").to(args.device)
    for name in net.objectives:
        net.train_only(name)
        parameters = [*net.model[int(name)].parameters(), *net.objectives[name].parameters()]
        optimizer, history = torch.optim.Adam(parameters, 3.24e-4, fused=True), []
        count = -(-15 * args.epochs // 100)
        for _ in loop.epochs(args, f"layer{name}", count, [net, optimizer], history):
            if has_stalled(history, patience=4):
                break
            train_epoch(args, splits.train, net, optimizer)
            history.append(loop.evaluate(args, lambda x: net(rows(x)), splits.validation))
    return loop.evaluate(args, lambda x: net(rows(x)), splits.test)[1]


def backprop(args, splits):
    """The weights of the epoch with the best validation accuracy are tested."""
    model = build_model().append(nn.Linear(WIDTH, 10)).to(args.device)
    nn.init.normal_(model[-1].weight, std=0.01)
    nn.init.zeros_(model[-1].bias)
    best, net, history = copy.deepcopy(model), sg.attach(model), []
    optimizer = torch.optim.AdamW(net.parameters(), 8.1e-5, weight_decay=2.1e-5, fused=True)
    for _ in loop.epochs(args, "backprop", args.epochs, [net, best, optimizer], history):
        if has_stalled(history, patience=20):
            break
        train_epoch(args, splits.train, net, optimizer)
        history.append(loop.evaluate(args, lambda x: model(rows(x)), splits.validation))
        if history[-1][1] == max(accuracy for _, accuracy in history):
            best.load_state_dict(model.state_dict())
    return loop.evaluate(args, lambda x: best(rows(x)), splits.test)[1]


def main():
    methods = {"mono-forward": mono_forward, "backprop": backprop}
    loop.reproduce(__doc__, methods, {"mono-forward": 62.34, "backprop": 61.13}, epochs=100)
