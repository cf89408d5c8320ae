"""A label for each pixel or token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._kernels.labels import IGNORED_LABEL, as_tensor, whole_numbers
from sidegrad._kernels.logits import mean_logit_loss
from sidegrad._layout import channels_first
from sidegrad._masks import advanced, count_of, flags_of, valid_in, valid_mean, zeroed
from sidegrad._resizing import MOST_AXES, interpolated, nearest, refuse_stretched
from sidegrad._text import describe
from sidegrad._torch.copying import moved
from sidegrad._torch.precision import at_least_float32, for_weight
from sidegrad.heads._calling import Head, Headed, check_head, run_dense_head, split_head
from sidegrad.heads._layer import Pointwise
from sidegrad.objectives._classes import (
    ClassWeighted,
    Labelled,
    TakesProbabilities,
    cross_entropy,
    two_logits,
    two_probabilities,
)


class DenseCrossEntropy(Labelled, TakesProbabilities, ClassWeighted, Headed):
    """The mean cross-entropy over pixels or tokens. The target is (samples, *positions).

    Give `classes` for a linear head at each position, or a `head` of your own that keeps the
    output's layout. Logits whose size differs from the labels' by a stride are interpolated, but
    those of tokens never are. One logit is a binary choice. With `shift=1`
    each token predicts the next one's label. A target of floats, laid out as the logits, holds
    probabilities; with one channel against several classes, it holds class ids.

    With `multilabel`, the target is laid out as the logits, and each channel is a binary choice.
    The loss is the mean binary cross-entropy over channels and positions.

    `class_weights` are the `weight` of torch's cross-entropy. `dice` is the weight of an added

        Dice loss = mean over samples and classes of 1 - 2 sum(p y) / (sum(p) + sum(y))

    whose sums are over the valid positions. For a binary choice, p is that of the positive class.

    If the channels come last, and the head is an `nn.Linear` or an `nn.Sequential` that ends in
    one, the logits are never held all at once.

    >>> loss = DenseCrossEntropy(head=nn.Identity())
    >>> loss(torch.zeros(1, 2, 4, 4), torch.ones(1, 8, 8).long())  # log 2
    tensor(0.6931)
    """

    scheduled = ("dice",)

    def __init__(
        self,
        classes: int | None = None,
        head: Head | None = None,
        *,
        multilabel: bool = False,
        shift: int = 0,
        ignore_index: int = IGNORED_LABEL,
        channel_dim: int | None = None,
        dice: float = 0.0,
        class_weights: Any = None,
    ) -> None:
        super().__init__(ignore_index)
        check_head(head, None)
        if (classes is None) == (head is None):
            raise ValueError("Pass either classes, for the default head, or a head of your own.")
        self.shift, self.channel_dim = _checks.count(shift, "shift", least=0), channel_dim
        self.head = Pointwise(_checks.count(classes, "classes")) if head is None else head
        self.dice, self.pairs_samples = _checks.finite(dice, "dice"), bool(shift or dice)
        self.multilabel = multilabel
        self._set_class_weights(class_weights)

    def prepare_local(self, output: Tensor, target: Any) -> None:
        self._labels(self._sized(output), target, self._axis(output))

    def predict(self, output: Tensor, mask: Any = None) -> Tensor:
        """The logits, in the output's layout and size."""
        maps, axis = self._sized(output), self._axis(output)
        if isinstance(self.head, Pointwise):
            return self.head.transform(maps).movedim(1, axis)
        return run_dense_head(self.head, output, mask)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        maps, axis = self._sized(output), self._axis(output)
        labels = moved(self._labels(maps, target, axis), maps.device)
        soft = labels.is_floating_point()
        labels = labels.movedim(axis, 1) if soft else labels.long()[:, None]
        is_plain = not (soft or self.dice) and self.class_weights is None
        trunk, linear = split_head(self.head)
        is_last = axis % output.ndim == output.ndim - 1
        has_rows = is_plain and linear is not None and is_last and len(linear.weight) > 1
        keeps_all = mask is None and not self.shift and self.ignore_index == IGNORED_LABEL
        if is_plain and keeps_all and not has_rows:
            return cross_entropy(self._logits(output, axis, labels, None), labels[:, 0])
        kept, valid = self._labelled(labels), None
        if (
            mask is not None
            and maps.ndim > 3
            and flags_of(mask).shape[2 - maps.ndim :] == labels.shape[2:] != maps.shape[2:]
        ):
            kept = kept & valid_in(labels, mask)  # type: ignore[operator]
        elif (valid := valid_in(maps, mask)) is not None:
            output = zeroed(maps, valid).movedim(1, axis)
            kept = kept & nearest(valid, labels.shape[2:])
        if self.shift:  # the label moves to the position that predicts it
            labels, kept = labels.roll(-self.shift, 2), advanced(kept, self.shift)
            kept = kept if valid is None else kept & valid
        if not has_rows:
            return self._loss(self._logits(output, axis, labels, valid), labels, kept)
        labels = labels.where(kept, IGNORED_LABEL)
        for layer in trunk:
            output = run_dense_head(layer, output, valid)
        rows = for_weight(output, linear.weight)
        if output.shape[1:-1] != labels.shape[2:]:
            logits = F.linear(rows, linear.weight, linear.bias).movedim(-1, 1)
            return cross_entropy(_at_size(logits, labels, valid, axis), labels[:, 0])
        return mean_logit_loss(rows.flatten(0, -2), linear.weight, linear.bias, labels.flatten())

    def count_local(self, target: Any, mask: Any = None) -> Tensor | None:
        """How many labels the loss is a mean over."""
        if target is None:
            return None
        labels = as_tensor(target)
        if self.multilabel or (
            labels.is_floating_point() and labels.ndim > 2 and labels.shape[1] > 1
        ):
            return count_of(mask, per_position=True)
        labels = labels if labels.ndim > 2 and labels.shape[1] == 1 else labels[:, None]
        kept = self._labelled(labels if labels.is_floating_point() else labels.long())
        valid = torch.ones_like(kept)
        if mask is not None:
            valid = nearest(flags_of(mask).to(kept.device)[:, None], kept.shape[2:])
        kept = advanced(kept & valid, self.shift) & valid
        return self._weighted_count(labels.roll(-self.shift, 2), kept)

    def _labelled(self, labels: Tensor) -> Tensor:
        """The positions that are not void."""
        kept = labels != IGNORED_LABEL
        kept = kept if self.ignore_index == IGNORED_LABEL else kept & (labels != self.ignore_index)
        return kept if kept.shape[1] == 1 or self.multilabel else kept.all(1, keepdim=True)

    def _loss(self, logits: Tensor, labels: Tensor, kept: Tensor) -> Tensor:
        if self.multilabel:
            return self._binary_loss(logits, zeroed(labels, kept), kept)
        classes = logits.shape[1]
        weights = self._weights_for(logits, max(classes, 2))
        if labels.is_floating_point() and labels.shape[1] == 1 < classes:
            labels = whole_numbers(zeroed(labels, kept))
        if not labels.is_floating_point():
            loss = cross_entropy(logits, labels.where(kept, IGNORED_LABEL)[:, 0], weights=weights)
        elif labels.shape[1] != classes:
            raise ValueError(
                f"Expected probabilities of the {classes} classes, found floats of "
                f"{describe(labels)}. For class ids, pass labels.long()."
            )
        else:
            self._check_probabilities(zeroed(labels, kept), kept)
            terms = two_logits(logits).log_softmax(1) * two_probabilities(
                zeroed(labels, kept).to(logits)
            )
            terms = terms if weights is None else terms * weights.view(-1, *[1] * (logits.ndim - 2))
            loss = valid_mean(-terms.sum(1, True), kept)
        if not self.dice:
            return loss
        found = logits.sigmoid() if classes == 1 else logits.softmax(1)
        return loss + self.dice * _dice(found, zeroed(labels, kept), kept)

    def _binary_loss(self, logits: Tensor, labels: Tensor, kept: Tensor) -> Tensor:
        if labels.shape != logits.shape:
            raise ValueError(
                f"With multilabel=True, expected a target for each of the {logits.shape[1]} "
                f"channels, found {labels.shape[1]}."
            )
        self._check_probabilities(labels, kept)
        labels, weights = labels.to(logits), self._weights_for(logits, logits.shape[1])
        weights = None if weights is None else weights.view(-1, *[1] * (logits.ndim - 2))
        each = F.binary_cross_entropy_with_logits(logits, labels, weights, reduction="none")
        loss = valid_mean(each, kept)
        return loss + self.dice * _dice(logits.sigmoid(), labels, kept) if self.dice else loss

    def _axis(self, output: Tensor) -> int:
        axis = self._channel_dim(output)
        if axis is None and output.ndim == 3:
            parts = list(self.head.modules()) if isinstance(self.head, nn.Module) else [None]
            axis = -1 if self.shift or isinstance(parts[-1], nn.Linear) else None
        channels_first(output, axis)
        return 1 if axis is None else axis

    def _sized(self, output: Tensor) -> Tensor:
        maps = channels_first(output, self._axis(output))
        if isinstance(self.head, Pointwise):
            self.head.size((self.head.rows or 0, maps.shape[1]), maps)
        return maps

    def _logits(self, output: Tensor, axis: int, labels: Tensor, valid: Tensor | None) -> Tensor:
        return _at_size(self.predict(output, valid).movedim(axis, 1), labels, valid, axis)

    def _labels(self, maps: Tensor, target: object, axis: int) -> Tensor:
        labels = None if target is None else as_tensor(target)
        if labels is not None and self.multilabel and not labels.is_floating_point():
            labels = labels.float()
        if labels is not None and labels.ndim == maps.ndim and not labels.is_floating_point():
            labels = labels.squeeze(1)
        if labels is not None and labels.ndim == maps.ndim - 1 and labels.is_floating_point():
            labels = labels.unsqueeze(axis)  # class ids, or the probabilities of one logit
        rank = maps.ndim - 1 + (labels is not None and labels.is_floating_point())
        if labels is None or labels.ndim != rank or len(labels) != len(maps):
            raise ValueError(
                f"Expected integer labels of shape {(len(maps), *maps.shape[2:])}, one for each "
                f"position, found {describe(labels)}. Pass them as local_target, or name them in "
                "attach's target. For one label per sample, use CrossEntropy."
            )
        resized = not labels.is_floating_point() and labels.shape[1:] != maps.shape[2:]
        if self.shift and (maps.ndim != 3 or resized):
            raise ValueError(
                f"shift needs a sequence and a label for each token, found the positions "
                f"{tuple(maps.shape[2:])} and labels of {describe(labels)}. Do not shift or cut "
                "the labels yourself."
            )
        if resized and maps.ndim - 2 > MOST_AXES:
            raise ValueError(f"Expected labels of the output's size, found {describe(labels)}.")
        return labels

    def extra_repr(self) -> str:
        return f"shift={self.shift}" if self.shift else ""


