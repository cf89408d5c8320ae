"""Class labels, and what the objectives that take them share."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sidegrad._kernels.labels import IGNORED_LABEL, as_tensor, labels_beside
from sidegrad._layout import WithAxes
from sidegrad._masks import any_valid, flags_of
from sidegrad._resizing import must_repeat
from sidegrad._torch.capture import is_capturing
from sidegrad._torch.compiling import changing
from sidegrad._torch.copying import moved
from sidegrad._torch.modules import remember
from sidegrad._torch.precision import at_least_float32
from sidegrad._torch.private import check
from sidegrad.objectives._levels import ForLevels

_NO_PROBABILITIES = (
    "Expected the target's probabilities to lie within [0, 1] and, unless multilabel=True, to sum "
    "to one over the classes. If each class is a choice of its own, pass multilabel=True. Divide a "
    "mask of 0 and 255 by 255. Mark what has no label with ignore_index, and not with zeros."
)


class Labelled(ForLevels, WithAxes):
    """An objective that takes one label per sample, and leaves out those of `ignore_index`."""

    def __init__(self, ignore_index: int) -> None:
        super().__init__()
        if isinstance(ignore_index, bool) or not isinstance(ignore_index, int):
            raise TypeError(f"ignore_index must be an integer, found {ignore_index!r}.")
        self.ignore_index = ignore_index

    def _kept(self, target: object, like: Tensor, valid: Tensor | None = None) -> Tensor:
        """The labels beside `like`, with -100 for each sample that is ignored or all padding."""
        labels = ignoring(self.ignore_index, labels_beside(target, like))
        return (
            labels
            if (present := any_valid(valid)) is None
            else labels.where(present, IGNORED_LABEL)
        )


def ignoring(ignore_index: int, labels: Tensor) -> Tensor:
    if ignore_index == IGNORED_LABEL:
        return labels
    return labels.where(labels != ignore_index, IGNORED_LABEL)


class LabelReader(NamedTuple):
    """Gives checked labels in the form of `Labelled._kept`."""

    ignore_index: int
    device: torch.device

    def read(self, target: Tensor) -> Tensor:
        return ignoring(self.ignore_index, moved(target.flatten(), self.device, torch.int64))


class CountingReader(NamedTuple):
    """Gives those labels, and the weights that make their summed cross-entropy a mean."""

    labels: LabelReader
    classes: int
    dtype: torch.dtype
    class_weights: Tensor | None

    def read(self, target: Tensor) -> tuple[Tensor, Tensor]:
        labels = self.labels.read(target)
        return labels, weights_of_mean(labels, self.classes, self.dtype, self.class_weights)


class MeanOverSamples(Labelled):
    def count_local(self, target: Any, mask: Any = None) -> Tensor | None:
        """How many samples the loss is a mean over."""
        return None if target is None else self._counted(target, mask).sum()

    def _counted(self, target: object, mask: Any) -> Tensor:
        labels = torch.as_tensor(target)
        kept = (labels != self.ignore_index) & (labels != IGNORED_LABEL)
        kept = kept.reshape(len(kept), -1).any(1)
        if mask is not None:
            kept = kept & flags_of(mask).to(kept.device).reshape(len(kept), -1).any(1)
        return kept


def one_hot(labels: Tensor, classes: int, like: Tensor) -> Tensor:
    """One row per label, in the type of `like`; the row of an ignored sample is zero."""
    kept = labels[:, None] != IGNORED_LABEL
    zeros = torch.zeros(len(labels), classes, dtype=like.dtype, device=like.device)
    return zeros.scatter(1, labels[:, None].where(kept, 0), kept.to(like.dtype))  # checks the range


def two_logits(logits: Tensor) -> Tensor:
    """Treat one logit as that of the second of two classes."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def two_probabilities(probabilities: Tensor) -> Tensor:
    return (
        torch.cat([1 - probabilities, probabilities], 1)
        if probabilities.shape[1] == 1
        else probabilities
    )


