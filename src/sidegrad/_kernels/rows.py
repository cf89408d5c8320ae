"""Rows of length one."""

import torch
from torch import Tensor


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
    """A host wants work that stays in cache; an accelerator wants few launches."""
    return 8 * 320**2 if rows.is_cpu else 2**24
