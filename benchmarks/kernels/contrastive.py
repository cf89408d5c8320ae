"""Feature-map contrast on maps of (100, 128, 4, 4): loss and gradient, against its peers."""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from benchmarks.common import measuring
from sidegrad.functional import contrast_kernel, feature_map_contrast_loss

TEMPERATURE = 0.1
LOOP_ANCHORS = 2


def rows_and_labels(maps):
    labels = torch.arange(len(maps), device=maps.device).repeat_interleave(maps.shape[1])
    return maps.flatten(2).flatten(0, 1), labels


def scores_of(z):
    diagonal = torch.eye(len(z), dtype=torch.bool, device=z.device)
    return (z / TEMPERATURE) @ z.T, diagonal


def dense(maps):
    """The formula as papers write it, with a mask of positives."""
    rows, labels = rows_and_labels(maps)
    scores, diagonal = scores_of(F.normalize(rows, dim=1))
    positives = (labels[:, None] == labels) & ~diagonal
    pull = (scores * positives).sum(1) / positives.sum(1)
    return (scores.masked_fill(diagonal, -torch.inf).logsumexp(1) - pull).mean()


def pull_of(z):
    """The mean score of positives, from unit rows of shape (samples, channels, features)."""
    return (z * (z.sum(1, keepdim=True) - z)).sum(2).mean() / ((z.shape[1] - 1) * TEMPERATURE)


def dense_lean(maps):
    """The dense formula at its best: only the log-sum-exp is quadratic."""
    z = F.normalize(maps.flatten(2), dim=2)
    scores, diagonal = scores_of(z.flatten(0, 1))
    return scores.masked_fill(diagonal, -torch.inf).logsumexp(1).mean() - pull_of(z)


def metric_learning(maps):
    from pytorch_metric_learning.losses import SupConLoss  # only this peer needs it

    return SupConLoss(TEMPERATURE)(*rows_and_labels(maps))


def nested_loop(maps, anchors):
    """What people write first, for the first `anchors` maps only."""
    z = [list(sample) for sample in F.normalize(maps.flatten(2), dim=2)]
    channels, total = len(z[0]), 0
    for sample, channel in (divmod(i, channels) for i in range(anchors)):
        push = pull = 0
        for other_sample in range(len(z)):
            for other_channel in range(channels):
                if (other_sample, other_channel) != (sample, channel):
                    score = z[sample][channel] @ z[other_sample][other_channel] / TEMPERATURE
                    push = push + score.exp()
                    pull = pull + score if other_sample == sample else pull
        total = total + push.log() - pull / (channels - 1)
    return total / anchors


def loss_and_gradient(function, maps):
    loss = function(maps)
    return loss.detach(), torch.autograd.grad(loss, maps)[0]


def kernels_for(maps):
    """The chosen kernel, then the others that can run here."""
    names = [contrast_kernel(maps)]
    for name in ("avx2", "portable", "tiled"):
        try:
            feature_map_contrast_loss(maps[:2], kernel=name)
        except ValueError:
            continue
        names.append(name)
    return {f"sidegrad, {name}": partial(feature_map_contrast_loss, kernel=name) for name in names}


def peak_gflops():
    """What independent multiply-adds in registers reach, on torch's number of threads."""
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peak.cpp"), f"{folder}/peak"
        options = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run(["c++", *options, source, "-o", program], check=True)
        return float(subprocess.check_output([program, str(torch.get_num_threads())]))


def main():
    args = measuring.flags(__doc__, rounds=9)
    maps = torch.randn(100, 128, 4, 4, device=args.device, requires_grad=True)
    small = maps[:3, :4].detach().requires_grad_()
    torch.testing.assert_close(nested_loop(small, 12), feature_map_contrast_loss(small))

    functions = kernels_for(maps) | {
        "dense, lean, compiled": torch.compile(dense_lean),
        "dense, compiled": torch.compile(dense),
        "dense, lean": dense_lean,
        "dense": dense,
        "pytorch-metric-learning": metric_learning,
    }
    runs = {name: partial(loss_and_gradient, f, maps) for name, f in functions.items()}
    ours, errors = next(iter(runs)), {}
    loss, gradient = loss_and_gradient(dense_lean, maps.double())
    for name, run in runs.items():  # compiles, and checks that all compute the same thing
        other_loss, other_gradient = run()
        errors[name] = ((other_gradient - gradient).norm() / gradient.norm()).item()
        assert max(errors[name], abs(other_loss / loss - 1)) < 1e-4, name

    default = measuring.milliseconds(runs, args.device, rounds=1, warm_up=0)
    measuring.return_freed_memory()
    memory = {name: measuring.extra_megabytes(run, args.device) for name, run in runs.items()}
    measuring.keep_freed_memory()
    tuned = measuring.milliseconds(runs, args.device, args.rounds, warm_up=1)
    rows = [
        [
            name,
            *columns,
            f"{default[name].median() / default[ours].median():.1f}",
            f"{memory[name]:,.0f}",
            f"{errors[name]:.0e}",
        ]
        for name, columns in measuring.time_columns(tuned, ours).items()
    ]

    name = f"nested Python loop, extrapolated from {LOOP_ANCHORS} anchors"
    loop = partial(loss_and_gradient, partial(nested_loop, anchors=LOOP_ANCHORS), maps)
    sliced = measuring.milliseconds({name: loop}, args.device, rounds=3, warm_up=1)[name]
    whole = sliced.median() * maps.shape[:2].numel() / LOOP_ANCHORS
    rows.append(
        [name, f"{whole / 3.6e6:.1f} hours", f"{whole / tuned[ours].median():,.0f}", *"---"]
    )

    header = ["Method", "Time (ms)", "Ratio", "Ratio, default allocator", "Extra memory (MB)"]
    measuring.print_table([*header, "Gradient error"], rows)
    if args.device.type == "cpu":
        # Each pair of rows takes four products of 16 features: two scores and two pushes.
        gflops, peak = 12_800**2 / 2 * 4 * 2 * 16 / 1e6 / tuned[ours].median(), peak_gflops()
        print(f"The kernel's matrix products alone come to {gflops:.0f} GFLOP/s, which is")
        print(f"{gflops / peak:.0%} of the measured peak of {peak:.0f} GFLOP/s.\n")
    print(measuring.provenance(args.device, "pytorch-metric-learning"))


if __name__ == "__main__":
    main()
