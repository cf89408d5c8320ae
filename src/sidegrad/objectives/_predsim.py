"""predsim: match the similarities between samples, and predict their classes."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels.closed_forms import squared_deviations
from sidegrad._kernels.labels import IGNORED_LABEL, checked_labels
from sidegrad._kernels.rows import unit_rows
from sidegrad._layout import channels_first
from sidegrad._masks import any_valid, valid_in, valid_mean, zeroed
from sidegrad._resizing import pooled
from sidegrad._torch.precision import at_least_float32, autocast_off
from sidegrad.heads._layer import LazyLayer, head_maps
from sidegrad.objectives._classes import Labelled, cross_entropy, one_hot
from sidegrad.objectives._rounding import constant_if

_MOST_POOLED_FEATURES = 4096
_MOST_PAIRED = 256


class PredSim(Labelled):
    """The local losses of Nøkland and Eidnes (2019).

        sim  = mean((S(g(output)) - S(Y))^2)
        pred = cross_entropy(linear(avgpool(output)), target)

    S is the matrix of correlations between samples, Y holds the one-hot labels, and g is a square
    linear map or a conv with kernels of 3. `mode` chooses the loss: "predsim" is
    `beta * sim + (1 - beta) * pred`; "sim" and "pred" are one term; "unsupervised" is sim with the
    module's input in place of Y, and needs neither `classes` nor a target.
    """

    follows_autocast = True
    scheduled = ("beta",)

    def __init__(
        self,
        classes: int | None = None,
        mode: Literal["predsim", "sim", "pred", "unsupervised"] = "predsim",
        *,
        beta: float = 0.99,
        channel_dim: int | None = None,
        ignore_index: int = IGNORED_LABEL,
    ) -> None:
        super().__init__(ignore_index)
        self.mode = _checks.one_of(mode, ("predsim", "sim", "pred", "unsupervised"), "mode")
        self.classes = 0 if mode == "unsupervised" else _checks.count(classes, "classes")
        self.beta, self.channel_dim = _checks.fraction(beta, "beta"), channel_dim
        self.transform = None if mode == "pred" else LazyLayer(7, bias=False)
        self.classifier = LazyLayer(0, self.classes, constant=0) if "pred" in mode else None
        self.declines = () if mode == "unsupervised" else ("layer_input",)

    def prepare_local(self, output: Tensor, target: Any) -> None:
        if self.classes:
            checked_labels(target, len(head_maps(output, self._channel_dim(output))))
        self._sized(output)

    @property
    def predict(self) -> Callable[..., Tensor]:
        """Maps an output to the logits. Only the modes with a classifier have this."""
        if self.classifier is None:
            raise AttributeError("predict")
        return self._predict

    def forward(
        self,
        output: Tensor,
        target: Any = None,
        *,
        layer_input: Tensor | None = None,
        mask: Any = None,
    ) -> Tensor:
        self.prepare_local(output, target)
        maps = self._maps(output)
        valid, losses = valid_in(maps, mask), []
        labels = self._kept(target, maps, valid) if self.classes else None
        if self.transform is not None:
            found = at_least_float32(self.transform.transform(zeroed(maps, valid)))
            with autocast_off(found):
                found = _standardised(found, valid)
                sim = self._sim(found, labels, layer_input, mask, any_valid(valid), output)
            # A sample correlates fully with itself, and so do any two pairs of numbers.
            present = any_valid(valid) if labels is None else labels != IGNORED_LABEL
            count = len(found) if present is None else present.sum()
            losses.append(constant_if(sim, True if found.shape[1] <= 2 else count <= 1))
        if self.classifier is not None and labels is not None:
            losses.append(cross_entropy(self._predict(output, mask), labels))
        if len(losses) == 1:
            return losses[0]
        return losses[1] + self.beta * (losses[0] - losses[1])

    @property
    def is_settled(self) -> bool:
        has_input = self._has_tracked("raw_input")
        return super().is_settled and (has_input or self.mode != "unsupervised")

    def _sized(self, output: Tensor) -> Tensor:
        maps = head_maps(output, self._channel_dim(output))
        if self.transform is not None:
            self.transform.size_for(maps, maps.shape[1])
        if self.classifier is not None:
            features = maps.shape[1] * torch.Size(_grid(maps)).numel()
            self.classifier.size((self.classes, features), maps)
        return maps

    def _predict(self, output: Tensor, mask: Any = None) -> Tensor:
        maps = self._sized(output)
        assert self.classifier is not None
        return self.classifier.transform(pooled(maps, _grid(maps), valid_in(maps, mask)))

    def _sim(
        self,
        found: Tensor,
        labels: Tensor | None,
        layer_input: Tensor | None,
        mask: Any,
        present: Tensor | None,
        output: Tensor,
    ) -> Tensor:
        if labels is not None:
            table = one_hot(labels, self.classes, found)
            kept, share = table.sum(1, keepdim=True), 1 / self.classes
            wanted = table.sub(kept, alpha=share) / ((1 - share) ** 0.5 or 1)  # standardised
            errors = _gram_distance(found * kept, wanted)
            return errors / kept.sum().square().clamp(min=1)
        layer_input = None if layer_input is None else self.arrange_local(layer_input, "raw_input")
        if layer_input is None or len(layer_input) != len(found):
            raise ValueError(
                f"Unsupervised predsim needs the module's input, with {len(found)} samples on its "
                "first axis, as layer_input. Attach it to a module that takes the batch first."
            )
        axis, is_alike = self._channel_dim(output), layer_input.ndim == output.ndim
        stated = self.channel_dim if layer_input.ndim > 2 else None
        found_dim = self._found(layer_input, "input", stated, "channel_dim")
        before = channels_first(layer_input, axis if found_dim is None and is_alike else found_dim)
        errors = _gram_distance(
            found, _standardised(before.to(found.dtype), valid_in(before, mask))
        )
        return errors / (max(len(found), 1) if present is None else present.sum().clamp(min=1)) ** 2

    def extra_repr(self) -> str:
        return repr(self.mode)


def _gram_distance(a: Tensor, b: Tensor) -> Tensor:
    """sum((a a^T - b b^T)^2). A large batch takes the products over samples, which stay small."""
    if len(a) <= max(_MOST_PAIRED, a.shape[1] + b.shape[1]):
        return F.mse_loss(a @ a.T, b @ b.T, reduction="sum")
    return (a.T @ a).square().sum() - 2 * (a.T @ b).square().sum() + (b.T @ b).square().sum()


def _standardised(maps: Tensor, valid: Tensor | None = None) -> Tensor:
    """Rows whose products are Pearson correlations. A map gives each channel's deviation."""
    if len(maps) and maps.ndim > 2 and maps.shape[1] > 3 and maps.shape[2] > 1:
        flat = maps.flatten(2)  # a factor for each sample is lost in the correlation anyway
        if valid is None:
            variances = squared_deviations(flat, 2)[..., 0]
        else:
            valid, flat = valid.flatten(2), zeroed(maps, valid).flatten(2)
            variances = valid_mean((flat - valid_mean(flat, valid, 2)).square(), valid, 2)[..., 0]
        constant = variances == 0  # where the root has no derivative
        maps, valid = (variances + constant).sqrt().masked_fill(constant, 0), None
    rows, valid = maps.flatten(1), None if valid is None else valid.expand_as(maps).flatten(1)
    rows = at_least_float32(rows)
    if valid is not None or not len(rows):
        return unit_rows(zeroed(rows - valid_mean(rows, valid, 1), valid))
    # The same in a third of the operators. Rows that span [0, 1] leave eps without effect.
    low, high = rows.detach().aminmax(dim=1, keepdim=True)
    rows = (rows - low) / (high - low).masked_fill_(high == low, torch.inf)
    return F.layer_norm(rows, rows.shape[1:], eps=1e-20).mul(rows.shape[1] ** -0.5)


def _grid(maps: Tensor) -> list[int]:
    """Halve the longest position axis until the classifier's input is small enough."""
    grid = list(maps.shape[2:])
    while maps.shape[1] * torch.Size(grid).numel() > _MOST_POOLED_FEATURES and max([1, *grid]) > 1:
        grid[grid.index(max(grid))] //= 2
    return grid
