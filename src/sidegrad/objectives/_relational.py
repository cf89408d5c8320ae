"""Match the distances and angles between samples."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from sidegrad._layout import FollowsAxes, valid_beside
from sidegrad._masks import any_valid, zeroed
from sidegrad._torch.private import transforms_active
from sidegrad.objectives._distilling import checked_target

_ANGLES_AT_ONCE = 2**21


class Relational(nn.Module, FollowsAxes):
    """Relational knowledge distillation (Park et al. 2019). It has no head.

        loss = mean_ij huber(D_ij - D'_ij) + 2 mean_ijk huber(C_ijk - C'_ijk)

    Each sample is flattened. D holds the distances over their mean for distinct pairs, C_ijk is
    the cosine of the angle at i between j and k, and primes mark the target's. Time is cubic in the
    batch, and memory is quadratic.

    >>> rows = torch.eye(3)
    >>> Relational()(rows, 2 * rows + 1) < 1e-9
    tensor(True)
    """

    def __init__(self, *, channel_dim: int | None = None) -> None:
        super().__init__()
        self.channel_dim = channel_dim

    def prepare_local(self, output: Tensor, target: Any) -> None:
        checked_target(output, target)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        target, axis = checked_target(output, target).to(output), self._channel_dim(output)
        valid = valid_beside(output, mask, axis)
        present = any_valid(valid)
        kept = output.new_ones(len(output)) if present is None else present.to(output.dtype)
        if target.ndim > 2:  # it has the same positions, or the mask does not apply
            target = zeroed(target, valid_beside(target, mask, axis))
        count, pairs = kept.sum().clamp(min=1), kept[:, None] * kept
        sides = [_squared_distances(t.flatten(1), kept) for t in (zeroed(output, valid), target)]
        ours, theirs = (_root(squares) * pairs for squares in sides)
        means = [(d.sum() / (count * (count - 1)).clamp(min=1)) for d in (ours, theirs)]
        ours, theirs = (d / m.where(m > 0, 1) for d, m in zip((ours, theirs), means, strict=True))
        loss = F.smooth_l1_loss(ours, theirs, reduction="sum") / count**2
        if (
            torch.compiler.is_dynamo_compiling()
            or len(kept) ** 3 <= _ANGLES_AT_ONCE
            or transforms_active()
        ):
            return loss + 2 * _angles(sides[0], sides[1], kept, slice(None)) / count**3
        step = max(1, _ANGLES_AT_ONCE // len(kept) ** 2)
        options: Any = {"use_reentrant": False, "preserve_rng_state": False}
        for start in range(0, len(kept), step):
            part = checkpoint(_angles, *sides, kept, slice(start, start + step), **options)
            loss = loss + 2 * part / count**3
        return loss


def _squared_distances(rows: Tensor, kept: Tensor) -> Tensor:
    """Those that are mere rounding become zero."""
    rows = rows.where(kept[:, None] > 0, 0)
    rows = rows - rows.sum(0) / kept.sum().clamp(min=1)
    products = rows @ rows.T
    sums = products.diagonal()[:, None] + products.diagonal()
    squares = sums - 2 * products
    return squares.where(~(squares <= 8 * torch.finfo(rows.dtype).eps * sums), 0)


def _root(squares: Tensor) -> Tensor:
    """With no gradient at zero."""
    return squares.where(squares != 0, 1).sqrt().where(squares != 0, 0)


def _angles(ours: Tensor, theirs: Tensor, kept: Tensor, corners: slice) -> Tensor:
    """The summed loss of the angles at `corners`, from squared distances by the law of cosines."""

    def cosines(squares: Tensor) -> Tensor:
        legs = squares[corners]
        inverse = legs.where(legs != 0, 1).rsqrt().where(legs != 0, 0) * kept * kept[corners, None]
        products = (legs[:, :, None] + legs[:, None] - squares) / 2
        return products * inverse[:, :, None] * inverse[:, None]

    return F.smooth_l1_loss(cosines(ours), cosines(theirs), reduction="sum")
