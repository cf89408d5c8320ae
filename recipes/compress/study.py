"""Compress a pretrained ResNet, and repair it with 1,024 images and no labels.

Each method is tuned on validation images. Finished runs are kept for the same command.
"""

import argparse
import json
import math
import statistics
import time
from functools import lru_cache, partial
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch.nn.utils import parametrize
from tqdm import tqdm

from recipes.cifar import data
from recipes.cifar.lab import spread
from recipes.cifar.runs import fingerprint
from recipes.cifar.training import peak_megabytes
from recipes.compress import nets
from recipes.compress.repair import METHODS, stepper

FITTED, UNLABELLED, VALIDATION, BATCH = 10_000, 1024, 2000, 32  # images
HEADER = ["Repair", "Tuned to", "Validation (%)", "Test (%)", "Peak memory (MB)", "Step (ms)"]


def parse():
    parser = argparse.ArgumentParser(
        "recipes", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, choices = parser.add_argument, partial(parser.add_argument, type=float, nargs="+")
    add("set", choices=data.CLASSES)
    add("--model", default="resnet18.a1_in1k", help="a pretrained ResNet of timm")
    add("--fine-tune", type=int, default=0, help="steps on the labels, before it is compressed")
    add("--job", choices=("bits", "separable"), default="bits", help="what the convs become")
    add("--bits", type=int, default=2, help="of each weight")
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS), help="of repair")
    add("--steps", type=int, default=200, help=f"of {BATCH} images")
    add("--seeds", type=int, default=3, help="how many")
    choices("--rates", default=[3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3], help="to choose among")
    choices("--temperatures", default=[0.25, 1, 4, 16, 64], help="for the logits alone")
    choices("--weights", default=[1e-3, 0.01, 0.1, 1, 10], help="of the logits beside the hints")
    data.add_flags(parser, bfloat16=False)
    add("--out", type=Path, default=Path("out/compress"), help="for runs, the table and the plot")
    args = parser.parse_args()
    numbers = args.bits, args.steps, args.seeds, *args.rates, *args.temperatures, *args.weights
    if not all(0 < number < math.inf for number in numbers):
        parser.error("Each number must be above 0.")
    if args.fine_tune < 0:
        parser.error("--fine-tune must be at least 0.")
    try:
        teacher = nets.downloaded(args.model, data.CLASSES[args.set]).to(args.device)
        return Study(args, teacher, data.load(args.set, args.data, args.download, args.device))
    except (OSError, ValueError) as error:
        parser.error(str(error))


