"""CLAPP with top-down context: each isolated block learns to agree with the top one.

z is a block's pooled output, and c the top block's on the other view. The score u = z'Bc should be
above 1 for the same image, and below -1 for another. It needs no labels, and no block sends a
gradient to another.
"""

import argparse
from itertools import pairwise

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from torch import nn

import sidegrad as sg

WIDTHS = 1, 16, 32, 64


class Agreement(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.context = nn.Linear(4 * WIDTHS[-1], 4 * channels, bias=False)  # B

    def forward(self, maps, top):
        z, c = (F.adaptive_avg_pool2d(each, 2).flatten(1) for each in (maps, top))
        predicted = self.context(c)
        same, other = (z * predicted).sum(1), (z * predicted.roll(1, 0)).sum(1)
        return (1 - same).relu().mean() + (1 + other).relu().mean()


def encoder():
    return nn.Sequential(
        *(
            nn.Sequential(nn.Conv2d(before, after, 3, 2 if i else 1, 1), nn.ReLU())
            for i, (before, after) in enumerate(pairwise(WIDTHS))
        )
    )


def with_context(model):
    objectives = {str(i): Agreement(width) for i, width in enumerate(WIDTHS[1:])}
    top = sg.targets.Layer(str(len(model) - 1), swap_views=True)
    return sg.attach(model, objectives, target=top, reach="isolated")


def view(images):
    """Each image, moved by up to half a pixel, with noise."""
    moves = torch.eye(2, 3, device=images.device).repeat(len(images), 1, 1)
    moves[:, :, 2].uniform_(-1 / 8, 1 / 8)
    moved = F.grid_sample(images, F.affine_grid(moves, images.shape, False), align_corners=False)
    return moved + 0.1 * torch.randn_like(moved)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    images = torch.tensor(pixels / 8 - 0.6, dtype=torch.float32, device=args.device).view(
        -1, 1, 8, 8
    )
    net = with_context(encoder()).to(args.device)
    optimizer = torch.optim.Adam(net.parameters(), 0.002)
    for step, batch in enumerate(torch.randint(1350, (args.steps, 64))):
        _, loss = net(sg.Views(view(images[batch]), view(images[batch])), return_local_loss=True)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step in (0, args.steps - 1):
            features = F.normalize(net.model(images).detach().flatten(1)).cpu()
            probe = LogisticRegression(max_iter=1000).fit(features[:50], labels[:50])
            accuracy = probe.score(features[1350:], labels[1350:])
            print(f"step {step + 1}: loss {loss.item():.2f}, probe accuracy {accuracy:.1%}")


if __name__ == "__main__":
    main()
