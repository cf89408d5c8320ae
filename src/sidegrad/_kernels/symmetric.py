"""Plain SupCon over all anchors at ordinary temperatures, in two quadratic passes.

With E = exp(scores) off the diagonal, one pass sums E's rows and the other accumulates the push
(E_ij / sum_i + E_ij / sum_j) z_j. The positive term is linear in rows: it needs one sum per group.
"""

import math
from collections.abc import Iterator
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

# No maximum is subtracted. Terms lie within exp(+-1/t), which is 5e21 at this temperature and
# leaves float32 ample room for their sums and reciprocals.
MIN_TEMPERATURE = 0.02

# A batch of small tiles beats one large tile: each thread keeps its own in its own cache.
_BATCH = 8


class Passes(Protocol):
    def sums(self) -> Tensor: ...

    def push(self, shares: Tensor) -> Tensor: ...


def contrast_symmetric(
    z: Tensor, groups: Tensor, temperature: float, passes: Passes, *, with_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the summed loss, how many anchors count, and d(sum)/dz. Ignored rows of z are zero."""
    present = (groups >= 0).to(z.dtype)
    slots = groups.clamp(min=0)
    positives = torch.zeros_like(present).index_add_(0, slots, present)[slots] - 1
    counts = (positives > 0) & (groups >= 0)
    positive_sums = torch.zeros_like(z).index_add_(0, slots, z)[slots] - z
    positive_means = positive_sums * positives.reciprocal().where(counts, 0)[:, None]
    sums = passes.sums()
    losses = sums.log() - (z * positive_means).sum(1) / temperature

    # All members of a group have equally many positives, so the pull is symmetric as well.
    gradient = -2 * positive_means
    if with_gradient:
        gradient += passes.push(sums.reciprocal().where(counts, 0))
    return losses.where(counts, 0).sum(), counts.sum(), gradient / temperature


class TiledPasses:
    """The passes in plain torch. Each tile on or below the diagonal serves its rows and columns."""

    def __init__(
        self, z: Tensor, groups: Tensor, temperature: float, *, scores_at_once: int
    ) -> None:
        self.rows, self.temperature = len(z), temperature
        self.tiles = math.ceil(len(z) / math.isqrt(scores_at_once // _BATCH))
        self.z, self.present = self._tiled(z), self._tiled((groups >= 0).to(z.dtype))

    def sums(self) -> Tensor:
        sums = torch.zeros_like(self.present)
        for i, j, terms in _exp_tiles(self.z, self.present, self.temperature):
            sums[i].add_(terms.sum(2))
            if i != j:
                sums[j].add_(terms.sum(1))
        return sums.flatten()[: self.rows]

    def push(self, shares: Tensor) -> Tensor:
        shares, push = self._tiled(shares), torch.zeros_like(self.z)
        for i, j, terms in _exp_tiles(self.z, self.present, self.temperature):
            terms.mul_(shares[i, :, None] + shares[j, None, :])  # softmax plus its transpose
            push[i].baddbmm_(terms, self.z[j])
            if i != j:
                push[j].baddbmm_(terms.mT, self.z[i])
        return push.flatten(0, 1)[: self.rows]

    def _tiled(self, tensor: Tensor) -> Tensor:
        """Split the rows into equal tiles, with ignored rows as padding."""
        padding = (0, 0) * (tensor.ndim - 1) + (0, -self.rows % self.tiles)
        return torch.unflatten(F.pad(tensor, padding), 0, (self.tiles, -1))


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
