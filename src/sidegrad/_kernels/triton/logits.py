"""The loss of each row of logits, and its gradient in their place, in one launch."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"

import torch
import triton
import triton.language as tl
from torch import Tensor

from sidegrad._kernels.labels import IGNORED_LABEL
from sidegrad._kernels.triton.layout import IGNORED

BLOCK = 4096
_NONE = tl.constexpr(-float("inf"))


def errors(
    logits: Tensor, labels: Tensor, teacher: Tensor | None, temperature: float, boost: float
) -> tuple[Tensor, Tensor]:
    logits, labels, classes = logits.contiguous(), labels.contiguous(), logits.shape[1]
    if teacher is None:  # a label that is out of range fails here, as it does in torch's loss
        logits[0].index_select(0, labels.where(labels != IGNORED_LABEL, 0))
    goals = logits if teacher is None else teacher.contiguous()
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    replace_by_errors[(len(logits),)](
        logits, goals, labels, losses, classes, 1 / temperature, float(boost),
        SOFT=teacher is not None, BLOCK=BLOCK, num_warps=16, enable_fp_fusion=False,
    )  # fmt: skip
    return losses.sum(), logits


@triton.jit
def replace_by_errors(
    logits, goals, labels, losses, classes, scale, boost,
    SOFT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A program reads its row twice: for the softmax's sum, and to write the gradient."""
    i = tl.program_id(0).to(tl.int64)
    row, goal, label = logits + i * classes, goals + i * classes, tl.load(labels + i)
    counts, zeros = label != IGNORED, tl.zeros((BLOCK,), tl.float32)
    top, total, goal_top, goal_total = -3e38, 0.0, -3e38, 0.0
    for first in range(0, classes, BLOCK):
        j = first + tl.arange(0, BLOCK)
        x = _scaled(row, j, classes, counts, scale)
        top, total = _added(x, top, total)
        if SOFT:
            y = _scaled(goal, j, classes, counts, scale)
            goal_top, goal_total = _added(y, goal_top, goal_total)
    factor, terms = tl.where(counts, boost * scale, 0.0), zeros
    tl.debug_barrier()
    for first in range(0, classes, BLOCK):
        j = first + tl.arange(0, BLOCK)
        logs = _scaled(row, j, classes, counts, scale) - top - tl.log(total)
        if SOFT:
            aims = _scaled(goal, j, classes, counts, scale) - goal_top - tl.log(goal_total)
            wanted = tl.exp(aims)
            ruled_out = wanted == 0
            gaps = tl.where(ruled_out, 0.0, aims) - tl.where(ruled_out, 0.0, logs)
            terms += wanted * gaps + (tl.exp(logs) - wanted)
        else:
            wanted = tl.where(j == label, 1.0, 0.0)
            terms -= tl.where(j == label, logs, 0.0)
        tl.store(row + j, ((tl.exp(logs) - wanted) * factor).to(row.dtype.element_ty), j < classes)
    tl.store(losses + i, tl.where(counts, tl.sum(terms), 0.0))


@triton.jit
def _scaled(row, j, classes, counts, scale):
    """An ignored row may hold anything, so it reads as zeros."""
    x = tl.load(row + j, j < tl.where(counts, classes, 0), 0.0).to(tl.float32) * scale
    return tl.where(j < classes, x, _NONE)


@triton.jit
def _added(x, top, total):
    new = tl.maximum(top, tl.max(x))
    return new, total * tl.exp(top - new) + tl.sum(tl.exp(x - new))
