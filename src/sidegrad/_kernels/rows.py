"""Arithmetic on rows, along axis 1."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._kernels.labels import IGNORED_LABEL
from sidegrad._torch.precision import at_least_float32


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


def tempered(logits: Tensor, temperature: float, dim: int) -> Tensor:
    """Logits with the same softmax as `logits / temperature`, which could overflow."""
    if not logits.shape[dim]:
        return logits
    return (logits - logits.detach().amax(dim, keepdim=True)) / temperature


def divergences(logits: Tensor, goal: Tensor, dim: int = 1) -> Tensor:
    """Each row's KL(softmax(goal), softmax(logits)). Equal rows give exactly zero gradient."""
    logs, wanted = logits.log_softmax(dim), goal.log_softmax(dim)
    # A class that the teacher rules out adds nothing, even where the student rules it out too.
    shares = wanted.exp()
    gaps = (wanted - logs).where(shares > 0, 0)
    return (shares * gaps + (logs.exp() - shares)).sum(dim, keepdim=True)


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
    return loss, logs.softmax(1).sub_(goal.softmax(1)).mul_(factor)
