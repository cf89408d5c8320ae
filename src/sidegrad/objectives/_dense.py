"""A label for each pixel or token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._kernels.labels import IGNORED_LABEL, as_tensor
from sidegrad._kernels.logits import mean_logit_loss
from sidegrad._layout import channels_first, refuse_transposed
from sidegrad._masks import advanced, count_of, flags_of, valid_in, valid_mean, zeroed
from sidegrad._resizing import MOST_AXES, interpolated, nearest
from sidegrad._text import describe
from sidegrad._torch.precision import at_least_float32, for_weight
from sidegrad.heads._calling import Head, Headed, check_head, run_head, split_head
from sidegrad.heads._layer import Pointwise
from sidegrad.objectives._classes import Labelled, cross_entropy, two_chances, two_logits


class DenseCrossEntropy(Labelled, Headed):
    """The mean cross-entropy over pixels or tokens. The target is (samples, *positions).

    Give `classes` for a linear head at each position, or a `head` of your own that keeps the
    output's layout. Logits of another size than the labels are interpolated to it, but those
    of tokens never are. One logit is a binary choice. With `shift=1`
    each token predicts the next one's label. A target of floats, laid out as the logits, holds
    probabilities.

    If the channels come last, and the head is an `nn.Linear` or an `nn.Sequential` that ends in
    one, the logits are never held all at once.

    >>> loss = DenseCrossEntropy(head=nn.Identity())
    >>> loss(torch.zeros(1, 2, 4, 4), torch.ones(1, 8, 8).long())  # log 2
    tensor(0.6931)
    """

    def __init__(
        self,
        classes: int | None = None,
        head: Head | None = None,
        *,
        shift: int = 0,
        ignore_index: int = IGNORED_LABEL,
        channel_dim: int | None = None,
    ) -> None:
        super().__init__(ignore_index)
        check_head(head, None)
        if (classes is None) == (head is None):
            raise ValueError("Pass either classes, for the default head, or a head of your own.")
        self.shift, self.channel_dim = _checks.count(shift, "shift", least=0), channel_dim
        self.head = Pointwise(_checks.count(classes, "classes")) if head is None else head

    def prepare_local(self, output: Tensor, target: Any) -> None:
        self._labels(self._sized(output), target, self._axis(output))

    def predict(self, output: Tensor) -> Tensor:
        """The logits, in the output's layout and size."""
        maps, axis = self._sized(output), self._axis(output)
        if isinstance(self.head, Pointwise):
            return self.head.transform(maps).movedim(1, axis)
        return run_head(self.head, output)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        maps, axis = self._sized(output), self._axis(output)
        labels, valid = self._labels(maps, target, axis), valid_in(maps, mask)
        labels = labels.to(maps.device, non_blocking=labels.is_cpu)
        output = zeroed(maps, valid).movedim(1, axis)
        soft = labels.is_floating_point()
        labels = labels.movedim(axis, 1) if soft else labels.long()[:, None]
        kept = None if soft else (labels != self.ignore_index) & (labels != IGNORED_LABEL)
        if valid is not None:
            shown = nearest(valid, labels.shape[2:])
            kept = shown if kept is None else kept & shown
        if self.shift:  # the label moves to the position that predicts it
            kept = torch.ones_like(labels[:, :1], dtype=torch.bool) if kept is None else kept
            labels, kept = labels.roll(-self.shift, 2), advanced(kept, self.shift)
            kept = kept if valid is None else kept & valid
        if soft:
            logits = self._logits(output, axis, labels, valid)
            if labels.shape[1] != logits.shape[1]:
                raise ValueError(
                    f"Expected probabilities of the {logits.shape[1]} classes, found floats of "
                    f"{describe(target)}. For class ids, pass labels.long()."
                )
            goal = two_chances(zeroed(labels, kept).to(logits.dtype))
            return valid_mean(-(two_logits(logits).log_softmax(1) * goal).sum(1, True), kept)
        assert kept is not None
        labels = labels.where(kept, IGNORED_LABEL)
        trunk, linear = split_head(self.head)
        if linear is None or axis % output.ndim != output.ndim - 1 or len(linear.weight) == 1:
            return cross_entropy(self._logits(output, axis, labels, valid), labels[:, 0])
        for layer in trunk:
            output = run_head(layer, output)
        rows = for_weight(output, linear.weight)
        if output.shape[1:-1] != labels.shape[2:]:
            logits = F.linear(rows, linear.weight, linear.bias).movedim(-1, 1)
            return cross_entropy(_at_size(logits, labels, valid, axis), labels[:, 0])
        return mean_logit_loss(rows.flatten(0, -2), linear.weight, linear.bias, labels.flatten())

    def count_local(self, target: Any, mask: Any = None) -> Tensor | None:
        """How many labels the loss is a mean over."""
        if target is None or (labels := as_tensor(target)).is_floating_point():
            return count_of(mask, per_position=True) if target is not None else None
        kept = (labels.long() != self.ignore_index) & (labels.long() != IGNORED_LABEL)
        kept = kept if kept.ndim > 2 and kept.shape[1] == 1 else kept[:, None]
        valid = torch.ones_like(kept)
        if mask is not None:
            valid = nearest(flags_of(mask).to(kept.device)[:, None], kept.shape[2:])
        return (advanced(kept & valid, self.shift) & valid).sum()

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
        return _at_size(self.predict(output).movedim(axis, 1), labels, valid, axis)

    def _labels(self, maps: Tensor, target: Any, axis: int) -> Tensor:
        labels = None if target is None else as_tensor(target)
        if labels is not None and labels.ndim == maps.ndim and not labels.is_floating_point():
            labels = labels.squeeze(1)
        if labels is not None and labels.ndim == maps.ndim - 1 and labels.is_floating_point():
            labels = labels.unsqueeze(axis)  # the chances of one logit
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


def _at_size(logits: Tensor, labels: Tensor, valid: Tensor | None, axis: int) -> Tensor:
    logits, ours, theirs = at_least_float32(logits), logits.shape[2:], labels.shape[2:]
    if ours == theirs:
        return logits
    if logits.ndim == 3 and (axis != 1 or max(ours[0], theirs[0]) % min(ours[0], theirs[0])):
        raise ValueError(
            f"Expected a label for each of the {ours[0]} tokens, found {theirs[0]}. Drop any class "
            "or virtual tokens with a function as pick, and do not shift or cut the labels."
        )
    refuse_transposed(ours, theirs)
    valid = None if valid is None else nearest(valid, ours)
    return interpolated(logits, theirs, valid)
