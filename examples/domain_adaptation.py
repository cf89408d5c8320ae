"""Adapt a digit classifier to unlabelled images of another style, with losses on its stages.

Each stage gets CORAL (Sun and Saenko 2016). The last also gets a domain classifier behind a
reversed gradient (Ganin et al. 2016). The two domains are views with different numbers of samples.
"""

import argparse
from itertools import pairwise

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import sidegrad as sg

WIDTHS = 1, 16, 32


class Coral(nn.Module):
    """The squared distance between the two domains' covariances of the channels, over 4 d^2."""

    joins_runs = True

    def forward(self, outputs, target):
        source, other = (maps.movedim(1, 0).flatten(1).cov() for maps in outputs)
        return (source - other).square().mean() / 4


class DomainClassifier(nn.Module):
    """The head learns to tell the domains apart, and the layer gets minus that gradient.

    A negative weight would not do, since it would reverse the head's gradient too.
    """

    joins_runs = True

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.Flatten(), nn.LazyLinear(64), nn.ReLU(), nn.Linear(64, 2))

    def forward(self, outputs, target):
        total = 0
        for domain, maps in enumerate(outputs):
            logits = self.head(2 * maps.detach() - maps)  # the same values
            total = total - logits.log_softmax(1)[:, domain].mean()
        return total / len(outputs)


def classifier():
    stages = [
        nn.Sequential(nn.Conv2d(before, after, 3, i + 1, 1), nn.ReLU())
        for i, (before, after) in enumerate(pairwise(WIDTHS))
    ]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(16 * WIDTHS[-1], 10))


def adapting(model):
    last = sg.objectives.WeightedSum((100, Coral()), (0.03, DomainClassifier()))
    return sg.attach(model, {"0": Coral(), "1": last}, weight={"0": 100}, reach="upstream")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=250)
    args = parser.parse_args()
    pixels, labels = (
        torch.tensor(each, device=args.device) for each in load_digits(return_X_y=True)
    )
    images = (pixels / 16).float().view(-1, 1, 8, 8)
    striped = 0.6 * images + 0.4 * (torch.arange(8, device=args.device) % 2)
    for name in ("source only", "adapted"):
        torch.manual_seed(0)
        net = adapting(classifier()).to(args.device)
        if name == "source only":
            net.weights = 0
        optimizer = torch.optim.Adam(net.parameters(), 0.001)
        for _ in range(args.steps):
            labelled, unlabelled = torch.randint(700, (64,)), torch.randint(700, 1400, (48,))
            logits, _ = net(sg.Views(images[labelled], striped[unlabelled]))
            optimizer.zero_grad()
            F.cross_entropy(logits, labels[labelled]).backward()
            optimizer.step()
        accuracy = (net.model(striped[1400:]).argmax(1) == labels[1400:]).float().mean()
        print(f"{name}: accuracy {accuracy:.1%} on the other domain")


if __name__ == "__main__":
    main()
