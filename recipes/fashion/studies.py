"""Compare methods on Fashion-MNIST over several seeds, with options chosen on validation images."""

import argparse
import json
import statistics
from pathlib import Path

import torch

from recipes.fashion import image_data, loop


def parser(description, plot, steps):
    flags = argparse.ArgumentParser(description=description)
    add = flags.add_argument
    add("--data", type=Path, default=loop.DEBIAN_FOLDER, help="default: %(default)s")
    add("--steps", type=int, default=steps, help="of each run; default: %(default)s")
    add("--seeds", type=int, default=3, help="default: %(default)s")
    add("--device", type=torch.device, default="cpu")
    add("--out", type=Path, default=Path("out/evidence"), help="where finished runs are kept")
    add("--plot", type=Path, default=Path(f"out/{plot}.png"), help="default: %(default)s")
    return flags


class Study:
    """`held_out` has the last sixth of the training images, for validation, and the test images."""

    def __init__(self, flags):
        args = self.args = flags.parse_args()
        if args.steps < 4 or args.seeds < 2:
            flags.error("--steps must be at least 4, and --seeds at least 2.")
        try:
            train, test = image_data.fashion_mnist(args.data)
            self.folder = args.out / f"{args.steps}-steps-{train.images.double().abs().sum():.0f}"
            for folder in (self.folder, args.plot.parent):
                folder.mkdir(parents=True, exist_ok=True)
        except (OSError, ValueError) as error:
            flags.error(str(error))
        kept = len(train.labels) * 5 // 6
        parts = [t[:kept] for t in train], [t[kept:] for t in train], test
        self.train, *self.held_out = ([t.to(args.device) for t in part] for part in parts)

    def tuned(self, name, train, options, tag=lambda option: option):
        """The option whose first seed validates best, and `train(option, seed)` for each seed."""

        def run(option, seed):
            key = f"{name} {tag(option)} {seed}"
            path = (
                self.folder / f"{''.join(c if c.isalnum() or c == '.' else '-' for c in key)}.json"
            )
            if not path.is_file():
                torch.manual_seed(seed)
                path.with_suffix(".part").write_text(json.dumps(train(option, seed)))
                path.with_suffix(".part").replace(path)
            return json.loads(path.read_text())

        best = max(options, key=lambda option: run(option, 0)[0])
        return best, [run(best, seed) for seed in range(self.args.seeds)]


def spread(values):
    return f"{statistics.mean(values):.1f} ± {statistics.stdev(values):.1f}"