class Study:
    def __init__(self, args, teacher, splits):
        self.args, self.teacher, (self.train, validation, test) = args, teacher, splits
        self.splits = {"validation": [t[:VALIDATION] for t in validation], "test": test}
        model = f"{args.model}-tuned{args.fine_tune}" if args.fine_tune else args.model
        self.root = args.out / f"{args.set}-{model}-{args.device}-{fingerprint(splits)}"
        job = f"{args.bits}bits" if args.job == "bits" else args.job
        self.folder = self.root / f"{job}-{args.steps}steps"
        self.folder.mkdir(parents=True, exist_ok=True)
        self.repaired = lru_cache(8)(self._repaired)
        fit = partial(nets.fitted_classifier, teacher, *(t[:FITTED] for t in self.train))
        teacher.fc.load_state_dict(self._kept("classifier.pt", fit))
        if args.fine_tune:
            tune = partial(nets.fine_tuned, teacher, *self.train, args.fine_tune)
            teacher.load_state_dict(self._kept("teacher.pt", tune))

    def _kept(self, name, train):
        if not (path := self.root / name).is_file():
            torch.manual_seed(0)
            torch.save(train(), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        return torch.load(path)

    def score(self, split, name, settings=(), seed=0):
        """The accuracy of one run, which is kept in a file."""
        words = [name, *(f"{key}{value:g}" for key, value in settings), f"seed{seed}", split]
        if not (path := self.folder / f"{'-'.join(words)}.json").is_file():
            accuracy = accuracy_of(self.repaired(name, settings, seed), *self.splits[split])
            path.with_suffix(".part").write_text(json.dumps(accuracy))
            path.with_suffix(".part").replace(path)
        return json.loads(path.read_bytes())

    def tuned(self, name):
        """Each setting starts at its middle choice, and moves while a neighbour scores more."""
        choices = {key: sorted(getattr(self.args, f"{key}s")) for key in METHODS[name].settings}
        best = {key: values[len(values) // 2] for key, values in choices.items()}
        for key, values in choices.items():
            place = None
            while place != (place := values.index(best[key])):
                near = [best | {key: value} for value in values[max(place - 1, 0) : place + 2]]
                best = max(near, key=lambda each: self.score("validation", name, (*each.items(),)))
        return (*best.items(),)

    def costs(self, name, settings):
        """The MB that a step adds to the weights and the optimizer's state; its median ms."""
        step = self._stepper(self._compressed(), name, settings)
        step = partial(step, nets.prepared(self.train.images[:BATCH]))
        times = []
        for _ in range(min(self.args.steps, 9)):
            start = time.perf_counter()
            step()
            torch.get_device_module(self.args.device).synchronize()
            times.append(1e3 * (time.perf_counter() - start))
        return peak_megabytes(step, torch.device(self.args.device)), statistics.median(times)

    def _compressed(self):
        return nets.compressed(self.teacher, self.args.job, self.args.bits)

    def _stepper(self, model, name, settings):
        return stepper(model, self.teacher, METHODS[name], self.args.steps, **dict(settings))

    def _repaired(self, name, settings, seed):
        """The seed draws the images, and their batches."""
        if name not in METHODS:
            return self.teacher if name == "float" else self._compressed()
        torch.manual_seed(seed)
        drawn = torch.randperm(len(self.train.images))[:UNLABELLED]
        images, model = nets.prepared(self.train.images[drawn]), self._compressed()
        step = self._stepper(model, name, settings)
        batches = torch.randint(len(images), (self.args.steps, BATCH))
        for batch in tqdm(batches, f"{name}, {shown(settings)}", unit="step", mininterval=5):
            step(images[batch])
        return model


@torch.no_grad()
def accuracy_of(model, images, labels):
    with parametrize.cached():
        found = torch.cat([model.eval()(nets.prepared(x)).argmax(1) for x in images.split(100)])
    return 100 * (found == labels).sum().item() / len(labels)


def shown(settings):
    return ", ".join(f"{key} {value:g}" for key, value in settings)


def main():
    study, figure = parse(), Figure(figsize=(7, 3.5), layout="constrained")
    rows, axes = [HEADER, ["---"] * len(HEADER)], figure.subplots()
    for name, title in (("float", "the float net"), ("none", "none")):
        rows.append([title, "", *(f"{study.score(s, name):.1f}" for s in study.splits), "", ""])
    axes.axhline(study.score("test", "float"), color="grey", ls="--", label="the float net")
    for name in study.args.methods:
        settings, title = study.tuned(name), METHODS[name].title
        seeds = range(study.args.seeds)
        runs = [[study.score(split, name, settings, s) for split in study.splits] for s in seeds]
        (validation, test), costs = zip(*runs, strict=True), study.costs(name, settings)
        scores = spread(validation), spread(test)
        rows.append([title, shown(settings), *scores, *(f"{cost:.0f}" for cost in costs)])
        deviation = statistics.stdev(test) if len(test) > 1 else 0
        axes.errorbar(costs[0], statistics.mean(test), deviation, fmt="o", label=title)
    axes.set(xlabel="peak memory of a step (MB)", ylabel="test accuracy (%)", xlim=(0, None))
    figure.legend(loc="outside right center")
    figure.savefig(study.folder / "plot.png", dpi=100)
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    (study.folder / "table.md").write_text(table, "utf-8")
    print(f"\n{table}\nThe table and the plot are in {study.folder}.")
