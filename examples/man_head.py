"""MAN's head (Su et al. 2024), on the digits: each block's loss sees the next block through it."""

import argparse
import copy

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import sidegrad as sg

MOMENTUM = 0.995


class MomentumHead(nn.Module):
    """A trainable copy of the next block, plus a moving average of it; then a classifier."""

    def __init__(self, next_block, classes):
        super().__init__()
        self.own = copy.deepcopy(next_block)
        self.average = copy.deepcopy(next_block).requires_grad_(False)
        self.classifier = sg.heads.MLP(classes)

    def forward(self, maps):
        return self.classifier(self.own(maps) + self.average(maps))


def build_model():
    blocks = [
        nn.Sequential(nn.Conv2d(before, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU())
        for before in (1, 16, 16)
    ]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(16 * 8 * 8, 10))


def with_heads(model):
    heads = {str(i): MomentumHead(model[i + 1], 10) for i in range(2)}
    objectives = {name: sg.objectives.CrossEntropy(head=head) for name, head in heads.items()}
    return sg.attach(model, objectives, reach="isolated")


@torch.no_grad()
def update_averages(net):
    for name, objective in net.objectives.items():
        pairs = objective.head.average.parameters(), net.model[int(name) + 1].parameters()
        for average, present in zip(*pairs, strict=True):
            average.lerp_(present, 1 - MOMENTUM)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    torch.manual_seed(0)
    x, y = (torch.tensor(part, device=args.device) for part in load_digits(return_X_y=True))
    x = x.float().view(-1, 1, 8, 8) / 16
    net = with_heads(build_model()).to(args.device)
    optimizer = torch.optim.Adam(net.parameters(), 3e-3)
    for _ in range(args.epochs):
        for batch in torch.randperm(1350).split(64):
            optimizer.zero_grad()
            F.cross_entropy(net(x[batch], local_target=y[batch]), y[batch]).backward()
            optimizer.step()
            update_averages(net)
    right = net.model.eval()(x[1350:]).argmax(1) == y[1350:]
    print(f"test accuracy {right.float().mean():.1%}")


if __name__ == "__main__":
    main()
