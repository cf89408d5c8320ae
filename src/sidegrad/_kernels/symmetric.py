"""The fast kernel, for plain SupCon over all anchors at ordinary temperatures.

Scores are symmetric, so only the tiles on and below the diagonal are computed, and each serves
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
    for rows, columns, terms in _exp_tiles(z, present, temperature, side):
        sums[rows].add_(terms.sum(1))
        if rows != columns:
            sums[columns].add_(terms.sum(0))
    losses = sums.log() - (z * positive_means).sum(1) / temperature

    # All members of a group have equally many positives, so the pull is symmetric as well.
    gradient = -2 * positive_means
    if with_gradient:
        shares = sums.reciprocal().where(counts, 0)
        for rows, columns, terms in _exp_tiles(z, present, temperature, side):
            terms.mul_(shares[rows, None] + shares[columns])  # softmax plus its transpose
            gradient[rows].addmm_(terms, z[columns])
            if rows != columns:
                gradient[columns].addmm_(terms.T, z[rows])
    return losses.where(counts, 0).sum(), counts.sum(), gradient / temperature


def _exp_tiles(
    z: Tensor, present: Tensor, temperature: float, side: int
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield the lower tiles of exp(scores) in one reused buffer, zero for self and ignored rows."""
    # Two more features sink every score of an ignored row, which spares a pass over each tile.
    sink, one = ((present - 1) * 1e4)[:, None], torch.ones_like(present)[:, None]
    left = torch.cat([z * (math.log2(math.e) / temperature), sink, one], 1)  # for the cheaper exp2
    right = torch.cat([z, one, sink], 1)
    height, width = 2 * side, side // 2  # narrow tiles waste less on the diagonal
    buffer = z.new_empty(min(height, len(z)) * min(width, len(z)))
    for start in range(0, len(z), width):
        columns = slice(start, start + width)
        below = [slice(top, top + height) for top in range(columns.stop, len(z), height)]
        for rows in (columns, *below):
            a, b = left[rows], right[columns]
            terms = torch.mm(a, b.T, out=buffer[: len(a) * len(b)].view(len(a), len(b))).exp2_()
            if rows == columns:
                terms.diagonal().zero_()
            yield rows, columns, terms
