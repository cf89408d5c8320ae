"""Class labels, for the objectives that know how many classes there are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._kernels.labels import IGNORED_LABEL, labels_beside


def one_hot(target: Any, classes: int, like: Tensor) -> Tensor:
    """One row per sample of `like`; the row of an ignored sample is zero."""
    labels = labels_beside(target, like)[:, None]
    kept = labels != IGNORED_LABEL
    zeros = torch.zeros(len(labels), classes, dtype=like.dtype, device=like.device)
    return zeros.scatter(1, labels.where(kept, 0), kept.to(like.dtype))  # checks the range


def cross_entropy(logits: Tensor, target: Any, label_smoothing: float = 0.0) -> Tensor:
    """`F.cross_entropy`, but zero where every sample is ignored."""
    labels = labels_beside(target, logits)
    total = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=label_smoothing)
    return total / (labels != IGNORED_LABEL).sum().clamp(min=1)
