"""Objectives on the activations' own statistics. They have no head."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels.closed_forms import channel_products, is_plain, sum_of_squares
from sidegrad._kernels.labels import IGNORED_LABEL, checked_labels
from sidegrad._layout import WithAxes, samples_of
from sidegrad._masks import valid_in, zeroed
from sidegrad.objectives._classes import MeanOverSamples
from sidegrad.objectives._levels import ForLevels
from sidegrad.objectives._rounding import constant_if


class ForwardForward(MeanOverSamples):
    """Raise the goodness of positive samples, and lower that of negative ones (Hinton 2022).

        logit = sum(output^2) - threshold
        loss  = mean softplus(-logit if positive else logit)

    The target holds one flag per sample: true, or above zero, for a positive one; -100 leaves the
    sample out. `threshold` defaults to the number of elements in one sample. Normalise each
    layer's input in the model.

    >>> ForwardForward()(torch.ones(2, 5), [True, False])  # log 2
    tensor(0.6931)
    """

    scheduled = ("threshold",)

    def __init__(
        self,
        threshold: float | None = None,
        *,
        channel_dim: int | None = None,
        ignore_index: int = IGNORED_LABEL,
    ) -> None:
        super().__init__(ignore_index)
        self.channel_dim = channel_dim
        self.threshold = None if threshold is None else _checks.finite(threshold, "threshold")

    def prepare_local(self, output: Tensor, target: Any) -> None:
        self._settle(output)
        checked_labels(target, samples_of(output))

    def predict(self, output: Tensor, mask: Any = None) -> Tensor:
        """Each sample's logit of being positive."""
        valid = self._valid_beside(output, mask)
        size = (
            output.shape[1:].numel() if valid is None else valid.expand_as(output).flatten(1).sum(1)
        )
        threshold = size if self.threshold is None else self.threshold
        squares = sum_of_squares(zeroed(output, valid)[..., None], list(range(1, output.ndim + 1)))
        return squares.flatten() - threshold

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        flags = self._kept(target, output, self._valid_beside(output, mask))
        kept = flags != IGNORED_LABEL
        if not (kept.is_cpu and is_plain(output) and kept.all()):
            output = zeroed(output, kept.view(-1, *[1] * (output.ndim - 1)))
        logits = self.predict(output, mask)
        losses = -F.logsigmoid(logits.where(flags > 0, -logits))
        return losses.where(kept, 0).sum() / kept.sum().clamp(min=1)


class Decorrelation(ForLevels, WithAxes):
    """The mean squared correlation between different channels, over samples and positions.

    `variance` weights a second term, `mean relu(1 - deviation)` over channels, which keeps them
    from shrinking. A constant channel correlates with nothing. It needs no target.

    >>> Decorrelation()(torch.tensor([[1.0, -2.0], [2.0, -4.0], [4.0, -8.0]]))
    tensor(1.)
    """

    scheduled = ("variance",)
    pairs_samples = False

    def __init__(self, variance: float = 0.0, *, channel_dim: int | None = None) -> None:
        super().__init__()
        self.variance, self.channel_dim = _checks.finite(variance, "variance"), channel_dim

    def prepare_local(self, output: Tensor, target: Any) -> None:
        self._maps(output)

    def forward(self, output: Tensor, target: Any = None, *, mask: Any = None) -> Tensor:
        maps = self._maps(output)
        if not maps.numel():
            return maps.sum()
        valid, channels = valid_in(maps, mask), maps.shape[1]
        products, scales = channel_products(maps, valid)
        constant = products.diagonal() == 0
        lengths = (products.diagonal() + constant).sqrt()
        same = torch.eye(channels, dtype=torch.bool, device=maps.device)
        squares = (products / lengths / lengths[:, None]).square().masked_fill(same, 0)
        loss = squares.sum() / max(channels * (channels - 1), 1)
        count = maps[:, 0].numel()
        loss = constant_if(loss, (count if valid is None else valid.sum()) <= 2)  # all are 1
        if self.variance:
            free = max(count - 1, 1) if valid is None else (valid.sum() - 1).clamp(min=1).to(maps)
            short = (1 - lengths * scales / free**0.5).relu().mean()
            loss = loss + self.variance * (short if valid is None else short * valid.any())
        return loss

    def extra_repr(self) -> str:
        return f"variance={self.variance}"
