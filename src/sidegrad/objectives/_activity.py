"""Objectives on the activations' own statistics. They have no head."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._kernels.labels import IGNORED_LABEL, checked_labels, labels_beside
from sidegrad._kernels.rows import unit_rows
from sidegrad.objectives._layout import channels_first, samples_of


class ForwardForward(nn.Module):
    """Raise the goodness of positive samples, and lower that of negative ones (Hinton 2022).

        logit = sum(output^2) - threshold
        loss  = mean softplus(-logit if positive else logit)

    The target holds one flag per sample: true, or above zero, for a positive one; -100 leaves the
    sample out. `threshold` defaults to the number of elements in one sample. Normalise each
    layer's input in the model.

    >>> ForwardForward()(torch.ones(2, 5), [True, False])  # log 2
    tensor(0.6931)
    """

    _settings = ("threshold",)

    def __init__(self, threshold: float | None = None) -> None:
        super().__init__()
        self.threshold = None if threshold is None else _checks.finite(threshold, "threshold")

    def prepare_local(self, output: Tensor, target: Any) -> None:
        checked_labels(target, samples_of(output))

    def forward(self, output: Tensor, target: Any) -> Tensor:
        self.prepare_local(output, target)
        flags = labels_beside(target, output)
        kept = flags != IGNORED_LABEL
        rows = output.flatten(1).where(kept[:, None], 0)
        threshold = rows.shape[1] if self.threshold is None else self.threshold
        logits = rows.square().sum(1) - threshold
        losses = -F.logsigmoid(logits.where(flags > 0, -logits))
        return losses.where(kept, 0).sum() / kept.sum().clamp(min=1)


class Decorrelation(nn.Module):
    """The mean squared correlation between different channels, over samples and positions.

    `variance` weights a second term, `mean relu(1 - deviation)` over channels, which keeps them
    from shrinking. A constant channel correlates with nothing. It needs no target.

    >>> Decorrelation()(torch.tensor([[1.0, -2.0], [2.0, -4.0], [4.0, -8.0]]))
    tensor(1.)
    """

    _settings = ("variance",)

    def __init__(self, variance: float = 0.0, *, channel_dim: int | None = None) -> None:
        super().__init__()
        self.variance, self.channel_dim = _checks.finite(variance, "variance"), channel_dim

    def prepare_local(self, output: Tensor, target: Any) -> None:
        channels_first(output, self.channel_dim)

    def forward(self, output: Tensor, target: Any = None) -> Tensor:
        maps = channels_first(output, self.channel_dim)
        if not maps.numel():
            return maps.sum()
        rows = rearrange(maps, "sample channel ... -> channel (sample ...)")
        rows = rows - rows[:, :1].detach()  # makes a constant channel exactly zero
        rows = rows - rows.mean(1, keepdim=True)
        units, channels = unit_rows(rows), len(rows)
        same = torch.eye(channels, dtype=torch.bool, device=rows.device)
        squares = (units @ units.T).square().masked_fill(same, 0)
        loss = squares.sum() / max(channels * (channels - 1), 1)
        if self.variance:
            deviations = (rows * units).sum(1) / max(rows.shape[1] - 1, 1) ** 0.5
            loss = loss + self.variance * (1 - deviations).relu().mean()
        return loss

    def extra_repr(self) -> str:
        return f"variance={self.variance}"
