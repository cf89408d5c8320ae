"""Distil where each channel is active."""

from typing import Any

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels.closed_forms import softmax_divergences
from sidegrad._kernels.rows import divergences, tempered
from sidegrad._masks import count_of, valid_mean, zeroed
from sidegrad.heads._calling import Head, Headed, check_head
from sidegrad.heads._layer import Connector
from sidegrad.objectives._matching import Matching


class ChannelWise(Matching, Headed):
    """Channel-wise distillation (Shu et al. 2021).

        loss = T^2 mean over samples and channels of KL(softmax(target / T), softmax(r(output) / T))

    Each softmax is over the valid positions of one channel. The default r is linear at each
    position, and absent if the output has the target's channels. Your own `head` keeps the output's
    layout. Each position axis is averaged down to the shorter side.

    >>> ChannelWise()(torch.ones(2, 3, 4, 4), torch.zeros(2, 3, 4, 4))
    tensor(0.)
    """

    scheduled = ("temperature",)

    def __init__(
        self,
        temperature: float = 1.0,
        head: Head | None = None,
        *,
        channel_dim: int | None = None,
        target_channel_dim: int | None = None,
    ) -> None:
        super().__init__(channel_dim, target_channel_dim)
        check_head(head, None)
        self.temperature = _checks.positive(temperature, "temperature")
        self.head = Connector() if head is None else head

    def prepare_local(self, output: Tensor, target: Any) -> None:
        maps, goal = self._both_maps(output, target)
        if isinstance(self.head, Connector):
            self.head.size_for_width(maps, goal.shape[1])

    def count_local(self, target: Any, mask: Any = None) -> Tensor | None:
        return count_of(mask, per_position=False)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        found, goal, valid = self._connected(output, target, mask, self.head)
        ours, theirs = found.flatten(2), goal.flatten(2)
        if valid is None:
            each, present = softmax_divergences(ours, theirs, self.temperature), None
        else:  # a sample with no valid position keeps them all, and is left out
            valid, dtype = valid.flatten(2), torch.promote_types(ours.dtype, torch.float32)
            present = valid.any(2, keepdim=True)
            ours, theirs = (
                zeroed(t, valid).to(dtype).where(valid | ~present, -torch.inf)
                for t in (ours, theirs)
            )
            logits, goal = (tempered(t, self.temperature, 2) for t in (ours, theirs))
            each = divergences(logits, goal, dim=2)
        loss = valid_mean(each, present) * self.temperature * self.temperature
        return self._beyond_rounding(loss, ours, theirs)

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"
