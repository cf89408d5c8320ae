"""The cross-entropy of a linear layer's logits, a few rows at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._kernels.labels import IGNORED_LABEL
from sidegrad._torch.precision import at_least_float32, autocast_dtype, autocast_off
from sidegrad._torch.private import graph_is_retained, transforms_active

_LOGITS_AT_ONCE = 2**24
_BOOST = 2.0**8  # keeps the chances of a large vocabulary within float16's normal numbers


def linear_cross_entropy(
    rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
) -> Tensor:
    """The mean over the rows whose label is not -100, and zero if there is none.

    Products are in the type of autocast, or else of the weight. Sums are in at least float32.
    """
    count = (labels != IGNORED_LABEL).sum().clamp(min=1)
    if len(rows) * len(weight) <= _LOGITS_AT_ONCE or transforms_active():
        return _total(rows, weight, bias, labels) / count
    dtype = autocast_dtype(rows) if weight.dtype != torch.float64 else None
    wanted = [
        torch.is_grad_enabled() and t is not None and t.requires_grad for t in (rows, weight, bias)
    ]
    total: Tensor = _InChunks.apply(rows, weight, bias, labels, dtype or weight.dtype, wanted)
    return total / count


def _total(rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    return F.cross_entropy(at_least_float32(F.linear(rows, weight, bias)), labels, reduction="sum")


def _results(rows: Tensor, weight: Tensor, wanted: list[bool]) -> list[Tensor]:
    """Zeros for the total, and for the gradients of rows, weight and bias."""
    shapes = zip((rows.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return [rows.new_zeros(s, dtype=dtype) for s in ((), *(s if w else (0,) for s, w in shapes))]


def _in_chunks(
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    dtype: torch.dtype,
    wanted: list[bool],
) -> list[Tensor]:
    total, for_rows, for_weight, for_bias = results = _results(rows, weight, wanted)
    step, boost = max(1, _LOGITS_AT_ONCE // len(weight)), _BOOST if dtype == torch.float16 else 1
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    with autocast_off(rows):
        for start in range(0, len(rows), step):
            x, y = rows[start : start + step].to(dtype), labels[start : start + step]
            logs = at_least_float32(F.linear(x, weight, bias))
            torch.log_softmax(logs, 1, out=logs)
            total += F.nll_loss(logs, y, reduction="sum")
            if not any(wanted):
                continue
            kept = (y != IGNORED_LABEL)[:, None].to(logs.dtype) * boost
            errors = logs.exp_().mul_(kept).scatter_add_(1, y[:, None].clamp(min=0), -kept)
            if wanted[2]:
                for_bias.add_(errors.sum(0), alpha=1 / boost)
            errors = errors.to(dtype)
            if wanted[0]:
                for_rows[start : start + step].add_(errors @ weight, alpha=1 / boost)
            if wanted[1]:
                _add_product(for_weight, errors, x, boost)
    return results


def _add_product(total: Tensor, errors: Tensor, x: Tensor, boost: float) -> None:
    """total += errors.T @ x / boost."""
    if x.dtype == total.dtype:
        total.addmm_(errors.T, x)
    elif boost == 1:
        total += errors.T @ x
    else:  # a power of two on x keeps the sum over its rows within float16
        largest = x.abs().max().float().clamp(min=2.0**-14)
        scale = (largest * (len(x) * boost / 2**15)).log2().ceil().exp2()
        total.addcmul_(
            errors.T @ (x.float() / scale).to(x.dtype), scale.view(1, 1), value=1 / boost
        )


# torch.compile would unroll the loop, and keep every chunk for backward.
_chunks_op = torch.library.custom_op("sidegrad::logits", _in_chunks, mutates_args=())
_chunks_op.register_fake(lambda rows, weight, *rest: _results(rows, weight, rest[-1]))


class _InChunks(torch.autograd.Function):
    """The gradients are taken along with the loss, so no logits outlive their chunk."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Any, labels: Tensor, *how: Any
    ) -> Any:
        run = _chunks_op if torch.compiler.is_compiling() else _in_chunks
        total, *grads = run(rows, weight, bias, labels, *how)
        ctx.save_for_backward(rows, weight, bias, labels, *grads)
        ctx.dtype, ctx.wanted = how
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, bias, labels, *grads = ctx.saved_tensors
        inputs = list(zip((rows, weight, bias), grads, ctx.wanted, strict=True))
        if torch.is_grad_enabled():  # create_graph: the gradients need a graph of their own
            cast = [None if t is None else t.to(ctx.dtype) for t, _, _ in inputs]
            wanted = [tensor for tensor, _, asked in inputs if asked]
            total = _total(*cast, labels)  # type: ignore[arg-type, call-arg]
            found = iter(torch.autograd.grad(total, wanted, factor, create_graph=True))
            return *(next(found) if asked else None for asked in ctx.wanted), None, None, None
        keeps = torch.compiler.is_dynamo_compiling() or graph_is_retained()
        scaled = [
            (grad * factor if keeps else grad.mul_(factor)).to(tensor.dtype) if asked else None
            for tensor, grad, asked in inputs
        ]
        return *scaled, None, None, None
