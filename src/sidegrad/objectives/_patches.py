"""Predict later patches from earlier ones."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels.drawn import drawn_products
from sidegrad._layout import WithAxes
from sidegrad._masks import valid_in, zeroed
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.precision import at_least_float32, autocast_off, for_weight
from sidegrad._torch.randomness import StoredGenerator, generator_on
from sidegrad.heads._layer import LazyLayer
from sidegrad.objectives._levels import ForLevels
from sidegrad.objectives._rounding import constant_if


class PatchInfoNCE(ForLevels, WithAxes):
    """The loss of Greedy InfoMax (Löwe et al. 2019). It needs no target.

    For k = 1..`steps`, the vector z at each position scores `<z, W_k z'>` against the vector z'
    that lies `k + skip` further along the first position axis, and against `negatives` others,
    drawn with replacement from all such z' in the batch. The loss is the cross-entropy of the true
    one, averaged over positions and then over k. With `hinge=True` it is CLAPP's (Illing et al.
    2021): `relu(1 - positive) + mean relu(1 + negative)`.
    """

    follows_autocast = True

    def __init__(
        self,
        steps: int = 5,
        negatives: int = 16,
        *,
        skip: int = 1,
        hinge: bool = False,
        channel_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.steps = _checks.count(steps, "steps")
        self.negatives = _checks.count(negatives, "negatives")
        self.skip = _checks.count(skip, "skip", least=0)
        self.hinge, self.channel_dim = hinge, channel_dim
        self.predictors = _Predictors(self.steps)
        self.draws = StoredGenerator()

    def prepare_local(self, output: Tensor, target: Any) -> None:
        maps = self._maps(output)
        if maps.ndim < 3 or maps.shape[2] <= self.steps + self.skip:
            raise ValueError(
                f"Expected more than steps + skip = {self.steps + self.skip} positions along the "
                f"first position axis, found an output of shape {tuple(output.shape)}. Lower steps "
                "or skip, or select a layer with larger maps."
            )
        self.predictors.size((self.steps * maps.shape[1], maps.shape[1]), maps)

    def forward(self, output: Tensor, target: Any = None, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        z = for_weight(self._maps(output), self.predictors.weight)
        if not len(z):
            return z.sum() + self.predictors.weight[:0].sum()
        scores, weights, valid = [], [], valid_in(z, mask)
        z, own = zeroed(z, valid), torch.arange(z[:, 0].numel(), device=z.device)[:, None]
        for k, weight in enumerate(self.predictors.weight.chunk(self.steps), start=1):
            distance = k + self.skip
            context, later = (
                rearrange(part, "sample channel ... -> (sample ...) channel")
                for part in (z[:, :, :-distance], z[:, :, distance:])
            )
            chosen = self._draw(len(later) if valid is None else 1, z, valid is not None)
            if valid is None:
                weights.append(at_least_float32(z[:0]).new_full((len(later),), 1 / len(later)))
            else:  # the draws are spread over the valid rows alone
                paired = (valid[:, :, distance:] & valid[:, :, :-distance]).flatten()
                weights.append(at_least_float32(paired.to(z.dtype)) / paired.sum().clamp(min=1))
                spread = _mixed(chosen, paired.cumsum(0)[:, None]) % paired.sum().clamp(min=1)
                chosen = paired.int().argsort(descending=True, stable=True)[spread]
            chosen = torch.cat([own[: len(later)], chosen], 1)  # the true one comes first
            predicted = at_least_float32(later @ weight.T)
            with autocast_off(z):
                scores.append(drawn_products(at_least_float32(context), predicted, chosen))
        joined = torch.cat(scores)
        if self.hinge:
            each = (1 - joined[:, 0]).relu() + (1 + joined[:, 1:]).relu().mean(1)
        else:
            each = F.cross_entropy(joined, own.new_zeros(len(joined)), reduction="none")
        has_one_pair = not self.hinge and len(joined) == 1  # which is its own negative
        return constant_if((each * torch.cat(weights)).sum() / self.steps, has_one_pair)

    @uncompiled(
        "PatchInfoNCE draws its random numbers outside compiled graphs. Use fullgraph=False."
    )
    def _draw(self, rows: int, like: Tensor, wide: bool) -> Tensor:
        generator = generator_on(like, self.draws.generator)
        shape = (rows, self.negatives)
        return torch.randint(
            2**31 if wide else rows, shape, generator=generator, device=like.device
        )

    def extra_repr(self) -> str:
        return f"steps={self.steps}, hinge={self.hinge}"


def _mixed(seeds: Tensor, ranks: Tensor) -> Tensor:
    """Random numbers that depend on a row's rank among the valid ones, and not on the padding."""
    bits = (seeds + ranks * 0x3C6EF372) % 2**31
    for _ in range(3):
        bits = (bits ^ (bits >> 15)) * 0x2C1B3C6D % 2**31
    return bits >> 4


class _Predictors(LazyLayer):
    """The W_k, stacked along the rows."""

    def __init__(self, steps: int) -> None:
        super().__init__(stream=10, bias=False)
        self.steps = steps

    def _rows_for(self, shape: tuple[int, ...]) -> int:
        return self.steps * shape[-1]