def _dice(found: Tensor, labels: Tensor, kept: Tensor) -> Tensor:
    """`found` are probabilities. `labels` are zero where they are not `kept`.

    A sample with nothing kept is left out.
    """
    classes, found = found.shape[1], zeroed(found, kept)
    if not labels.is_floating_point() and classes > 1:
        ids = torch.arange(classes, device=labels.device).view(-1, *[1] * (labels.ndim - 2))
        labels = (labels == ids) & kept
    axes = tuple(range(2, found.ndim))
    found, labels, kept = (t if axes else t[..., None] for t in (found, labels, kept))
    both, wanted = (found * labels).sum(axes or 2), labels.sum(axes or 2)
    # An absent class has the loss 1, and the gradient of its division could overflow.
    sizes = (found.sum(axes or 2) + wanted).where(wanted > 0, 1)
    sizes = sizes.clamp(min=4 * torch.finfo(sizes.dtype).tiny)
    return valid_mean(1 - 2 * both / sizes, kept.flatten(2).any(2))


def _at_size(logits: Tensor, labels: Tensor, valid: Tensor | None, axis: int) -> Tensor:
    logits, ours, theirs = at_least_float32(logits), logits.shape[2:], labels.shape[2:]
    if ours == theirs:
        return logits
    refuse_stretched(ours, theirs, "labels", are_tokens=logits.ndim == 3 and axis != 1)
    valid = None if valid is None else nearest(valid, ours)
    return interpolated(logits, theirs, valid)
