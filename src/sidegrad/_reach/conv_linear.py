"""The route of conv and linear layers.

The local gradient reaches the weight and bias alone, and the input's gradient may pass through
another matrix than the weight.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._reach.merging import DeferredGradients, sum_of
from sidegrad._reach.operators import ConvOp, LinearOp, Op, Size
from sidegrad._torch import private
from sidegrad._torch.cutting import twin
from sidegrad._torch.precision import autocast, autocast_dtype, autocast_off

BackwardWeight = Callable[[Tensor], Tensor]
Routed = tuple[Tensor, Tensor | None]

_LINEAR = LinearOp()
_averaged: Callable[..., Tensor] = torch.ops.aten.adaptive_avg_pool2d.default


@dataclass
class Wiring:
    """What a layer does besides its ordinary work."""

    local: bool = True  # whether it returns its output a second time, for an objective
    backward_weight: BackwardWeight | None = None  # maps the weight to what backward uses
    copies: bool = False  # whether that second one is a copy, which in-place ops do not reach
    parameters: frozenset[int] = frozenset()  # the ids of weight and bias, if `merging` may apply
    # For a 2-D conv: the grid, if any, to which an output is averaged for the objective.
    grid_for: Callable[[Tensor], tuple[int, int] | None] | None = None
    upstream: bool = False  # whether the local gradient goes on to the input


def linear(wiring: Wiring, input: Tensor, weight: Tensor, bias: Tensor | None) -> Routed:
    """`F.linear` as a route."""
    usual = (
        _is_plain(input, weight)
        and len(size := weight.shape) == 2
        and ((rank := input.ndim) == 2 or input.shape[-1:] == size[1:])
        and (bias is None or bias.shape == (size[0],))
    )
    if not usual:
        return _by_forwards(wiring, _LINEAR, input, weight, bias)
    if rank == 2:
        return _route(wiring, _LINEAR, input, weight, bias)
    # Reshaped out here: autograd forbids in-place ops on a view that a Function returns.
    shape = (*input.shape[:-1], len(weight))
    rows = input.reshape(input.shape[:-1].numel(), input.shape[-1])
    output, local = _route(wiring, _LINEAR, rows, weight, bias)
    return output.view(shape), None if local is None else local.view(shape)


def conv_transpose(
    rank: int,
    wiring: Wiring,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size,
    output_padding: Size,
    groups: int,
    dilation: Size,
) -> Routed:
    """`F.conv_transpose{rank}d` as a route."""
    options = (stride, padding, dilation, groups, output_padding)
    return conv(rank, wiring, input, weight, bias, *options)


def conv(
    rank: int,
    wiring: Wiring,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
    output_padding: Size | None = None,
) -> Routed:
    """`F.conv{rank}d` as a route. An `output_padding` makes it the transpose."""
    op = ConvOp(rank, stride, padding, dilation, groups, output_padding)
    return convolve(op, wiring, input, weight, bias)


def convolve(
    op: ConvOp, wiring: Wiring, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Routed:
    rank = op.rank
    has_usual_axes = weight.ndim == rank + 2 and input.ndim in (rank + 1, rank + 2)
    if not (op.is_usual and has_usual_axes and _is_plain(input, weight)):
        return _by_forwards(wiring, op, input, weight, bias)
    if wiring.upstream and type(weight) not in (Tensor, torch.nn.Parameter):
        return _by_forwards(wiring, op, input, weight, bias)
    if isinstance(op.padding, str):
        spans = [d * (k - 1) for d, k in zip(op.dilation, weight.shape[2:], strict=True)]
        spans = spans if op.padding == "same" else [0] * rank
        if any(span % 2 for span in spans):  # as in torch, the odd cell goes at the end
            input = F.pad(input, [side for span in reversed(spans) for side in (0, span % 2)])
        op = ConvOp(rank, op.stride, [span // 2 for span in spans], op.dilation, op.groups)
    if input.ndim == rank + 2:
        return _route(wiring, op, input, weight, bias)
    output, local = _route(wiring, op, input.unsqueeze(0), weight, bias)
    return output.squeeze(0), None if local is None else local.squeeze(0)


def _is_plain(input: Tensor, weight: Tensor) -> bool:
    """Whether the shared backward applies."""
    return (
        input.layout == weight.layout == torch.strided
        and input.is_floating_point()
        and weight.is_floating_point()
        and not (input.is_nested or weight.is_nested or private.transforms_active())
    )


def _by_forwards(
    wiring: Wiring, op: Op, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Routed:
    """Get the same gradients from two runs of torch's own function.

    That is exact for complex, sparse and nested tensors and under `torch.func`, and torch reports
    any bad argument.
    """
    if wiring.upstream:
        output = op.forward(input, weight, bias)
        return output, output.clone()
    matrix = _matrix(wiring, weight)
    if matrix is None:
        local = op.forward(input.detach(), weight, bias) if wiring.local else None
        return op.forward(input, weight, bias), local
    matrix = matrix.to(weight.dtype)
    local = op.forward(input.detach(), weight + (matrix - matrix.detach()), bias)
    output = local + op.forward(input - input.detach(), matrix.detach(), None)
    return output, local if wiring.local else None


def _matrix(wiring: Wiring, weight: Tensor) -> Tensor | None:
    """The backward weight, if it is another. One that requires grad gets the weight's gradient."""
    matrix = weight if wiring.backward_weight is None else wiring.backward_weight(weight)
    if matrix is weight:
        return None
    return matrix if weight.requires_grad else matrix.detach()


