"""SupCon's loss and gradient from 64 to 32,768 anchors, and feature maps ten times as many."""

import os
from functools import partial

import torch
import torch.nn.functional as F
from pytorch_metric_learning.losses import SupConLoss

from benchmarks.common import measuring
from benchmarks.kernels.contrastive import TEMPERATURE, loss_and_gradient, peak_gflops, scores_of
from sidegrad.functional import feature_map_contrast_loss, supcon_loss

USUAL, CLASSES = (64, 256, 1024, 4096), 8
ANCHORS = {16: (*USUAL, 32768), 128: (*USUAL, 32768), 1024: (*USUAL, 8192), 3136: USUAL}  # by width


def dense(rows, labels):
    """The dense formula at its best: only the log-sum-exp is quadratic."""
    z, members = F.normalize(rows, dim=1), F.one_hot(labels, CLASSES).to(rows.dtype)
    pull = (z * (members @ (members.T @ z) - z)).sum(1) / (members @ members.sum(0) - 1)
    scores, diagonal = scores_of(z)
    return scores.masked_fill(diagonal, -torch.inf).logsumexp(1).mean() - pull.mean() / TEMPERATURE


def memory_of(device):
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def measure(anchors, features, args):
    torch.compiler.reset()
    peers = {  # with the bytes that each needs for one score
        "dense": (dense, 18),
        "dense, compiled": (torch.compile(dense, dynamic=False), 8),
        "pytorch-metric-learning": (SupConLoss(TEMPERATURE), 46),
    }
    room = 0.6 * memory_of(args.device) / anchors**2
    functions = {"sidegrad": supcon_loss} | {n: f for n, (f, size) in peers.items() if size < room}
    rows = torch.randn(anchors, features, device=args.device, requires_grad=True)
    labels = torch.randperm(anchors, device=args.device) % CLASSES
    runs = {
        name: partial(loss_and_gradient, lambda z, f=f: f(z, labels), rows)
        for name, f in functions.items()
    }
    ours, *others = (run()[1] for run in runs.values())
    assert all((other - ours).norm() < 1e-4 * ours.norm() for other in others)
    rounds = max(3, min(args.rounds, int(2e11 / (anchors**2 * (features + 64)))))
    return measuring.milliseconds(runs, args.device, rounds, warm_up=rounds // 10)


def growth(args):
    runs = {}
    for samples in (100, 1000):
        maps = torch.randn(samples, 128, 4, 4, device=args.device, requires_grad=True)
        runs[f"{128 * samples:,}"] = partial(loss_and_gradient, feature_map_contrast_loss, maps)
    times = measuring.milliseconds(runs, args.device, rounds=5, warm_up=1)
    measuring.return_freed_memory()
    memory = {name: measuring.extra_megabytes(run, args.device) for name, run in runs.items()}
    columns = measuring.time_columns(times, "12,800", digits=0)
    return [
        [n, *columns[n], f"{mb:.1f}", f"{mb / memory['12,800']:.1f}"] for n, mb in memory.items()
    ]


def main():
    args = measuring.flags(__doc__, rounds=100)
    grown, rows, lines = growth(args), [], {}
    measuring.keep_freed_memory()
    peak = peak_gflops() if args.device.type == "cpu" else None
    for features, counts in ANCHORS.items():
        for anchors in counts:
            times = measure(anchors, features, args)
            ours = times.pop("sidegrad")
            best = min(times, key=lambda name: times[name].median())
            ratio = ours / times[best]
            lines.setdefault(f"{features:,} features", {})[anchors] = 1 / ratio.median().item()
            cells = [f"{ours.quantile(0.5):,.2f}", best, measuring.spread(ratio, 2)]
            gflops = 3 * anchors**2 * features / 1e6 / ours.median()  # one product and a half
            cells.append(f"{gflops / peak:.0%}" if peak else "-")
            rows.append([f"{features:,}", f"{anchors:,}", *cells])
    header = ["Features", "Anchors", "sidegrad (ms)", "Fastest peer", "Ratio to that peer"]
    measuring.print_table([*header, "Share of peak"], rows)
    measuring.plot(
        lines, "anchors", "times faster than the fastest peer", args.plots / "sizes.png", log=True
    )
    measuring.print_table(["Anchors", "Time (ms)", "Ratio", "Extra memory (MB)", "Ratio"], grown)
    print(measuring.provenance(args.device, "pytorch-metric-learning"))


if __name__ == "__main__":
    main()
