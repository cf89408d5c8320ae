"""Objectives that make views agree, and keep their features from repeating each other."""

from itertools import combinations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels.labels import IGNORED_LABEL
from sidegrad._kernels.losses import check_embeddings
from sidegrad._layout import WithAxes
from sidegrad._masks import any_valid, valid_mean, zeroed
from sidegrad._torch.precision import at_least_float32, autocast_off
from sidegrad.heads._calling import Head, PoolsFirst, check_head, size_head
from sidegrad.heads._defaults import PooledProjection
from sidegrad.objectives._gathering import Gathering
from sidegrad.objectives._levels import ForLevels
from sidegrad.objectives._views import HasViews, runs_in, through_head_by_run


class _Redundancy(HasViews, Gathering, ForLevels, WithAxes, PoolsFirst):
    def __init__(
        self, head: Head | None, views: int | None, channel_dim: int | None, gather: bool | int
    ) -> None:
        super().__init__()
        check_head(head, channel_dim)
        self.head = PooledProjection(channel_dim) if head is None else head
        self._set_views(views)
        self._set_gather(gather)

    def prepare_local(self, output: Any, target: Any) -> None:
        self._count_views(runs := runs_in(output))
        for run in runs:
            self._settle(run)
            size_head(self.head, run)

    def forward(self, output: Any, target: Any = None, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        views, valid = self._views(runs_in(output), mask)
        with autocast_off(views):
            count = views.new_full((), views.shape[1]) if valid is None else valid.sum().to(views)
            return self._loss(zeroed(views, valid), valid, count)

    def _views(self, runs: list[Tensor], mask: Any) -> tuple[Tensor, Tensor | None]:
        """The embeddings as (views, samples, features), and the samples that are valid in all."""
        found, count = through_head_by_run(self.head, runs, mask), self._count_views(runs)
        for rows, _ in found:
            check_embeddings(rows)
        views = at_least_float32(torch.cat([r for r, _ in found]) if found[1:] else found[0][0])
        views, kept = views.reshape(count, len(views) // count, views.shape[1]), None
        if any(valid is not None for _, valid in found):
            flags = [
                rows.new_ones(len(rows)).bool() if v is None else any_valid(v) for rows, v in found
            ]
            kept = torch.cat(flags).view(views.shape[:2]).all(0)  # type: ignore[arg-type]
        if self.gather:
            labels = views.new_zeros(views.shape[1], dtype=torch.int64)
            labels = labels if kept is None else labels.where(kept, IGNORED_LABEL)
            samples, labels = self._gathered(views.transpose(0, 1), labels, False)
            views, kept = samples.transpose(0, 1), labels != IGNORED_LABEL
        return views, None if kept is None else kept[None, :, None]

    def _loss(self, views: Tensor, valid: Tensor | None, count: Tensor) -> Tensor:
        raise NotImplementedError


class VICReg(_Redundancy):
    """Variance, invariance and covariance (Bardes et al. 2022). It needs no target.

        loss = invariance * mean((a - b)^2) + variance * (V(a) + V(b)) / 2
               + covariance * (C(a) + C(b))

    a and b are the head's embeddings of two views. V is the mean of `relu(1 - std)` over features.
    C is the sum of the squared off-diagonal covariances, over the number of features. With more
    views it is the mean over all pairs. `head`, `views` and `gather` are as in `NTXent`.

    >>> VICReg(head=torch.nn.Flatten())((torch.zeros(4, 2), torch.ones(4, 2)))  # 25 + 25 * 0.99
    tensor(49.7500)
    """

    scheduled = ("invariance", "variance", "covariance")

    def __init__(
        self,
        head: Head | None = None,
        *,
        invariance: float = 25.0,
        variance: float = 25.0,
        covariance: float = 1.0,
        views: int | None = None,
        channel_dim: int | None = None,
        gather: bool | int = False,
    ) -> None:
        super().__init__(head, views, channel_dim, gather)
        self.invariance = _checks.finite(invariance, "invariance")
        self.variance = _checks.finite(variance, "variance")
        self.covariance = _checks.finite(covariance, "covariance")

    def _loss(self, views: Tensor, valid: Tensor | None, count: Tensor) -> Tensor:
        # The mean squared difference over all pairs is twice the unbiased variance over the views.
        centred = _centred(views, valid)
        apart = valid_mean((views - views.mean(0)).square(), valid) * (
            2 * len(views) / (len(views) - 1)
        )
        covariances = centred.mT @ centred / (count - 1).clamp(min=1)
        narrow = (1 - (covariances.diagonal(0, 1, 2) + 1e-4).sqrt()).relu().mean() * (count > 1)
        repeated = 2 * _off_diagonal(covariances) / (len(views) * views.shape[2])
        return self.invariance * apart + self.variance * narrow + self.covariance * repeated


class BarlowTwins(_Redundancy):
    """Bring the cross-correlation of two views to the identity (Zbontar et al. 2021).

        loss = sum_i (1 - c_ii)^2 + off_diagonal * sum_{i != j} c_ij^2

    c correlates the features of the head's embeddings over the batch. With more views it is the
    mean over all pairs. It needs no target. `head`, `views` and `gather` are as in `NTXent`.

    >>> rows = torch.tensor([[-100.0], [100.0]])
    >>> BarlowTwins(head=torch.nn.Flatten())((rows, -rows))
    tensor(4.)
    """

    scheduled = ("off_diagonal",)

    def __init__(
        self,
        head: Head | None = None,
        *,
        off_diagonal: float = 0.005,
        views: int | None = None,
        channel_dim: int | None = None,
        gather: bool | int = False,
    ) -> None:
        super().__init__(head, views, channel_dim, gather)
        self.off_diagonal = _checks.finite(off_diagonal, "off_diagonal")

    def _loss(self, views: Tensor, valid: Tensor | None, count: Tensor) -> Tensor:
        if valid is None and views.shape[1] > 1:
            standard = [F.batch_norm(view, None, None, training=True) for view in views.unbind()]
        else:
            centred = _centred(views, valid)
            standard = list(centred * (valid_mean(centred.square(), valid, 1) + 1e-5).rsqrt())
        pairs = [a.T @ b for a, b in combinations(standard, 2)]
        c = (torch.stack(pairs) if pairs[1:] else pairs[0][None]) / count.clamp(min=1)
        loss = (1 - c.diagonal(0, 1, 2)).square().sum() + self.off_diagonal * _off_diagonal(c)
        return loss * (count > 1) / len(pairs)


def _off_diagonal(matrices: Tensor) -> Tensor:
    """The sum of the squares beside the diagonals."""
    return matrices.square().sum() - matrices.diagonal(0, 1, 2).square().sum()


def _centred(views: Tensor, valid: Tensor | None) -> Tensor:
    return zeroed(views - valid_mean(views, valid, 1), valid)