def _route(wiring: Wiring, op: Op, input: Tensor, weight: Tensor, bias: Tensor | None) -> Routed:
    matrix = None if wiring.backward_weight is None else _matrix(wiring, weight)
    if autocast_dtype(input) is not None:  # out here, so that autograd converts the gradients back
        input, weight = autocast(input), autocast(weight)
        bias = None if bias is None else autocast(bias)
    matrix = None if matrix is None else matrix.to(weight.dtype)
    frozen = not weight.requires_grad and (bias is None or not bias.requires_grad)
    if frozen and wiring.backward_weight is None and not wiring.upstream:
        output = op.forward(input, weight, bias)
        return output, _second(wiring, output.detach())
    outputs = split(op, wiring, input, weight, bias, matrix)
    return outputs[0], outputs[1] if wiring.local else None


def split(
    op: Op,
    wiring: Wiring,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    matrix: Tensor | None,
) -> Any:
    return _split(op, wiring, private.unwrapped(input), private.unwrapped(weight), bias, matrix)


def _second(wiring: Wiring, output: Tensor) -> Tensor:
    if wiring.grid_for is not None and (grid := wiring.grid_for(output)) is not None:
        if output.dtype is torch.float32:
            return _averaged(output, grid)
        with autocast_off(output):  # which would first make a float32 copy
            return _averaged(output, grid)
    return private.copy_on_write(output) if wiring.copies else twin(output)


class Split(torch.autograd.Function):
    """One forward; one input gradient, from `g`; one weight gradient, from `g + h`."""

    @staticmethod
    def forward(
        ctx: Any,
        op: Op,
        wiring: Wiring,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        matrix: Tensor | None,
    ) -> tuple[Tensor, ...]:
        # The matrix is not saved, since a checkpoint's recomputation knows of no feedback.
        ctx.op, ctx.matrix = op, None if matrix is None else matrix.detach()
        ctx.deferred = DeferredGradients(wiring.parameters) if wiring.parameters else None
        ctx.watchers = ()  # may gain checks, which act as prehooks would
        ctx.save_for_backward(input, weight)
        ctx.set_materialize_grads(False)
        output = op.forward(input, weight, bias)
        if private.base(output) is not output:  # in-place ops on it would be forbidden
            output = output.detach()
        ctx.upstream, ctx.unpooled = wiring.upstream, None
        if not wiring.local:
            return (output,)
        local = _second(wiring, output)
        if wiring.grid_for is not None and local.shape != output.shape:
            ctx.unpooled = output.shape
        return output, local

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, h: Tensor | None = None) -> tuple[Tensor | None, ...]:
        for check in ctx.watchers:
            check((g,))
        if h is not None and ctx.unpooled is not None:
            h = private.pooling_gradient(h, h.new_empty(ctx.unpooled) if g is None else g)
        _, _, *wanted, matrix_wanted = ctx.needs_input_grad
        if (deferred := ctx.deferred) is not None and deferred.owner is not None:
            deferred.keep(g)
            wanted = [wanted[0] and deferred.input_wanted, False, False]
        elif deferred is not None:
            h = deferred.take()
        is_own = ctx.unpooled is not None and not torch.is_grad_enabled()
        both = h.add_(g) if is_own and g is not None and h is not None else sum_of(g, h)
        if both is None:
            return (None,) * 6
        if ctx.upstream:
            g, h = both, None
        op, (input, weight) = ctx.op, ctx.saved_tensors
        if not torch.is_grad_enabled():
            grads = op.grads(g, both, input, weight if ctx.matrix is None else ctx.matrix, wanted)
        elif ctx.matrix is not None:
            grads = op.grads(g, both, input.detach(), ctx.matrix, wanted)
        else:  # the local part must not depend on the input, at any order
            grads = [None] * 3 if g is None else op.grads(g, g, input, weight, wanted)
            if h is not None:
                local = op.grads(None, h, input.detach(), weight, wanted)
                grads = [sum_of(*parts) for parts in zip(grads, local, strict=True)]
        grad_matrix = grads[1].clone() if matrix_wanted and grads[1] is not None else None
        return None, None, *grads, grad_matrix


_split = private.quick_apply(Split)
