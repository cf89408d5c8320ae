"""A label for each pixel or token."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._kernels.labels import IGNORED_LABEL, as_tensor
from sidegrad._kernels.logits import linear_cross_entropy
from sidegrad._layout import FollowsAxes, channels_first
from sidegrad._masks import valid_in, valid_mean, zeroed
from sidegrad._resizing import MOST_AXES, interpolated, nearest
from sidegrad._text import describe
from sidegrad._torch.precision import at_least_float32, autocast_dtype, for_weight, type_for
from sidegrad._torch.private import is_observed
from sidegrad.heads._calling import Head, Headed, check_head, run_head
from sidegrad.heads._layer import Pointwise
from sidegrad.objectives._classes import Labelled, cross_entropy


class DenseCrossEntropy(Labelled, Headed, FollowsAxes):
    """The mean cross-entropy over pixels or tokens. The target is (samples, *positions).

    Give `classes` for a linear head at each position, or a `head` of your own that keeps the
    output's layout. Logits of another size than the labels are interpolated to it. With `shift=1`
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
        self._labels(self._sized(output), target)

    def predict(self, output: Tensor) -> Tensor:
        """The logits, in the output's layout and size."""
        maps, axis = self._sized(output), self._axis(output)
        if isinstance(self.head, Pointwise):
            return self.head.transform(maps).movedim(1, axis)
        return run_head(self.head, output)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        maps, axis = self._sized(output), self._axis(output)
        labels, valid = self._labels(maps, target), valid_in(maps, mask)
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
            labels, kept = labels.roll(-self.shift, 2), _advanced(kept, self.shift)
            kept = kept if valid is None else kept & valid
        if soft:
            logits = self._logits(output, labels, valid)
            goal = zeroed(labels, kept).to(logits.dtype)
            return valid_mean(F.cross_entropy(logits, goal, reduction="none")[:, None], kept)
        assert kept is not None
        labels = labels.where(kept, IGNORED_LABEL)
        *trunk, last = self.head if _is_plain(self.head, nn.Sequential) else [self.head]  # type: ignore[misc]
        linear: Any = last if _is_plain(last, nn.Linear) or isinstance(last, Pointwise) else None
        if linear is None or axis % output.ndim != output.ndim - 1:
            return cross_entropy(self._logits(output, labels, valid), labels[:, 0])
        output = output if autocast_dtype(output) or not trunk else type_for(self.head, output)
        for layer in trunk:
            output = layer(output)
        if output.shape[1:-1] != labels.shape[2:]:
            logits = F.linear(
                for_weight(output, linear.weight), linear.weight, linear.bias
            ).movedim(-1, 1)
            return cross_entropy(_at_size(logits, labels, valid), labels[:, 0])
        rows = for_weight(output.flatten(0, -2), linear.weight)
        return linear_cross_entropy(rows, linear.weight, linear.bias, labels.flatten())

    def count_local(self, target: Any, mask: Any = None) -> Tensor | None:
        """How many labels the loss is a mean over."""
        if target is None or (labels := as_tensor(target)).is_floating_point():
            return None
        kept = (labels.long() != self.ignore_index) & (labels.long() != IGNORED_LABEL)
        kept = kept if kept.ndim > 2 and kept.shape[1] == 1 else kept[:, None]
        valid = torch.ones_like(kept)
        if mask is not None:
            valid = nearest(as_tensor(mask).to(kept.device)[:, None] != 0, kept.shape[2:])
        return (_advanced(kept & valid, self.shift) & valid).sum()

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

    def _logits(self, output: Tensor, labels: Tensor, valid: Tensor | None) -> Tensor:
        logits = self.predict(output).movedim(self._axis(output), 1)
        return _at_size(logits, labels, valid)

    def _labels(self, maps: Tensor, target: Any) -> Tensor:
        labels = None if target is None else as_tensor(target)
        if labels is not None and labels.ndim == maps.ndim and not labels.is_floating_point():
            labels = labels.squeeze(1)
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


def _at_size(logits: Tensor, labels: Tensor, valid: Tensor | None) -> Tensor:
    logits = at_least_float32(logits)
    if logits.shape[2:] == labels.shape[2:]:
        return logits
    valid = None if valid is None else nearest(valid, logits.shape[2:])
    return interpolated(logits, labels.shape[2:], valid)


def _advanced(flags: Tensor, shift: int) -> Tensor:
    """Each position gets the flag of the one `shift` further on."""
    if not shift:
        return flags
    return torch.cat([flags[:, :, shift:], torch.zeros_like(flags[:, :, :shift])], 2)


def _is_plain(module: Any, kind: type[nn.Module]) -> bool:
    """Whether calling `module` does just what `kind` does, with no hook or feedback rule."""
    same = isinstance(module, kind) and type(module).forward is kind.forward
    return same and not is_observed(module)
