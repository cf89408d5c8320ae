"""Compare methods on CIFAR. Finished runs are kept, and the same command resumes the others."""

import argparse
import math
import statistics
import time
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure

from recipes.cifar import data
from recipes.cifar.methods import NAMED, STUDIES, builder
from recipes.cifar.models import MODELS
from recipes.cifar.runs import folder_name, result
from recipes.cifar.training import OutOfTimeError, UnreadableError

LOCAL = ["backprop", "checkpoints", "linear", "pyramid", "dgl", "auglocal", "window", "infopro"]
HEADER = ["Method", "Learning rate", "Validation (%)", "Test (%)", "Peak memory (MB)", "Time (s)"]


def parse():
    """The flags and the data. Anything wrong stops the command before it trains."""
    parser = argparse.ArgumentParser(
        "recipes", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("set", choices=data.CLASSES)
    add("model", choices=MODELS)
    add(
        "--methods",
        nargs="+",
        default=LOCAL,
        metavar="M",
        help=f"{', '.join(NAMED)}, FILE.py:FUNCTION, or all of a study: {', '.join(STUDIES)}",
    )
    add("--seeds", type=int, default=1, help="how many")
    add("--epochs", type=int, default=100, help="the schedule scales")
    add("--batch", type=int, default=256, help="images")
    add("--rates", type=float, nargs="+", default=[0.2], help="learning rates to choose among")
    add("--decay", type=float, default=5e-4, help="weight decay")
    add("--width", type=float, default=1.0, help="a factor on the model's channels")
    add("--labels", type=float, default=1.0, help="the share of training images that have one")
    add("--views", type=int, choices=(1, 2), default=1, help="contrastive methods need 2")
    data.add_flags(parser)
    add("--step", choices=("eager", "compiled", "graph"), help="a CUDA graph where there is CUDA")
    add("--curves", action="store_true", help="of each block's probe, angle and rank, by epoch")
    add("--minutes", type=float, default=math.inf, help="then save and stop")
    add("--out", type=Path, default=Path("out/cifar"), help="for runs, the table and the plot")
    args = parser.parse_args()
    args.deadline, args.device = time.monotonic() + 60 * args.minutes, torch.device(args.device)
    args.step = args.step or ("graph" if args.device.type == "cuda" else "eager")
    args.methods = [name for given in args.methods for name in STUDIES.get(given, [given])]
    numbers = args.seeds, args.epochs, args.batch - 1, args.width, *args.rates
    for is_wrong, message in (
        (
            not all(0 < n < math.inf for n in numbers),
            "--seeds, --epochs, --width and --rates must be above 0, and --batch above 1.",
        ),
        (not (args.decay >= 0 and args.minutes >= 0), "--decay and --minutes must be at least 0."),
        (not 0 < args.labels <= 1, "--labels must be above 0, and at most 1."),
        (args.step == "graph" and args.device.type != "cuda", "--step graph needs --device cuda."),
        (
            args.views == 1 and any("contrast" in m and m in NAMED for m in args.methods),
            "Contrastive methods need --views 2, which all methods then get.",
        ),
    ):
        if is_wrong:
            parser.error(message)
    try:
        for method in args.methods:
            builder(method)
        splits = data.load(args.set, args.data, args.download, args.device)
        args.out /= folder_name(args, splits)
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    return args, splits


def spread(values):
    if failed := sum(map(math.isnan, values)):
        return "diverged" if failed == len(values) else f"{failed} of {len(values)} diverged"
    deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{deviation}"


def report(found, folder):
    rows, figure = [HEADER, ["---"] * len(HEADER)], Figure(figsize=(6.5, 3.5), layout="constrained")
    axes = figure.subplots()
    for method, (rate, runs) in found.items():
        validation, test, memory, seconds = zip(*runs, strict=True)
        costs = f"{memory[0]:.1f}", f"{statistics.mean(seconds):.0f}"
        rows.append([method, f"{rate:g}", spread(validation), spread(test), *costs])
        axes.errorbar(memory[0], np.mean(test), np.std(test), fmt="o", label=method)
    axes.set(xlabel="peak memory of a step (MB)", ylabel="test accuracy (%)", xlim=(0, None))
    figure.legend(loc="outside right center")
    figure.savefig(folder / "plot.png", dpi=100)
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    (folder / "table.md").write_text(table, "utf-8")
    print(f"\n{table}\nThe table and the plot are in {folder}.")


def main():
    (args, splits), found = parse(), {}
    torch.backends.cudnn.benchmark = True
    try:
        for method in args.methods:
            scores = [result(args, splits, method, rate, 0)[0] for rate in args.rates]
            rate = args.rates[np.nan_to_num(scores, nan=-1).argmax()]
            found[method] = rate, [result(args, splits, method, rate, s) for s in range(args.seeds)]
    except OutOfTimeError:
        print(f"\nSaved and stopped after {args.minutes:g} minutes. The same command resumes.")
    except UnreadableError as error:
        raise SystemExit(f"{error} is not whole. Delete it, and that run starts again.") from None
    if found:
        report(found, args.out)
