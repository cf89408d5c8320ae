"""Objectives that read a class from the output."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import reduce
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels.closed_forms import sum_of_squares
from sidegrad._kernels.labels import IGNORED_LABEL, checked_labels
from sidegrad._layout import samples_of
from sidegrad._masks import any_valid, flags_of, over_positions, valid_in, valid_mean, zeroed
from sidegrad._protocol import Formula
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.copying import moved
from sidegrad._torch.precision import at_least_float32
from sidegrad._torch.randomness import private_generator, xavier_uniform
from sidegrad._torch.sizing import SIZE_FIRST, LazyModule, fill, has_no_size, unsized_buffer
from sidegrad.heads._calling import Head, Headed, PoolsFirst, check_head, size_head, through_head
from sidegrad.heads._defaults import PooledProjection
from sidegrad.heads._layer import Pointwise
from sidegrad.objectives._classes import (
    ClassWeighted,
    CountingReader,
    LabelReader,
    MeanOverSamples,
    TakesProbabilities,
    cross_entropy,
    smoothed,
    two_logits,
    two_probabilities,
)


class CrossEntropy(MeanOverSamples, TakesProbabilities, ClassWeighted, PoolsFirst):
    """A local classifier: `cross_entropy(head(output), target)`.

    Give `classes` for the default head, which pools each position axis to 3 cells and is linear.
    Or give a `head` of your own that returns (samples, classes). The target holds a class for each
    sample, or (samples, classes) probabilities. With `multilabel` it is multi-hot, and the loss is
    the binary cross-entropy. `class_weights` are the `weight` of torch's loss.

    >>> CrossEntropy(head=torch.nn.Flatten())(torch.zeros(3, 2), [0, 1, 1])  # log 2
    tensor(0.6931)
    """

    scheduled = ("label_smoothing",)

    def __init__(
        self,
        classes: int | None = None,
        head: Head | None = None,
        *,
        label_smoothing: float = 0.0,
        channel_dim: int | None = None,
        ignore_index: int = IGNORED_LABEL,
        multilabel: bool = False,
        class_weights: Any = None,
    ) -> None:
        super().__init__(ignore_index)
        check_head(head, channel_dim)
        if (classes is None) == (head is None):
            raise ValueError("Pass either classes, for the default head, or a head of your own.")
        self.label_smoothing = _checks.fraction(label_smoothing, "label_smoothing")
        self.multilabel = multilabel
        self._set_class_weights(class_weights)
        if head is None:
            head = PooledProjection(channel_dim, _checks.count(classes, "classes"))
        self.head = head

    def prepare_local(self, output: Tensor, target: Any) -> None:
        self._settle(output)
        table = self._table(target, samples_of(output))
        size_head(self.head, output)
        if table is not None and isinstance(self.head, PooledProjection):
            _check_table(table, (len(output), self.head.width))

    def predict(self, output: Tensor, mask: Any = None) -> Tensor:
        """The logits, as (samples, classes)."""
        return _class_logits(self.head, output, mask)[0]

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self._settle(output)
        table = self._table(target, samples_of(output))
        logits, valid = _class_logits(self.head, output, mask)
        weights = self._weights_for(logits, max(logits.shape[1], 1 if self.multilabel else 2))
        if table is None:
            labels = self._kept(target, logits, valid)
            return cross_entropy(logits, labels, self.label_smoothing, weights)
        _check_table(table, tuple(logits.shape))
        logits = at_least_float32(logits)
        goal, present = moved(table, logits.device), any_valid(valid)
        goal = goal if goal.is_floating_point() else goal.to(logits.dtype)
        kept = (goal != self.ignore_index) & (goal != IGNORED_LABEL)
        kept = kept if present is None else kept & present[:, None]
        kept = kept if self.multilabel else kept.all(1, keepdim=True)
        self._check_probabilities(goal := zeroed(goal, kept), kept)
        goal = goal.to(logits.dtype)
        if not self.multilabel:
            pair = two_logits(logits), two_probabilities(goal)
            losses = smoothed(*pair, self.label_smoothing, weight=weights, reduction="none")
            return valid_mean(losses, kept[:, 0])
        goal = goal + self.label_smoothing * (0.5 - goal)
        losses = F.binary_cross_entropy_with_logits(logits, goal, weights, reduction="none")
        return valid_mean(losses, kept)

    def _formula(self, output: Tensor, target: object) -> Formula | None:
        project, smoothing = self._planned_head(output), self.label_smoothing
        if project is None or self.head.width == 1 or self._table(target, len(output)) is not None:
            return None
        classes, weight = self.head.width, self.head.weight
        dtype = torch.promote_types(weight.dtype, torch.float32)
        labels = LabelReader(self.ignore_index, output.device)
        reader = CountingReader(labels, classes, dtype, self._weights_for(weight, classes))

        def loss(output: Tensor, counted: tuple[Tensor, Tensor]) -> Tensor:
            if (logits := project(output)).dtype is not dtype:
                logits = logits.to(dtype)
            return F.cross_entropy(logits, *counted, reduction="sum", label_smoothing=smoothing)

        return Formula(reader, loss)

    def count_local(self, target: Any, mask: Any = None) -> Tensor | None:
        if target is None:
            return None
        if not self.multilabel:
            return self._weighted_count(
                torch.as_tensor(target).squeeze(-1), self._counted(target, mask)
            )
        kept = torch.as_tensor(target).float() != self.ignore_index
        if mask is not None:
            present = flags_of(mask).to(kept.device).reshape(len(kept), -1)
            kept = kept & present.any(1, keepdim=True)
        return kept.sum()

    def _table(self, target: Any, samples: int) -> Tensor | None:
        """The target, if it has a value for each class. Otherwise it is checked as labels."""
        if (
            type(target) is Tensor
            and target.dtype is torch.int64
            and target.ndim == 1
            and not self.multilabel
        ):
            checked_labels(target, samples)
            return None
        nested = (
            isinstance(target, (list, tuple)) and target and isinstance(target[0], list | tuple)
        )
        if nested or (isinstance(target, np.ndarray) and target.dtype.kind in "biuf"):
            target = torch.from_numpy(np.array(target, dtype=np.asarray(target).dtype.name))
        is_binary = (
            isinstance(target, Tensor) and target.is_floating_point() and not self.multilabel
        )
        if is_binary and target.numel() == samples and getattr(self.head, "width", 1) == 1:
            return target.reshape(samples, 1)  # type: ignore[no-any-return]
        is_table = isinstance(target, Tensor) and target.ndim == 2
        if is_table and (self.multilabel or (target.is_floating_point() and target.shape[1] > 1)):
            return target  # type: ignore[no-any-return]
        if self.multilabel:
            raise ValueError(f"With multilabel=True, expected a target of ({samples}, classes).")
        if isinstance(target, Tensor) and target.shape[1:].numel() > 1:
            raise ValueError(
                f"Expected {samples} integer labels, one per row, found shape "
                f"{tuple(target.shape)}. For probabilities pass floats, for multi-hot labels "
                "multilabel=True, and for a label per pixel or token use DenseCrossEntropy."
            )
        checked_labels(target, samples)
        return None


def _class_logits(head: Head, output: Tensor, mask: Any) -> tuple[Tensor, Tensor | None]:
    logits, valid = through_head(head, output, mask)
    if logits.ndim != 2:
        raise ValueError(
            f"Expected the head to return (samples, classes), found {tuple(logits.shape)}. "
            "Pool or flatten in the head; for a label per position, use DenseCrossEntropy."
        )
    return logits, valid


def _check_table(table: Tensor, shape: tuple[int, ...]) -> None:
    if table.shape != shape:
        raise ValueError(
            f"Expected a target of {shape}, one value per class, found {tuple(table.shape)}. "
            "For class ids, pass labels.long()."
        )


class Probe(MeanOverSamples, Headed):
    """A classifier that learns from the layer, and sends it nothing.

    Give `classes` for a linear one, which reads each channel's mean over positions. Or give a
    `head` of your own that returns (samples, classes). `net.predict` gives its logits.
    """

    sends_nothing = True

    def __init__(
        self,
        classes: int | None = None,
        head: Head | None = None,
        *,
        channel_dim: int | None = None,
        ignore_index: int = IGNORED_LABEL,
    ) -> None:
        super().__init__(ignore_index)
        check_head(head, channel_dim)
        if (classes is None) == (head is None):
            raise ValueError("Pass either classes, for a linear probe, or a head of your own.")
        self.classes = None if classes is None else _checks.count(classes, "classes")
        self.channel_dim, self.head = channel_dim, Pointwise(classes) if head is None else head

    def prepare_local(self, output: Tensor, target: Any) -> None:
        self._settle(output)
        checked_labels(target, samples_of(output))
        if self.classes is not None:
            self.head.size((self.classes, self._maps(output).shape[1]), output)

    @property
    def shrink_local(self) -> Callable[[Tensor, Any], tuple[Tensor, Any]]:
        if self.classes is None:
            raise AttributeError("shrink_local")
        return self._means

    def predict(self, output: Tensor, mask: Any = None) -> Tensor:
        return self._logits(output, mask)[0]

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self._settle(output)
        logits, valid = self._logits(output, mask)
        return cross_entropy(logits, self._kept(target, output, valid))

    def _means(self, output: Tensor, mask: Any) -> tuple[Tensor, Any]:
        maps = self._maps(output)
        means = over_positions(maps, valid := valid_in(maps, mask))
        means = means.view(*means.shape, *[1] * (maps.ndim - 2))
        return means.movedim(1, self._channel_dim(output) or 1), any_valid(valid)

    def _logits(self, output: Tensor, mask: Any) -> tuple[Tensor, Tensor | None]:
        if self.classes is None:
            return _class_logits(self.head, output.detach(), mask)
        maps = self._maps(output).detach()
        self.head.size((self.classes, maps.shape[1]), maps)
        valid = valid_in(maps, mask)
        return self.head.transform(over_positions(maps, valid)), valid

    def extra_repr(self) -> str:
        return "" if self.classes is None else f"classes={self.classes}"


class ChannelCompetition(MeanOverSamples):
    """Channel-wise competition (Papachristodoulou et al. 2024). It has no head.

    The channels form `classes` equal groups, in order. A group's mean squared activation is the
    logit of its class, and the loss is their cross-entropy.

    >>> ChannelCompetition(2)(torch.ones(3, 4, 5, 5), [0, 1, 1])  # log 2
    tensor(0.6931)
    """

    def __init__(
        self, classes: int, *, channel_dim: int | None = None, ignore_index: int = IGNORED_LABEL
    ) -> None:
        super().__init__(ignore_index)
        self.classes, self.channel_dim = _checks.count(classes, "classes"), channel_dim

    def prepare_local(self, output: Tensor, target: Any) -> None:
        samples, channels = self._maps(output).shape[:2]
        checked_labels(target, samples)
        if channels % self.classes:
            raise ValueError(
                f"Expected channels that split into {self.classes} equal groups, found {channels}. "
                f"Give the layer a multiple of {self.classes} channels."
            )

    def predict(self, output: Tensor, mask: Any = None) -> Tensor:
        maps = self._maps(output)
        valid = valid_in(maps, mask)
        axes = list(range(2, maps.ndim + 1))
        squares = sum_of_squares(zeroed(maps, valid)[..., None], axes).flatten(1)
        count = (
            maps.shape[2:].numel() if valid is None else valid.flatten(1).sum(1, True).clamp(min=1)
        )
        squares = squares / count
        return reduce(squares, "sample (k channel) -> sample k", "mean", k=self.classes)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        valid = valid_in(self._maps(output), mask)
        return cross_entropy(self.predict(output, mask), self._kept(target, output, valid))

    def extra_repr(self) -> str:
        return f"classes={self.classes}"


class DRTP(MeanOverSamples, LazyModule):
    """Direct random target projection (Frenkel et al. 2021), for an isolated block.

        loss = mean_i <output_i, Y_i B>

    Y holds the one-hot labels, so each sample's gradient is its class's row of B, over the batch
    size. B is fixed and Xavier uniform, and is the buffer `projection`.
    """

    projection: Tensor
    _constant_buffers = ("projection",)

    def __init__(
        self, classes: int, *, channel_dim: int | None = None, ignore_index: int = IGNORED_LABEL
    ) -> None:
        super().__init__(ignore_index)
        self.register_buffer("projection", unsized_buffer())
        self.classes, self.channel_dim = _checks.count(classes, "classes"), channel_dim

    def prepare_local(self, output: Tensor, target: Any) -> None:
        self._settle(output)
        checked_labels(target, samples_of(output))
        self._size(output)

    def predict(self, output: Tensor, mask: Any = None) -> Tensor:
        """For each class, minus the loss that it would have."""
        self._size(output)
        rows = zeroed(output, self._valid_beside(output, mask)).flatten(1)
        return -(rows @ self.projection.to(output.dtype).T)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        if mask is not None and flags_of(mask).ndim > 1:
            raise ValueError(
                "DRTP's random matrix has a column for each position, so the amount of padding "
                "would change its gradient. Select a pooled layer, or pass mask=False if every "
                "batch has one length."
            )
        valid = self._valid_beside(output, mask)
        labels = self._kept(target, output, valid)
        kept = labels != IGNORED_LABEL
        rows = F.embedding_bag(  # picks each class's row and zeroes the ignored ones, in one pass
            labels.where(kept, 0)[:, None],
            self.projection.to(output.dtype),
            mode="sum",
            per_sample_weights=kept[:, None].to(output.dtype),
        )
        return zeroed(output, valid).flatten().dot(rows.flatten()) / kept.sum().clamp(min=1)

    def _size(self, output: Tensor) -> None:
        shape = (self.classes, output.shape[1:].numel())
        if has_no_size(self.projection):
            self._draw(shape, output)
        elif self.projection.shape != shape:
            raise ValueError(
                f"DRTP was sized for {self.projection.shape[1]} features, found {shape[1]} in an "
                f"output of shape {tuple(output.shape)}. Use one objective for each shape."
            )

    @uncompiled(SIZE_FIRST)
    def _draw(self, shape: tuple[int, int], like: Tensor) -> None:
        fill(self.projection, xavier_uniform(shape, private_generator(purpose=6)), like)

    def _rows_for(self, shape: tuple[int, ...]) -> int:
        return self.classes

    def extra_repr(self) -> str:
        return f"classes={self.classes}"
