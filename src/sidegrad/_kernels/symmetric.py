"""The fast kernel, for plain SupCon over all anchors at ordinary temperatures.

Scores are symmetric, so only the tiles on and above the diagonal are computed, and each serves
both its rows and its columns. The positive term is linear in rows: it needs one sum per group.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

# No maximum is subtracted. Terms lie within exp(+-1/t), which is 5e21 at this temperature and
# leaves float32 ample room for their sums and reciprocals.
MIN_TEMPERATURE = 0.02


def contrast_symmetric(
    z: Tensor, groups: Tensor, temperature: float, *, side: int, with_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the summed loss, how many anchors count, and d(sum)/dz. Ignored rows of z are zero."""
    present = (groups >= 0).to(z.dtype)
    slots = groups.clamp(min=0)
    positives = torch.zeros_like(present).index_add_(0, slots, present)[slots] - 1
    counts = (positives > 0) & (groups >= 0)
    positive_sums = torch.zeros_like(z).index_add_(0, slots, z)[slots] - z
    positive_means = positive_sums * positives.reciprocal().where(counts, 0)[:, None]

    sums = torch.zeros_like(present)
    for rows, columns, terms in _exp_tiles(z, temperature, side):
        sums[rows].addmv_(terms, present[columns])
        if rows != columns:
            sums[columns].addmv_(terms.T, present[rows])
    losses = sums.log() - (z * positive_means).sum(1) / temperature

    # All members of a group have equally many positives, so the pull is symmetric as well.
    gradient = -2 * positive_means
    if with_gradient:
        shares = sums.reciprocal().where(counts, 0)
        for rows, columns, terms in _exp_tiles(z, temperature, side):
            terms.mul_(shares[rows, None] + shares[columns])  # softmax plus its transpose
            gradient[rows].addmm_(terms, z[columns])
            if rows != columns:
                gradient[columns].addmm_(terms.T, z[rows])
    return losses.where(counts, 0).sum(), counts.sum(), gradient / temperature


def _exp_tiles(z: Tensor, temperature: float, side: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the upper tiles of exp(scores), with a zero diagonal, in one reused buffer."""
    scaled = z * (math.log2(math.e) / temperature)  # exp2 is cheaper than exp
    buffer = z.new_empty(min(side, len(z)) ** 2)
    spans = [slice(start, start + side) for start in range(0, len(z), side)]
    for i, rows in enumerate(spans):
        for columns in spans[i:]:
            left, right = scaled[rows], z[columns]
            terms = buffer[: len(left) * len(right)].view(len(left), len(right))
            torch.mm(left, right.T, out=terms).exp2_()
            if rows == columns:
                terms.diagonal().zero_()
            yield rows, columns, terms
