"""The default form at ordinary temperatures, in two quadratic passes of plain torch.

With E = exp(scores) off the diagonal, one pass sums E's rows and the other accumulates the push
(E_ij / sum_i + E_ij / sum_j) z_j. The positive term is linear in rows: it needs one sum per group.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._kernels.form import Form
from sidegrad._kernels.labels import label_groups
from sidegrad._kernels.rows import gradient_before_scaling, scores_at_once, unit_rows

# A batch of small tiles beats one large tile: each thread keeps its own in its own cache.
_BATCH = 8


def contrast_tiled(
    rows: Tensor, labels: Tensor, form: Form, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    groups = label_groups(labels)
    present, slots = groups >= 0, groups.clamp(min=0)
    rows = rows.to(form.working_type(rows)).where(present[:, None], 0)
    z, ones = unit_rows(rows), present.to(rows.dtype)

    def over_positives(values: Tensor) -> Tensor:
        return torch.zeros_like(values).index_add_(0, slots, values)[slots] - values

    positives = over_positives(ones)
    counts = (positives > 0) & present
    if form.anchors < len(rows):
        counts[form.anchors :].zero_()
    shares = positives.reciprocal().where(counts, 0)[:, None]
    pull, passes = over_positives(z) * shares, _TilePasses(z, ones, form)
    sums = passes.sums()
    losses = sums.log().sub_((z * pull).sum(1), alpha=1 / form.temperature)
    totals = torch.stack([losses.where(counts, 0), counts]).sum(1)
    if not with_gradient:
        return totals, pull
    gradient = passes.push(sums.reciprocal().where(counts, 0))
    if form.anchors == len(rows):  # all of a group have equally many positives
        gradient.sub_(pull, alpha=2)
    else:
        gradient -= pull + over_positives(z * shares)
    return totals, gradient_before_scaling(gradient / form.temperature, rows, z)


class _TilePasses:
    """Each tile on or below the diagonal, if it has an anchor, counts for its rows and columns."""

    def __init__(self, z: Tensor, present: Tensor, form: Form) -> None:
        self.rows, self.form = len(z), form
        self.tiles = math.ceil(len(z) / math.isqrt(scores_at_once(z) // _BATCH))
        self.z = self._tiled(z)
        # Two extra features make an ignored row's scores very negative, which saves a masking pass.
        sink = ((self._tiled(present) - 1) * 1e4)[..., None]
        one, scale = torch.ones_like(sink), math.log2(math.e) / form.temperature  # exp2 is cheaper
        self.left = torch.cat([self.z * scale, sink, one], 2)
        self.right = torch.cat([self.z, one, sink], 2).mT

    def sums(self) -> Tensor:
        sums = self.z.new_zeros(self.z.shape[:2])
        for i, j, terms in _exp_tiles(self.left, self.right, self.form.anchors):
            sums[i].add_(terms.sum(2))
            if i != j:
                sums[j].add_(terms.sum(1))
        return sums.flatten()[: self.rows]

    def push(self, shares: Tensor) -> Tensor:
        shares, push = self._tiled(shares), torch.zeros_like(self.z)
        for i, j, terms in _exp_tiles(self.left, self.right, self.form.anchors):
            terms.mul_(shares[i, :, None] + shares[j, None, :])  # softmax plus its transpose
            push[i].baddbmm_(terms, self.z[j])
            if i != j:
                push[j].baddbmm_(terms.mT, self.z[i])
        return push.flatten(0, 1)[: self.rows]

    def _tiled(self, tensor: Tensor) -> Tensor:
        """Split the rows into equal tiles, with ignored rows as padding."""
        if missing := -self.rows % self.tiles:
            tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, missing))
        return torch.unflatten(tensor, 0, (self.tiles, -1))


def _exp_tiles(left: Tensor, right: Tensor, anchors: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yield exp(scores) between the tiles i and j, a batch along one diagonal at a time.

    A row's term with itself or with an ignored row is zero. All batches share one buffer.
    """
    tiles, side, _ = left.shape
    buffer = left.new_empty((min(_BATCH, tiles), side, side))
    for diagonal in range(tiles):
        columns = min(tiles - diagonal, math.ceil(anchors / side))
        for start in range(0, columns, _BATCH):
            stop = min(start + _BATCH, columns)
            i, j = slice(start + diagonal, stop + diagonal), slice(start, stop)
            terms = torch.bmm(left[i], right[j], out=buffer[: stop - start]).exp2_()
            if diagonal == 0:
                terms.diagonal(dim1=1, dim2=2).zero_()
            yield i, j, terms
