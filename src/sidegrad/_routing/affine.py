"""The route of conv and linear layers: the local gradient reaches the weight and bias alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._autograd.precision import autocast
from sidegrad._torch_private import transforms_active

Size = int | Sequence[int]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """`F.linear` as a route."""
    usual = (
        _is_plain(input, weight)
        and weight.ndim == 2
        and input.shape[-1:] == weight.shape[1:]
        and (bias is None or bias.shape == weight.shape[:1])
    )
    if not usual:
        return F.linear(input, weight, bias), F.linear(input.detach(), weight, bias)
    if input.ndim == 2:
        return _route(_Linear(), input, weight, bias)
    # Reshaped out here: autograd forbids in-place ops on a view that a Function returns.
    batch = input.shape[:-1]
    output, local = _route(_Linear(), input.reshape(batch.numel(), input.shape[-1]), weight, bias)
    return output.view(*batch, len(weight)), local.view(*batch, len(weight))


def conv_transpose(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size,
    output_padding: Size,
    groups: int,
    dilation: Size,
) -> tuple[Tensor, Tensor]:
    """`F.conv_transpose{rank}d` as a route."""
    return conv(rank, input, weight, bias, stride, padding, dilation, groups, output_padding)


def conv(
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
    output_padding: Size | None = None,
) -> tuple[Tensor, Tensor]:
    """`F.conv{rank}d` as a route. An `output_padding` makes it the transpose."""
    stride, dilation = _per_axis(stride, rank), _per_axis(dilation, rank)
    usual = (
        _is_plain(input, weight)
        and weight.ndim == rank + 2
        and input.ndim in (rank + 1, rank + 2)
        and len(stride) == len(dilation) == rank
    )
    if isinstance(padding, str):
        known = padding == "valid" or (padding == "same" and max(stride, default=1) == 1)
        usual = usual and known and output_padding is None
    if not usual:
        call = _Conv(rank, stride, padding, dilation, groups, output_padding)
        return call.forward(input, weight, bias), call.forward(input.detach(), weight, bias)

    if isinstance(padding, str):
        spans = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:], strict=True)]
        spans = spans if padding == "same" else [0] * rank
        if any(span % 2 for span in spans):  # as in torch, the odd cell goes at the end
            input = F.pad(input, [side for span in reversed(spans) for side in (0, span % 2)])
        padding = [span // 2 for span in spans]
    call = _Conv(rank, stride, padding, dilation, groups, output_padding)
    if input.ndim == rank + 2:
        return _route(call, input, weight, bias)
    output, local = _route(call, input.unsqueeze(0), weight, bias)
    return output.squeeze(0), local.squeeze(0)


def _is_plain(input: Tensor, weight: Tensor) -> bool:
    """Whether the shared backward applies.

    If not, torch's own function runs twice, once on a detached input. That is exact for complex,
    sparse and nested tensors and under `torch.func`, and torch reports any bad argument.
    """
    return not transforms_active() and all(
        t.is_floating_point() and t.layout == torch.strided and not t.is_nested
        for t in (input, weight)
    )


def _per_axis(size: Any, rank: int) -> list[int]:
    sizes = list(size) if isinstance(size, (list, tuple)) else [size]
    return sizes * rank if len(sizes) == 1 else sizes


def _route(op: "_Op", input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    # Cast out here, so that autograd converts the gradients back.
    input, weight = autocast(input), autocast(weight)
    bias = None if bias is None else autocast(bias)
    if not weight.requires_grad and (bias is None or not bias.requires_grad):
        output = op.forward(input, weight, bias)
        return output, output.detach().clone()
    output, local = _Split.apply(op, input, weight, bias)
    return output, local


class _Op(Protocol):
    """A layer that is linear in its input and in its weight, with channels on axis 1."""

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor: ...

    def input_grad(self, grad: Tensor, input: Tensor, weight: Tensor) -> Tensor: ...

    def weight_grad(self, grad: Tensor, input: Tensor, weight: Tensor) -> Tensor: ...


class _Linear:
    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(input, weight, bias)

    def input_grad(self, grad: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        return grad @ weight

    def weight_grad(self, grad: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        return grad.T @ input


@dataclass(frozen=True)
class _Conv:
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

    def input_grad(self, grad: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        return self._backward(grad, input, weight, [True, False, False])[0]

    def weight_grad(self, grad: Tensor, input: Tensor, weight: Tensor) -> Tensor:
        return self._backward(grad, input, weight, [False, True, False])[1]

    def _backward(
        self, grad: Tensor, input: Tensor, weight: Tensor, wanted: list[bool]
    ) -> Sequence[Tensor]:
        transposed = self.output_padding is not None
        padding = _per_axis(self.padding, self.rank)
        output_padding = _per_axis(self.output_padding if transposed else 0, self.rank)
        shape = (self.stride, padding, self.dilation, transposed, output_padding, self.groups)
        grads: Sequence[Tensor] = torch.ops.aten.convolution_backward(
            grad, input, weight, None, *shape, wanted
        )
        return grads


class _Split(torch.autograd.Function):
    """One forward; one input gradient, from `g`; one weight gradient, from `g + h`."""

    @staticmethod
    def forward(
        ctx: Any, op: _Op, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        ctx.op = op
        ctx.save_for_backward(input, weight)
        ctx.set_materialize_grads(False)
        # Detached because some backends return a view, on which in-place ops would be forbidden.
        output = op.forward(input, weight, bias).detach()
        return output, output.clone()

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, h: Tensor | None) -> tuple[Tensor | None, ...]:
        both = h if g is None else g if h is None else g + h
        if both is None:
            return None, None, None, None
        op, (input, weight) = ctx.op, ctx.saved_tensors
        _, input_wanted, weight_wanted, bias_wanted = ctx.needs_input_grad
        grad_input = grad_weight = grad_bias = None
        if input_wanted and g is not None:
            grad_input = op.input_grad(g, input, weight)
        if weight_wanted and h is not None and torch.is_grad_enabled():
            # create_graph: the local part must not depend on the input, at any order.
            grad_weight = op.weight_grad(h, input.detach(), weight)
            if g is not None:
                grad_weight = grad_weight + op.weight_grad(g, input, weight)
        elif weight_wanted:
            grad_weight = op.weight_grad(both, input, weight)
        if bias_wanted:
            grad_bias = both.sum([0, *range(2, both.ndim)])
        return None, grad_input, grad_weight, grad_bias
