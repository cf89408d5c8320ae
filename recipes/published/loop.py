"""What the reproductions share: their flags, batches, and epochs that resume."""

import argparse
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from tqdm import tqdm

from recipes.cifar import data
from recipes.cifar.runs import fingerprint

# The statistics of each colour that the authors of DGL and of the Mono-Forward study use.
MEANS, DEVIATIONS = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)


class Splits(NamedTuple):
    train: data.Split
    validation: data.Split
    test: data.Split

    @property
    def whole_train(self):
        """For a recipe that chooses nothing, and so needs no validation images."""
        return data.Split(*map(torch.cat, zip(self.train, self.validation, strict=True)))


def reproduce(description, methods, published, epochs):
    """Run the chosen `methods`, and print the test accuracy of each beside the published one."""
    parser = argparse.ArgumentParser(
        "recipes", description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--methods", nargs="+", choices=methods, default=list(methods), help="which to train")
    add("--epochs", type=int, default=epochs, help="the schedule scales")
    add("--seed", type=int, default=0, help="of the weights, the order and the crops")
    data.add_flags(parser)
    add("--out", type=Path, default=Path("out/published"), help="for checkpoints")
    args = parser.parse_args()
    if args.epochs < 1:
        parser.error("--epochs must be above 0.")
    try:
        splits = Splits(*data.load("cifar10", args.data, args.download, args.device))
        options = f"epochs{args.epochs}-seed{args.seed}-{'bfloat16-' * args.bfloat16}"
        args.out /= f"{next(iter(methods))}-{options}{args.device}-{fingerprint(splits)}"
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    for name in args.methods:
        torch.manual_seed(args.seed)
        accuracy = methods[name](args, splits)
        beside = f"; published: {published[name]}%" if name in published else ""
        print(f"{name}: {accuracy:.2f}% of the test images{beside}", flush=True)


def epochs(args, name, count, parts, history=None):
    """Count the epochs. After each, save `parts` and the list `history`, and resume from there."""
    path, start, history = args.out / f"{name}.pt", 0, [] if history is None else history
    if path.is_file():
        start, history[:], *states = torch.load(path, "cpu")
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    for epoch in tqdm(range(start, count), name, count, initial=start, unit="epoch"):
        torch.manual_seed(1000 * args.seed + epoch)
        yield epoch
        states = [part.state_dict() for part in parts]
        torch.save([epoch + 1, history, *states], path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)


def batches(split, size):
    """In a random order, with images between 0 and 1."""
    for picked in torch.randperm(len(split.labels), device=split.labels.device).split(size):
        yield split.images[picked] / 255, split.labels[picked]


def standardised(images):
    means, deviations = (images.new_tensor(t).view(3, 1, 1) for t in (MEANS, DEVIATIONS))
    return ((images - means) / deviations).contiguous(memory_format=torch.channels_last)


def autocast(args):
    return torch.autocast(args.device, torch.bfloat16, enabled=args.bfloat16)


@torch.no_grad()
def evaluate(args, classify, split):
    """The mean loss, and the accuracy in percent. `classify` takes images between 0 and 1."""
    with autocast(args):
        logits = torch.cat([classify(x / 255).float() for x in split.images.split(100)])
    accuracy = (logits.argmax(1) == split.labels).float().mean()
    return F.cross_entropy(logits, split.labels).item(), 100 * accuracy.item()