class TakesProbabilities:
    """For an objective whose target may hold probabilities."""

    multilabel: bool
    _has_checked = False  # after that, a device asserts, and the host does not wait for it

    def _check_probabilities(self, goal: Tensor, kept: Tensor) -> None:
        """`goal` has its classes on axis 1, and is zero where it is not `kept`."""
        slack = 1e-3 + (2 * torch.finfo(goal.dtype).eps if goal.is_floating_point() else 0)
        goal = at_least_float32(goal.detach())
        holds = ((goal >= -slack) & (goal <= 1 + slack)).all()
        if not self.multilabel and goal.shape[1] > 1:
            holds = holds & (((goal.sum(1, keepdim=True) - 1).abs() <= slack) | ~kept).all()
        check(holds, _NO_PROBABILITIES, may_wait=not (self._has_checked or is_capturing(goal)))
        if not self._has_checked:
            remember(self, "_has_checked", True)


class ClassWeighted(nn.Module):
    """For an objective with the option `class_weights`. They follow `to`, and are not stored."""

    class_weights: Tensor | None
    _constant_buffers = ("class_weights",)

    def _set_class_weights(self, weights: object) -> None:
        if weights is not None:
            has_type = isinstance(weights, Tensor) and weights.is_floating_point()
            weights = as_tensor(weights).detach().clone()
            weights = weights if has_type else weights.to(torch.get_default_dtype())
            if weights.ndim != 1 or not (weights.isfinite().all() and (weights >= 0).all()):
                raise ValueError(
                    "Expected class_weights as one finite number for each class, none below zero, "
                    f"found {weights.tolist()}."
                )
        self.register_buffer("class_weights", weights, persistent=False)

    def _weights_for(self, logits: Tensor, classes: int) -> Tensor | None:
        if (weights := self.class_weights) is None:
            return None
        if len(weights) != classes:
            raise ValueError(
                f"Expected class_weights for {classes} classes, found {len(weights)}. One logit "
                "stands for two classes."
            )
        return moved(weights, logits.device, torch.promote_types(logits.dtype, torch.float32))

    def _weighted_count(self, labels: Tensor, kept: Tensor) -> Tensor:
        if self.class_weights is None or labels.shape != kept.shape or labels.is_floating_point():
            return kept.sum()
        return (self.class_weights.to(labels.device)[labels.long().where(kept, 0)] * kept).sum()


def smoothed(logits: Tensor, goal: Tensor, label_smoothing: float, **options: Any) -> Tensor:
    """`F.cross_entropy`, with no new compiled graph for each `label_smoothing`."""
    if changing(label_smoothing) is None:
        return F.cross_entropy(logits, goal, label_smoothing=label_smoothing, **options)
    sharp, flat = (F.cross_entropy(logits, goal, label_smoothing=s, **options) for s in (0.0, 1.0))
    return sharp + label_smoothing * (flat - sharp)


def cross_entropy(
    logits: Tensor, labels: Tensor, label_smoothing: float = 0.0, weights: Tensor | None = None
) -> Tensor:
    """`F.cross_entropy`, but zero where every label is ignored."""
    logits = at_least_float32(two_logits(logits))
    # torch copies channels-last logits, which pays only on a CPU, for too few classes to vectorise.
    as_rows = logits.stride(1) == 1 and (logits.shape[1] >= 16 or not logits.is_cpu)
    if logits.ndim > 2 and (as_rows or must_repeat(logits)):
        logits, labels = logits.movedim(1, -1).flatten(0, -2), labels.flatten()
    weights = weights_of_mean(labels, logits.shape[1], logits.dtype, weights)
    if logits.ndim == 2 and not logits.is_cpu:  # CUDA would add the rows up in one thread block
        return smoothed(logits, labels, label_smoothing, weight=weights, reduction="none").sum()
    return smoothed(logits, labels, label_smoothing, weight=weights, reduction="sum")


def weights_of_mean(
    labels: Tensor, classes: int, dtype: torch.dtype, weights: Tensor | None
) -> Tensor:
    """Class weights with which a sum is the mean, and is zero where every label is ignored."""
    kept = labels != IGNORED_LABEL
    if weights is None:
        return kept.sum().clamp(min=1).to(dtype).expand(classes).reciprocal()
    count = (weights[labels.where(kept, 0)] * kept).sum()
    return (weights / count.where(count > 0, 1)).to(dtype)
