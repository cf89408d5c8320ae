"""Each form of the contrastive loss, over the default form: loss and gradient."""

from functools import partial

import torch

from benchmarks.common import measuring
from benchmarks.kernels.contrastive import loss_and_gradient
from sidegrad.functional import feature_map_contrast_loss

SHAPES = (100, 128, 4, 4), (32, 128, 14, 14)


def forms_for(maps):
    labels = torch.arange(len(maps), device=maps.device) % 8
    anchors = maps.shape[:2].numel()
    return {
        "default": {},
        "positives inside the log": {"positives_inside_log": True},
        "positives out of the denominator": {"positives_in_denominator": False},
        "by class, a quarter masked": {"labels": labels.where(labels >= 2, -100)},
        "temperature 0.01": {"temperature": 0.01},
        "1/4 of the anchors": {"sampled_anchors": anchors // 4},
        "1/16 of the anchors": {"sampled_anchors": anchors // 16},
    }


def run_of(maps, options):
    def loss(maps):
        generator = torch.Generator().manual_seed(0)
        return feature_map_contrast_loss(maps, generator=generator, **options)

    return partial(loss_and_gradient, loss, maps)


def main():
    args = measuring.flags(__doc__, rounds=20)
    measuring.keep_freed_memory()
    header, rows, errors = ["Form"], {}, {}
    for shape in SHAPES:
        maps = torch.randn(shape, device=args.device, requires_grad=True)
        forms = forms_for(maps)
        runs = {name: run_of(maps, options) for name, options in forms.items()}
        times = measuring.milliseconds(runs, args.device, args.rounds, warm_up=2)
        header += [f"{shape}: time (ms)", "Ratio"]
        for name, columns in measuring.time_columns(times, "default").items():
            right = run_of(maps.double(), forms[name])()[1]
            error = float((runs[name]()[1] - right).norm() / right.norm())
            errors[name] = max(error, errors.get(name, 0))
            rows.setdefault(name, [name]).extend(columns)
    table = [[*row, f"{errors[name]:.0e}"] for name, row in rows.items()]
    measuring.print_table([*header, "Gradient error"], table)
    print(measuring.provenance(args.device))


if __name__ == "__main__":
    main()
