"""Train a narrow conv net by backprop, with objectives added, and in isolated blocks."""

import argparse
import math
import time
from collections import OrderedDict
from pathlib import Path

import image_data
import probing
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import sidegrad as sg

BATCH = 64
CONTROL = "frozen control"
METHODS = {  # the objectives, and their reach
    "backprop": (None, "layer"),
    "+ SupCon": ({"conv*": sg.objectives.SupCon()}, "layer"),
    "+ feature-map contrast": ({"conv*": sg.objectives.FeatureMapContrast()}, "layer"),
    "isolated SupCon": ({"pool*": sg.objectives.SupCon()}, "isolated"),
    CONTROL: (None, "layer"),
}


def build_model(side):
    """Three convs of 8 channels. Nothing in it knows of sidegrad."""
    layers = OrderedDict()
    for i, channels in enumerate([1, 8, 8], start=1):
        layers[f"conv{i}"] = nn.Conv2d(channels, 8, 3, padding=1)
        layers[f"norm{i}"] = nn.BatchNorm2d(8)
        layers[f"relu{i}"] = nn.ReLU(inplace=True)
        shrink = 2 if side > 4 else 1
        layers[f"pool{i}"], side = nn.MaxPool2d(shrink), side // shrink
    layers["flatten"], layers["classifier"] = nn.Flatten(), nn.Linear(8 * side**2, 10)
    return nn.Sequential(layers)


def train(method, images, labels, args):
    """Return the trained model, and each layer's mean local loss in each epoch."""
    torch.manual_seed(args.seed)
    model, (objectives, reach) = build_model(images.shape[-1]).to(args.device), METHODS[method]
    if method == CONTROL:  # what the best classifier makes of random features
        probing.calibrate(model[:-1], images)
        return probing.with_probe(model[:-1], images, labels), {}
    weight = 1 if reach == "isolated" else args.weight
    net = sg.attach(model, objectives, weight=weight, reach=reach)
    steps = args.epochs * math.ceil(len(images) / BATCH)
    optimizer = torch.optim.Adam(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=1e-2, total_steps=steps)
    history = {}
    with tqdm(total=steps, desc=f"{method:22}", unit="step", mininterval=0.5) as progress:
        for _ in range(args.epochs):
            logged = []
            for batch in torch.randperm(len(images)).to(args.device).split(BATCH):
                x, y = images[batch], labels[batch]
                optimizer.zero_grad()
                F.cross_entropy(net(x, local_target=y), y).backward()
                optimizer.step()
                schedule.step()
                logged.append(net.losses)
                progress.update()
            for layer in logged[0]:
                mean = torch.stack([losses[layer] for losses in logged]).mean()
                history.setdefault(layer, []).append(mean.item())
    return net.remove(), history


def plot(histories, title, path):
    figure = Figure(figsize=(12, 3.5), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplots(1, len(histories), squeeze=False)[0]
    for axes, (method, history) in zip(panels, histories.items(), strict=True):
        for layer, losses in history.items():
            axes.plot(range(1, len(losses) + 1), losses, marker=".", label=layer)
        axes.set(title=method, xlabel="epoch", ylabel="local loss")
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.legend()
    figure.savefig(path, dpi=120)


def parse():
    """Return the flags and the data, or stop before any training."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--fashion-mnist", type=Path, metavar="FOLDER", help="its IDX files; default: the digits")
    add("--device", default="cpu", help="default: cpu")
    add("--weight", type=float, default=0.1, help="of each added loss; default: 0.1")
    add("--seed", type=int, default=0, help="default: 0")
    add("--epochs", type=int, help="default: 20 on the digits, 5 on Fashion-MNIST")
    add("--plot", type=Path, default=Path("out/local_losses.png"), help="default: %(default)s")
    args = parser.parse_args()
    if args.epochs is None:
        args.epochs = 5 if args.fashion_mnist else 20
    if args.epochs < 1:
        parser.error("--epochs must be at least 1.")
    if not math.isfinite(args.weight):
        parser.error("--weight must be finite.")
    if args.plot.suffix not in (".png", ".pdf", ".svg"):
        parser.error("--plot must name a .png, .pdf or .svg file.")
    try:
        torch.zeros(1, device=args.device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        parser.error(f"--device {args.device} is not usable here: {str(error).splitlines()[0]}")
    try:
        args.plot.parent.mkdir(parents=True, exist_ok=True)
        folder = args.fashion_mnist
        return args, image_data.fashion_mnist(folder) if folder else image_data.digits()
    except (OSError, ValueError) as error:
        parser.error(str(error))


def main():
    args, splits = parse()
    train_set, test_set = ([tensor.to(args.device) for tensor in split] for split in splits)
    rows, histories = [], {}
    for method in METHODS:
        start = time.perf_counter()
        model, history = train(method, *train_set, args)
        seconds = time.perf_counter() - start
        local = "  ".join(f"{losses[0]:.2f} -> {losses[-1]:.2f}" for losses in history.values())
        rows.append(
            f"{method:24}{probing.accuracy(model, *test_set):12.2f}%{seconds:9.1f}   {local or '-'}"
        )
        if history:
            histories[method] = history

    data = "Fashion-MNIST" if args.fashion_mnist else "digits"
    title = f"{data}, {args.epochs} epochs, local weight {args.weight:g}, seed {args.seed}"
    print(
        f"\n{title}\n{'method':24}test accuracy  seconds   local loss of each block, first -> last"
    )
    print("\n".join(rows))
    if histories:
        plot(histories, title, args.plot)
        print(f"\nSaved the plot of local losses to {args.plot}")


if __name__ == "__main__":
    main()
