"""Teach a small net from a few labels. Then compare backprop, added losses and isolated blocks."""

import argparse
import math
import time
from collections import OrderedDict
from pathlib import Path

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from torch import nn
from tqdm import tqdm

import sidegrad as sg
from recipes.fashion import few_labels, image_data, probing

BATCH = 64
CONTROL = "frozen control"
METHODS = {  # the objectives, and their reach
    "backprop": (None, "layer"),
    "+ SupCon": ({"conv*": sg.objectives.SupCon()}, "layer"),
    "+ feature-map contrast": ({"conv*": sg.objectives.FeatureMapContrast()}, "layer"),
    "isolated SupCon": ({"pool*": sg.objectives.SupCon()}, "isolated"),
    CONTROL: (None, "layer"),
}
TEACHING = {
    "no teacher": {},
    "+ its logits": {"logits": 10},
    "+ its logits and hints": {"logits": 10, "hints": sg.Share(few_labels.SHARE)},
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


def teach(train_set, test_set, args):
    """Return lines with the accuracy from 3 labelled digits of each class, by way of teaching."""
    shape, steps = {"strides": (1, 2, 1, 1), "side": 8}, 15 * args.epochs
    moves = {"pixels": 1, "flips": False}
    torch.manual_seed(args.seed)
    teacher = sg.attach(few_labels.conv_net(32, **shape).to(args.device))
    teacher = few_labels.fit(teacher, train_set, steps, **moves)
    lines = [f"\ndigits, 30 labelled images, seed {args.seed}", f"{'method':24}test accuracy"]
    for name, weights in tqdm(TEACHING.items(), desc=f"{'teaching':22}", unit="run"):
        torch.manual_seed(args.seed)
        net = few_labels.taught(few_labels.conv_net(**shape).to(args.device), teacher, **weights)
        model = few_labels.fit(net, few_labels.some_of(train_set, 3, args.seed), steps, **moves)
        lines.append(f"{name:24}{probing.accuracy(model, *test_set):12.2f}%")
    return lines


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
    if not args.fashion_mnist:  # the recipe "distilling" does this job on those
        print("\n".join(teach(train_set, test_set, args)), end="\n\n", flush=True)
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
        f"\n{title}\n{'method':24}test accuracy  seconds   local loss of each layer, first -> last"
    )
    print("\n".join(rows))
    if histories:
        plot(histories, title, args.plot)
        print(f"\nSaved the plot of local losses to {args.plot}")
