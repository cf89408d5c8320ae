"""The forward and the gradients of linear and conv layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Size = int | Sequence[int]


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


@dataclass
class ConvOp:
    rank: int
    stride: list[int]
    padding: Size | str
    dilation: list[int]
    groups: int
    output_padding: Size | None

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        shared = (input, weight, bias, self.stride, self.padding)
        if self.output_padding is None:
            output: Tensor = getattr(F, f"conv{self.rank}d")(*shared, self.dilation, self.groups)
        else:
            transpose = getattr(F, f"conv_transpose{self.rank}d")
            output = transpose(*shared, self.output_padding, self.groups, self.dilation)
        return output

    def grads(
        self, g: Tensor | None, both: Tensor, input: Tensor, weight: Tensor, wanted: Sequence[bool]
    ) -> list[Tensor | None]:
        padding = per_axis(self.padding, self.rank)
        transposed = self.output_padding is not None
        output_padding = per_axis(self.output_padding if transposed else 0, self.rank)
        bias_size = [both.shape[1]] if wanted[2] else None
        options = (self.stride, padding, self.dilation, transposed, output_padding, self.groups)
        shared = (input, weight, bias_size, *options)
        if g is both:
            return _backward(both, shared, list(wanted))
        grads = _backward(both, shared, [False, *wanted[1:]])
        if g is not None:
            grads[0] = _backward(g, shared, [wanted[0], False, False])[0]
        return grads


def _backward(grad: Tensor, shared: tuple[Any, ...], wanted: list[bool]) -> list[Tensor | None]:
    if not any(wanted):
        return [None, None, None]
    grads = torch.ops.aten.convolution_backward.default(grad, *shared, wanted)
    return [found if asked else None for found, asked in zip(grads, wanted, strict=True)]


Op = LinearOp | ConvOp
