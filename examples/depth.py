"""Probe each stage of a net while it trains on the digits, and plot accuracy against depth."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import nn

import sidegrad as sg


def stage(before, after, stride):
    return nn.Sequential(nn.Conv2d(before, after, 3, stride, 1), nn.BatchNorm2d(after), nn.ReLU())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--plot", type=Path, default=Path("out/depth.png"))
    args = parser.parse_args()
    torch.manual_seed(0)
    x, y = (torch.tensor(part, device=args.device) for part in load_digits(return_X_y=True))
    x = x.float().view(-1, 1, 8, 8) / 16
    x, y, test = x[:1350], y[:1350], (x[1350:], y[1350:])
    stages = stage(1, 16, 1), stage(16, 32, 1), stage(32, 64, 2), stage(64, 64, 1)
    model = nn.Sequential(*stages, nn.Flatten(), nn.Linear(64 * 16, 10)).to(args.device)
    net = sg.attach(model, {"[0-3]": sg.objectives.Probe(10)})
    groups = [{"params": model.parameters()}, {"params": net.objectives.parameters(), "lr": 0.03}]
    optimizer = torch.optim.Adam(groups)
    for _ in range(args.epochs):
        for batch in torch.randperm(len(y)).split(64):
            optimizer.zero_grad()
            F.cross_entropy(net(x[batch], local_target=y[batch]), y[batch]).backward()
            optimizer.step()

    found = net.eval().predict(test[0]).items()
    scores = {n or "output": 100 * (z.argmax(1) == test[1]).float().mean().item() for n, z in found}
    print("\n".join(f"{name:8}{score:6.1f}%" for name, score in scores.items()))
    figure = Figure(figsize=(5, 3), layout="constrained")
    figure.subplots().plot(list(scores), list(scores.values()), marker="o")
    figure.axes[0].set_ylabel("test accuracy (%)")
    args.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.plot, dpi=100)


if __name__ == "__main__":
    main()
