"""PixelContrast on every pixel of a batch, beside the dense formula under `torch.compile`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring

SHAPE, CLASSES, TEMPERATURE = (8, 128, 64, 64), 19, 0.1
OURS, DENSE = "`PixelContrast`", "dense, compiled"


def dense(maps, labels):
    """The sum over positives comes from class sums, so one matrix of pairs is all it needs."""
    rows, labels = F.normalize(maps.movedim(1, -1).flatten(0, -2)), labels.flatten()
    own = torch.eye(len(rows), dtype=torch.bool, device=rows.device)
    normalisers = (rows / TEMPERATURE @ rows.T).masked_fill(own, -torch.inf).logsumexp(1)
    members = F.one_hot(labels, CLASSES).to(rows)
    others = (members.T @ rows)[labels] - rows
    positives = (rows * others).sum(1) / (members.sum(0)[labels] - 1)
    return (normalisers - positives / TEMPERATURE).mean()


def gradient(loss, maps, labels):
    return torch.autograd.grad(loss(maps, labels), maps)[0]


def build(device, method):
    torch.manual_seed(0)
    with device:
        maps = torch.randn(SHAPE, requires_grad=True)
        labels = torch.randint(CLASSES, (SHAPE[0], *SHAPE[2:]))
    ours = sg.objectives.PixelContrast(TEMPERATURE, nn.Identity())
    return partial(gradient, ours if method == OURS else torch.compile(dense), maps, labels)


def main():
    args = measuring.flags(__doc__, rounds=3)
    rises = {m: measuring.step_megabytes(build, args.device, m)[0] for m in (DENSE, OURS)}
    measuring.keep_freed_memory()
    runs = {method: build(args.device, method) for method in rises}
    theirs, ours = (run() for run in runs.values())
    assert (ours - theirs).norm() <= 1e-3 * theirs.norm()
    times = measuring.milliseconds(runs, args.device, args.rounds, warm_up=0)
    columns = measuring.time_columns(times, DENSE, digits=0)
    rows = [[method, *columns[method], f"{rise:,.0f}"] for method, rise in rises.items()]
    measuring.print_table(["Method", "Time (ms)", "Ratio", "Extra memory (MB)"], rows)
    print(measuring.provenance(args.device))


if __name__ == "__main__":
    main()
