"""The fast kernel, for plain SupCon over all anchors at ordinary temperatures.

Scores are symmetric, so only the tiles on and below the diagonal are computed, and each serves
both its rows and its columns. The positive term is linear in rows: it needs one sum per group.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

# No maximum is subtracted. Terms lie within exp(+-1/t), which is 5e21 at this temperature and
# leaves float32 ample room for their sums and reciprocals.
MIN_TEMPERATURE = 0.02

# A batch of small tiles beats one large tile: each thread keeps its own in its own cache.
_BATCH = 8


def contrast_symmetric(
    z: Tensor, groups: Tensor, temperature: float, *, scores_at_once: int, with_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the summed loss, how many anchors count, and d(sum)/dz. Ignored rows of z are zero."""
    rows = len(z)
    tiles = math.ceil(rows / math.isqrt(scores_at_once // _BATCH))
    padding = -rows % tiles  # ignored rows, which make all tiles equal
    z, groups = F.pad(z, (0, 0, 0, padding)), F.pad(groups, (0, padding), value=-1)

    present = (groups >= 0).to(z.dtype)
    slots = groups.clamp(min=0)
    positives = torch.zeros_like(present).index_add_(0, slots, present)[slots] - 1
    counts = (positives > 0) & (groups >= 0)
    positive_sums = torch.zeros_like(z).index_add_(0, slots, z)[slots] - z
    positive_means = positive_sums * positives.reciprocal().where(counts, 0)[:, None]

    def tiled(tensor: Tensor) -> Tensor:
        return torch.unflatten(tensor, 0, (tiles, -1))

    sums = torch.zeros_like(tiled(present))
    for i, j, terms in _exp_tiles(tiled(z), tiled(present), temperature):
        sums[i].add_(terms.sum(2))
        if i != j:
            sums[j].add_(terms.sum(1))
    losses = sums.flatten().log() - (z * positive_means).sum(1) / temperature

    # All members of a group have equally many positives, so the pull is symmetric as well.
    gradient = -2 * positive_means
    if with_gradient:
        shares = sums.reciprocal().where(tiled(counts), 0)
        vectors, push = tiled(z), tiled(gradient)
        for i, j, terms in _exp_tiles(vectors, tiled(present), temperature):
            terms.mul_(shares[i, :, None] + shares[j, None, :])  # softmax plus its transpose
            push[i].baddbmm_(terms, vectors[j])
            if i != j:
                push[j].baddbmm_(terms.mT, vectors[i])
    return losses.where(counts, 0).sum(), counts.sum(), gradient[:rows] / temperature


def _exp_tiles(
    z: Tensor, present: Tensor, temperature: float
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield exp(scores) between the tiles z[i] and z[j], a batch along one diagonal at a time.

    A row's term with itself or with an ignored row is zero. All batches share one buffer.
    """
    # Two more features sink every score of an ignored row, which spares a pass over each tile.
    sink, one = ((present - 1) * 1e4)[..., None], torch.ones_like(present)[..., None]
    left = torch.cat([z * (math.log2(math.e) / temperature), sink, one], 2)  # exp2 is cheaper
    right = torch.cat([z, one, sink], 2).mT
    tiles, side, _ = z.shape
    buffer = z.new_empty(min(_BATCH, tiles), side, side)
    for diagonal in range(tiles):
        for start in range(0, tiles - diagonal, _BATCH):
            stop = min(start + _BATCH, tiles - diagonal)
            i, j = slice(start + diagonal, stop + diagonal), slice(start, stop)
            terms = torch.bmm(left[i], right[j], out=buffer[: stop - start]).exp2_()
            if diagonal == 0:
                terms.diagonal(dim1=1, dim2=2).zero_()
            yield i, j, terms
