"""Operators that an objective adds to a step, for each layer. On a GPU, each is about one launch.

They are counted on the stand-in device, where Triton's interpreter runs the kernels:

    TRITON_INTERPRET=1 python -m tests.standin benchmarks/kernels/launches.py --device gpu
"""

from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import sidegrad as sg
from benchmarks.common import measuring
from sidegrad import objectives as o
from sidegrad._kernels import gpu

LAYERS = 2
FREE = ("empty", "new_empty", "_unsafe_view", "scalar_tensor")  # as are all views


class Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        on_device = any(isinstance(t, torch.Tensor) and not t.is_cpu for t in tree_leaves(result))
        if on_device and not operator.is_view and not operator.__name__.startswith(FREE):
            self.counts[operator.__name__] += 1
        return result


class ByHand(nn.Module):
    """The dense formula as papers write it, behind SupCon's default head."""

    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(72, 128))

    def forward(self, output, labels):
        z = F.normalize(self.head(output), dim=1)
        scores, own = z @ z.T / 0.1, torch.eye(len(z), dtype=torch.bool, device=z.device)
        positives = (labels[:, None] == labels) & ~own
        pull = (scores * positives).sum(1) / positives.sum(1).clamp(min=1)
        return (scores.masked_fill(own, -torch.inf).logsumexp(1) - pull).mean()


def through_triton(counting):
    """The interpreter runs the kernels on the host, and each counts as one launch."""
    from triton.runtime.interpreter import GridExecutor

    launch, contrast = GridExecutor.__call__, gpu.contrast_triton

    def counted(*args, **kwargs):
        counting.counts["triton"] += 1
        return launch(*args, **kwargs)

    def on_the_host(rows, labels, *options):
        with _disable_current_modes():
            return [t.to(rows.device) for t in contrast(rows.cpu(), labels.cpu(), *options)]

    stack = mock.patch.object(GridExecutor, "__call__", counted)
    return stack, mock.patch.object(gpu, "contrast_triton", on_the_host)


def step_operators(objective, device):
    convs = [nn.Conv2d(3 if i == 0 else 8, 8, 3, padding=1) for i in range(LAYERS)]
    net = sg.attach(nn.Sequential(*convs), objective and {nn.Conv2d: objective}).to(device)
    x, y = torch.rand(32, 3, 8, 8, device=device), torch.arange(32, device=device) % 4
    for _ in range(2):  # the first step sizes the heads, and checks the kernel
        net.zero_grad()
        counting = Counting()
        first, second = through_triton(counting)
        with first, second, counting:
            net(x, local_target=(x, y) if isinstance(objective, o.InfoPro) else y).sum().backward()
    return counting.counts


def main():
    args = measuring.flags(__doc__, rounds=1)
    infopro = o.InfoPro()
    next(m for m in infopro.modules() if isinstance(m, o.SupCon)).kernel = "triton"
    objectives = {
        "the dense formula by hand": ByHand(),
        "SupCon, Triton": o.SupCon(kernel="triton"),
        "SupCon, plain torch": o.SupCon(kernel="tiled"),
        "InfoPro, Triton": infopro,
        "InfoPro, plain torch": o.InfoPro(),
        "PredSim": o.PredSim(4),
        "PatchInfoNCE": o.PatchInfoNCE(),
    }
    bare = step_operators(None, args.device).total()
    measuring.print_head(["Objective", "Operators for each layer"])
    for name, objective in objectives.items():
        found = step_operators(objective, args.device)
        measuring.print_row([name, f"{(found.total() - bare) / LAYERS:.0f}"])


if __name__ == "__main__":
    main()
