"""Class labels, and what the objectives that take them share."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._kernels.labels import IGNORED_LABEL, labels_beside
from sidegrad._layout import Axial
from sidegrad._masks import any_valid, flags_of
from sidegrad._torch.precision import at_least_float32
from sidegrad._torch.tracing import changing


class Labelled(Axial):
    """An objective that takes one label per sample, and leaves out those of `ignore_index`."""

    def __init__(self, ignore_index: int) -> None:
        super().__init__()
        if isinstance(ignore_index, bool) or not isinstance(ignore_index, int):
            raise TypeError(f"ignore_index must be an integer, found {ignore_index!r}.")
        self.ignore_index = ignore_index

    def _kept(self, target: Any, like: Tensor, valid: Tensor | None = None) -> Tensor:
        """The labels beside `like`, with -100 for each sample that is ignored or all padding."""
        labels = labels_beside(target, like)
        if self.ignore_index != IGNORED_LABEL:
            labels = labels.where(labels != self.ignore_index, IGNORED_LABEL)
        return (
            labels
            if (present := any_valid(valid)) is None
            else labels.where(present, IGNORED_LABEL)
        )


class MeanOverSamples(Labelled):
    def count_local(self, target: Any, mask: Any = None) -> Tensor | None:
        """How many samples the loss is a mean over."""
        if target is None:
            return None
        labels = torch.as_tensor(target)
        kept = (labels != self.ignore_index) & (labels != IGNORED_LABEL)
        kept = kept.reshape(len(kept), -1).any(1)
        if mask is not None:
            kept = kept & flags_of(mask).to(kept.device).reshape(len(kept), -1).any(1)
        return kept.sum()


def one_hot(labels: Tensor, classes: int, like: Tensor) -> Tensor:
    """One row per label, in the type of `like`; the row of an ignored sample is zero."""
    kept = labels[:, None] != IGNORED_LABEL
    zeros = torch.zeros(len(labels), classes, dtype=like.dtype, device=like.device)
    return zeros.scatter(1, labels[:, None].where(kept, 0), kept.to(like.dtype))  # checks the range


def two_logits(logits: Tensor) -> Tensor:
    """One logit stands for the second of two classes."""
    return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits


def two_chances(chances: Tensor) -> Tensor:
    return torch.cat([1 - chances, chances], 1) if chances.shape[1] == 1 else chances


def smoothed(logits: Tensor, goal: Tensor, label_smoothing: float, reduction: str) -> Tensor:
    """`F.cross_entropy`, with no new compiled graph for each `label_smoothing`."""
    if changing(label_smoothing) is None:
        return F.cross_entropy(logits, goal, reduction=reduction, label_smoothing=label_smoothing)
    sharp = F.cross_entropy(logits, goal, reduction=reduction)
    flat = F.cross_entropy(logits, goal, reduction=reduction, label_smoothing=1.0)
    return sharp + label_smoothing * (flat - sharp)


def cross_entropy(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """`F.cross_entropy`, but zero where every label is ignored."""
    logits = two_logits(logits)
    if logits.ndim > 2:  # CUDA has no deterministic form for maps
        logits, labels = logits.movedim(1, -1).flatten(0, -2), labels.flatten()
    total = smoothed(at_least_float32(logits), labels, label_smoothing, "sum")
    return total / (labels != IGNORED_LABEL).sum().clamp(min=1)
