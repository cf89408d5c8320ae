"""Feature-map contrast on maps of (100, 128, 4, 4): loss and gradient, against its peers."""

import argparse
from functools import partial
from importlib.metadata import version

import measuring
import torch
import torch.nn.functional as F
from pytorch_metric_learning.losses import SupConLoss

from sidegrad.functional import feature_map_contrast_loss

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


def dense_lean(maps):
    """The dense formula at its best: only the log-sum-exp is quadratic."""
    z = F.normalize(maps.flatten(2), dim=2)
    pull = (z * (z.sum(1, keepdim=True) - z)).sum(2) / ((z.shape[1] - 1) * TEMPERATURE)
    scores, diagonal = scores_of(z.flatten(0, 1))
    return scores.masked_fill(diagonal, -torch.inf).logsumexp(1).mean() - pull.mean()


def metric_learning(maps):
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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    torch.manual_seed(0)
    maps = torch.randn(100, 128, 4, 4, device=args.device, requires_grad=True)
    small = maps[:3, :4].detach().requires_grad_()
    torch.testing.assert_close(nested_loop(small, 12), feature_map_contrast_loss(small))

    functions = {
        "sidegrad": feature_map_contrast_loss,
        "dense, lean, compiled": torch.compile(dense_lean),
        "dense, compiled": torch.compile(dense),
        "dense, lean": dense_lean,
        "dense": dense,
        "pytorch-metric-learning": metric_learning,
    }
    runs = {name: partial(loss_and_gradient, f, maps) for name, f in functions.items()}

    loss, gradient = runs["sidegrad"]()
    for name, run in runs.items():  # compiles, and checks that all compute the same thing
        other_loss, other_gradient = run()
        torch.testing.assert_close(other_loss, loss, rtol=1e-4, atol=0)
        assert (other_gradient - gradient).norm() < 1e-4 * gradient.norm(), name

    default = measuring.milliseconds(runs, args.device, rounds=3, warm_up=0)
    measuring.return_freed_memory()
    memory = {name: measuring.extra_megabytes(run, args.device) for name, run in runs.items()}
    measuring.keep_freed_memory()
    tuned = measuring.milliseconds(runs, args.device, args.rounds, warm_up=2)
    rows = [
        [
            name,
            measuring.spread(tuned[name], digits=0),
            f"{tuned[name].median() / tuned['sidegrad'].median():.1f}",
            f"{tuned[name].min() / tuned['sidegrad'].min():.1f}",
            f"{default[name].median() / default['sidegrad'].median():.1f}",
            f"{memory[name]:,.0f}",
        ]
        for name in runs
    ]

    name = f"nested Python loop, extrapolated from {LOOP_ANCHORS} anchors"
    loop = partial(loss_and_gradient, partial(nested_loop, anchors=LOOP_ANCHORS), maps)
    sliced = measuring.milliseconds({name: loop}, args.device, rounds=3, warm_up=1)[name]
    whole = sliced * maps.shape[:2].numel() / LOOP_ANCHORS
    ratio = whole.median() / tuned["sidegrad"].median()
    rows.append([name, f"{whole.median() / 3.6e6:.1f} hours", f"{ratio:,.0f}", "-", "-", "-"])

    print(measuring.provenance(args.device), end="; ")
    print(f"pytorch-metric-learning {version('pytorch-metric-learning')}\n")
    ratios = ["Ratio of medians", "Ratio of best rounds", "Ratio, default allocator"]
    measuring.print_table(["Method", "Time (ms)", *ratios, "Extra memory (MB)"], rows)


if __name__ == "__main__":
    main()
