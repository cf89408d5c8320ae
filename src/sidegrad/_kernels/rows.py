"""Arithmetic on rows, along axis 1."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._kernels.labels import IGNORED_LABEL
from sidegrad._torch.precision import at_least_float32

ROUNDINGS = 8


def unit_rows(rows: Tensor) -> Tensor:
    """Scale rows to length 1. A zero row stays zero and gets a zero gradient."""
    largest = rows.detach().abs().amax(1, keepdim=True)
    zero = largest == 0
    scaled = rows / largest.masked_fill(zero, torch.inf)  # squares cannot overflow or vanish
    return (scaled / (scaled.square().sum(1, keepdim=True) + zero).sqrt()).contiguous()


def gradient_before_scaling(gradient: Tensor, rows: Tensor, units: Tensor) -> Tensor:
    """Turn the gradient for `units = unit_rows(rows)` into that for `rows`."""
    lengths = (rows * units).sum(1, keepdim=True)
    across = gradient.addcmul(units, (gradient * units).sum(1, keepdim=True), value=-1)
    return across.div_(lengths).masked_fill_(lengths == 0, 0).contiguous()


def scores_at_once(rows: Tensor) -> int:
    """A CPU is fastest on work that stays in cache, and a GPU with few kernel launches."""
    return 8 * 320**2 if rows.is_cpu else 2**24


def is_rounding(found: Tensor, goal: Tensor, dim: int = 1) -> Tensor:
    """Which rows differ by no more than a few roundings. A share would magnify their gradient."""
    if not goal.shape[dim]:
        return goal.any(dim, keepdim=True)
    found, goal = (t.detach().nan_to_num(torch.nan, 0, 0) for t in (found, goal))
    gap, size = (t.abs().amax(dim, keepdim=True) for t in (found - goal, goal))
    return gap <= ROUNDINGS * torch.finfo(goal.dtype).eps * size


def beyond_rounding(found: Tensor, goal: Tensor) -> Tensor:
    """`found - goal`, with the value zero in the rows where that is only rounding."""
    errors = found - goal
    return errors - errors.detach().where(is_rounding(found, goal), 0)


def divergences(logits: Tensor, goal: Tensor, dim: int = 1) -> Tensor:
    """Each row's KL(softmax(goal), softmax(logits)). Equal rows give exactly zero gradient."""
    logs, wanted = logits.log_softmax(dim), goal.log_softmax(dim)
    # A class that the teacher rules out adds nothing, even where the student rules it out too.
    gaps = (wanted - logs).where(wanted > -torch.inf, 0)
    terms = (wanted.exp() * gaps + (logs.exp() - wanted.exp())).sum(dim, keepdim=True)
    return terms.where(~is_rounding(logits, goal, dim), 0)


def logit_errors(
    logits: Tensor, labels: Tensor, teacher: Tensor | None, temperature: float, boost: float
) -> tuple[Tensor, Tensor]:
    """The summed loss of a chunk, and its gradient times `boost`. This overwrites `logits`."""
    logs, kept = at_least_float32(logits), (labels != IGNORED_LABEL)[:, None]
    factor = kept.to(logs.dtype) * (boost / temperature)
    if teacher is None:
        torch.log_softmax(logs, 1, out=logs)
        loss = F.nll_loss(logs, labels, reduction="sum")
        return loss, logs.exp_().mul_(factor).scatter_add_(1, labels[:, None].clamp(min=0), -factor)
    logs, goal = logs.div_(temperature), teacher.where(kept, 0).to(logs.dtype).div_(temperature)
    loss = divergences(logs, goal).where(kept, 0).sum()
    factor *= ~is_rounding(logs, goal)
    return loss, logs.softmax(1).sub_(goal.softmax(1)).mul_(factor)
