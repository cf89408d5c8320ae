"""Deep supervision of a U-Net: each decoder stage also predicts the pixels' labels."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg

VOID = 255


def stage(before, after):
    return nn.Sequential(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([stage(1, 8), stage(8, 16), stage(16, 32)])
        self.up = nn.ModuleList([stage(32 + 16, 16), stage(16 + 8, 8)])
        self.classifier = nn.Conv2d(8, 3, 1)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(x := down(F.max_pool2d(x, 2) if skips else x))
        for up, skip in zip(self.up, skips[-2::-1], strict=True):
            x = up(torch.cat([F.interpolate(x, scale_factor=2), skip], 1))
        return self.classifier(x)


def supervised(model):
    objective = sg.objectives.DenseCrossEntropy(3, ignore_index=VOID)
    return sg.attach(model, {("down.2", "up.0"): objective}, weight=0.5, reach="upstream")


def shapes(count, device, side=32):
    """Noisy images of a disc and a square. The disc's rim has no label."""
    grid = torch.stack(torch.meshgrid(*[torch.arange(side)] * 2, indexing="ij"))
    disc, square = (grid - torch.randint(6, side - 6, (count, 2, 1, 1)) for _ in range(2))
    radii = disc.float().norm(dim=1)
    labels = (2 * (square.abs().amax(1) < 5)).masked_fill(radii < 6, 1)
    images = (labels > 0)[:, None] + 0.3 * torch.randn(count, 1, side, side)
    return images.to(device), labels.masked_fill(radii.floor() == 6, VOID).to(device)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    torch.manual_seed(0)
    net = supervised(UNet().to(args.device))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(args.steps):
        x, y = shapes(8, args.device)
        optimizer.zero_grad()
        F.cross_entropy(net(x, local_target=y), y, ignore_index=VOID).backward()
        optimizer.step()
    x, y = shapes(64, args.device)
    for name, logits in net.eval().predict(x).items():
        right = F.interpolate(logits, y.shape[1:], mode="bilinear").argmax(1) == y
        print(f"{name or 'output':8}{100 * right[y != VOID].float().mean():6.1f}% of the pixels")


if __name__ == "__main__":
    main()
