"""The forward and the gradients of linear and conv layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Size = int | Sequence[int]
Functions = tuple[Callable[..., Tensor], ...]

_CONVS: Functions = F.conv1d, F.conv2d, F.conv3d
_TRANSPOSES: Functions = F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d
_backward = torch.ops.aten.convolution_backward.default


def per_axis(size: Any, rank: int) -> list[int]:
    sizes = list(size) if isinstance(size, (list, tuple)) else [size]
    return sizes * rank if len(sizes) == 1 else sizes


class LinearOp:
    """`grads` gives the input's gradient from `g`, and those of weight and bias from `both`."""

    forward = staticmethod(F.linear)

    def grads(
        self, g: Tensor | None, both: Tensor, input: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        return [
            g.mm(weight) if wanted[0] and g is not None else None,
            both.t().mm(input) if wanted[1] else None,
            both.sum(0) if wanted[2] else None,
        ]


class ConvOp:
    """A conv's options, in the forms that torch's functions take. `output_padding` transposes."""

    def __init__(
        self,
        rank: int,
        stride: Size,
        padding: Size | str,
        dilation: Size,
        groups: int,
        output_padding: Size | None = None,
    ) -> None:
        stride, dilation = per_axis(stride, rank), per_axis(dilation, rank)
        self.rank, self.stride, self.dilation, self.groups = rank, stride, dilation, groups
        self.padding = padding if isinstance(padding, str) else per_axis(padding, rank)
        self.is_transposed = output_padding is not None
        self.output_padding = per_axis(0 if output_padding is None else output_padding, rank)
        self.is_usual = len(stride) == len(dilation) == rank  # else torch reports the error
        if isinstance(padding, str):
            is_known = padding == "valid" or (padding == "same" and max(stride, default=1) == 1)
            self.is_usual = self.is_usual and is_known and not self.is_transposed

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        shared = input, weight, bias, self.stride, self.padding
        if self.is_transposed:
            transpose = _TRANSPOSES[self.rank - 1]
            return transpose(*shared, self.output_padding, self.groups, self.dilation)
        return _CONVS[self.rank - 1](*shared, self.dilation, self.groups)

    def grads(
        self, g: Tensor | None, both: Tensor, input: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        for_input, for_weight, for_bias = wanted
        options = self.stride, self.padding, self.dilation, self.is_transposed, self.output_padding
        shared = input, weight, [both.shape[1]] if for_bias else None, *options, self.groups
        is_joint = for_input and g is both
        found: Sequence[Tensor | None] = None, None, None
        if is_joint or for_weight or for_bias:
            found = _backward(both, *shared, [is_joint, for_weight, for_bias])
        at_input = found[0] if is_joint else None
        if for_input and not is_joint and g is not None:
            at_input = _backward(g, *shared, [True, False, False])[0]
        return [at_input, found[1] if for_weight else None, found[2] if for_bias else None]


Op = LinearOp | ConvOp
