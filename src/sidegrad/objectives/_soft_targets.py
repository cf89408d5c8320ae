"""The objective whose target is a teacher's logits."""

from typing import Any

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels.closed_forms import binary_divergences, softmax_divergences
from sidegrad._kernels.labels import IGNORED_LABEL
from sidegrad._kernels.logits import mean_logit_loss
from sidegrad._layout import Grid
from sidegrad._masks import advanced, any_valid, count_of, flags_of, valid_mean, zeroed
from sidegrad._torch.precision import for_weight
from sidegrad._torch.sizing import has_no_size
from sidegrad.heads._calling import (
    Head,
    Headed,
    check_head,
    run_dense_head,
    split_head,
    through_head,
)
from sidegrad.heads._defaults import Logits
from sidegrad.objectives._matching import Matching
from sidegrad.objectives._rounding import constant_if


class SoftTargets(Matching, Headed):
    """Distil the target's logits into a head on this layer (Hinton et al. 2015).

        loss = T^2 KL(softmax(target / T), softmax(head(output) / T))

    The mean is over samples, or over valid positions if the target has them. An output that has
    the target's axes and classes is taken for logits, and gets no head. Otherwise the default head
    is that of `CrossEntropy`, or linear at each position; the model's own logits never get one.
    One logit is a binary choice. With `multilabel`, so is each of several, and the mean is over
    them too. With `shift=1`, a token counts if the mask holds the next one, which it predicts.
    Logits of tokens are taken a few at a time. The options for tokens are those of `Hint`.

    >>> SoftTargets()(torch.ones(2, 3), torch.zeros(2, 3))
    tensor(0.)
    """

    scheduled = ("temperature",)
    mask_is_padding = False  # then no token in the padding predicts the first real one

    def __init__(
        self,
        temperature: float = 4.0,
        head: Head | None = None,
        *,
        multilabel: bool = False,
        shift: int = 0,
        channel_dim: int | None = None,
        target_channel_dim: int | None = None,
        grid: Grid = None,
        target_grid: Grid = None,
        prefix_tokens: int = 0,
        target_prefix_tokens: int = 0,
    ) -> None:
        prefixes = prefix_tokens, target_prefix_tokens
        super().__init__(channel_dim, target_channel_dim, (grid, target_grid), prefixes)
        check_head(head, None)
        self.temperature = _checks.positive(temperature, "temperature")
        self.shift = _checks.count(shift, "shift", least=0)
        self.multilabel = multilabel
        self.head = Logits() if head is None else head

    def prepare_local(self, output: Tensor, target: Any) -> None:
        dense = self._target(output, target).ndim > 2
        self._note(dense)
        self._settle(output)
        if self.shift and (output.ndim != 3 or not dense):
            raise ValueError(
                f"shift needs logits for each token, found {tuple(target.shape)}. For logits of "
                "whole samples, pass shift=0."
            )
        if dense or isinstance(self.head, Logits):
            goal, maps = self._goal(output, target), self._tokens(output, None)[0]
        if isinstance(self.head, Logits):
            if dense:
                maps, goal = self._on_one_grid(maps, goal)
            self.head.size_for_target(maps, goal)

    def predict(self, output: Tensor, mask: Any = None) -> Tensor:
        """The head's logits."""
        if isinstance(self.head, Logits):
            logits = self.head.logits(self._maps(output), mask)
            return logits.movedim(1, self._channel_dim(output) or 1) if logits.ndim > 2 else logits
        if self._per_position:
            return run_dense_head(self.head, output, mask)
        return through_head(self.head, output, mask)[0]

    def count_local(self, target: Any, mask: Any = None) -> Tensor | None:
        if mask is None or not self.shift:
            return super().count_local(target, mask)
        return count_of(self._predicting(flags_of(mask)[:, None, self.prefix_tokens :]), True)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        weight = bias = None
        if target.ndim > 2:
            rows, weight, bias, goal, kept = self._dense(output, target, mask)
        else:
            if isinstance(self.head, Logits):
                maps, valid = self._tokens(output, mask)
                rows = self.head.logits(maps, valid)
            else:
                rows, valid = through_head(self.head, output, mask)
            goal, kept = self._goal(output, target), any_valid(valid)
        if (rows.shape[1:] if weight is None else weight.shape[:1]) != goal.shape[1:]:
            raise ValueError(
                f"Expected the head to return logits like the target's {tuple(target.shape)}, "
                f"found {tuple(rows.shape[1:] if weight is None else weight.shape[:1])} for each. "
                "Change the head's number of outputs, or pass no head."
            )
        kept = None if kept is None else kept.flatten()
        is_binary = self.multilabel or goal.shape[1] == 1
        if is_binary and weight is not None:
            rows, weight = torch.nn.functional.linear(rows, weight, bias), None
        loss = self._divergence(rows, weight, bias, goal, kept, is_binary)
        if self.has_share and weight is None:
            flags = None if kept is None else kept[:, None]
            loss = self._beyond_rounding(loss, zeroed(rows, flags), zeroed(goal, flags))
        elif self.has_share:  # the logits were never held
            loss = constant_if(loss, loss.abs() <= torch.finfo(loss.dtype).eps)
        return loss * (self.temperature * self.temperature)

    def _divergence(
        self,
        rows: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        goal: Tensor,
        kept: Tensor | None,
        is_binary: bool,
    ) -> Tensor:
        if is_binary:
            flags = None if kept is None else kept[:, None]
            each = binary_divergences(zeroed(rows, flags), zeroed(goal, flags), self.temperature)
            return valid_mean(each, flags)
        if kept is None and not self._per_position:
            return valid_mean(softmax_divergences(rows, goal, self.temperature), None)
        labels = torch.zeros(len(goal), dtype=torch.int64, device=goal.device)
        labels = labels if kept is None else labels.where(kept, IGNORED_LABEL)
        return mean_logit_loss(rows, weight, bias, labels, goal, self.temperature)

    def _dense(self, output: Tensor, target: Tensor, mask: Any) -> tuple[Any, ...]:
        """A row for each position, any linear map that is left, the target's rows, and flags."""
        goal, (maps, valid) = self._goal(output, target), self._tokens(output, mask)
        if self.shift:
            valid = torch.ones_like(maps[:, :1], dtype=torch.bool) if valid is None else valid
            valid = self._predicting(valid)
        linear: Any = None
        if not isinstance(self.head, Logits):
            axis = self._channel_dim(output) or 1
            is_last = axis % output.ndim == output.ndim - 1
            trunk, linear = split_head(self.head) if is_last else ([self.head], None)
            if trunk and not all(type(layer) is torch.nn.Identity for layer in trunk):
                maps = zeroed(maps, valid).movedim(1, axis)
                for layer in trunk:
                    maps = run_dense_head(layer, maps, valid)
                maps = maps.movedim(axis, 1)
        elif not has_no_size(self.head.weight) and self.head.weight.numel():
            linear = self.head
        maps, goal, valid = self._aligned(maps, goal, valid)
        rows, goal = (tensor.movedim(1, -1).flatten(0, -2) for tensor in (maps, goal))
        if linear is None:
            return rows, None, None, goal, valid
        return for_weight(rows, linear.weight), linear.weight, linear.bias, goal, valid

    def _predicting(self, valid: Tensor) -> Tensor:
        kept = advanced(valid, self.shift)
        return kept & valid if self.mask_is_padding else kept

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"
