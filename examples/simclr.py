"""SimCLR with a loss on each stage, and crops of two sizes. It needs no labels to train."""

import argparse
from itertools import pairwise

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn

import sidegrad as sg

SIDES, WIDTHS, TEMPERATURE = (12, 12, 8, 8), (1, 16, 32, 64), 0.2


def build():
    stages, objectives = nn.Sequential(), {}
    for i, (before, after) in enumerate(pairwise(WIDTHS)):
        conv = nn.Conv2d(before, after, 3, 2 if i else 1, 1, bias=False)
        stages.append(nn.Sequential(conv, nn.BatchNorm2d(after), nn.ReLU()))
        hidden = nn.Linear(4 * after, 128), nn.BatchNorm1d(128), nn.ReLU()
        head = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), *hidden, nn.Linear(128, 64))
        objectives[str(i)] = sg.objectives.NTXent(TEMPERATURE, head)
    return sg.attach(stages, objectives, reach="upstream")


def crop(images, side):
    """A random part of each image, a little turned and with noise, at `side` pixels."""
    count = len(images)
    zoom = 0.7 + 0.3 * torch.rand(count, 1, 1, device=images.device)
    matrices = zoom * torch.eye(2, 3, device=images.device)
    matrices = matrices + 0.1 * torch.randn_like(matrices)
    grid = F.affine_grid(matrices, (count, 1, side, side), align_corners=False)
    crops = F.grid_sample(images, grid, align_corners=False)
    return crops + 0.1 * torch.randn_like(crops)


@torch.no_grad()
def probe(model, images, labels):
    """The accuracy of a linear classifier that learns from the features of 50 images."""
    features = model.eval()(F.interpolate(images, SIDES[0], mode="bilinear")).flatten(1).cpu()
    model.train()
    fitted = LogisticRegression(max_iter=1000).fit(F.normalize(features[:50]), labels[:50])
    return fitted.score(F.normalize(features[1350:]), labels[1350:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 16, dtype=torch.float32, device=args.device).view(-1, 1, 8, 8)
    net = build().to(args.device)
    optimizer = torch.optim.Adam(net.parameters(), 0.003)
    print(f"before: probe accuracy {probe(net.model, images, labels):.1%}")
    for batch in torch.randint(1350, (args.steps, 64)):
        views = sg.Views(*(crop(images[batch], side) for side in SIDES))
        _, loss = net(views, return_local_loss=True)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"after: probe accuracy {probe(net.model, images, labels):.1%}")


if __name__ == "__main__":
    main()
