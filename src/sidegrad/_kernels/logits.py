"""The cross-entropy or the KL divergence of many logits, a few rows at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._kernels import gpu
from sidegrad._kernels.labels import IGNORED_LABEL
from sidegrad._kernels.rows import divergences, logit_errors
from sidegrad._torch.capture import outside_graphs
from sidegrad._torch.compiling import changing
from sidegrad._torch.precision import at_least_float32, autocast_dtype, autocast_off
from sidegrad._torch.private import graph_is_retained, transforms_active

_LOGITS_AT_ONCE = 2**24
_FUSED_BYTES = 2**29  # the fused pass makes no copies, and a GPU's products need many rows
_BOOST = 2.0**8  # keeps the probabilities of a large vocabulary within float16's normal numbers


def mean_logit_loss(
    rows: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    labels: Tensor,
    teacher: Tensor | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """The mean loss of `linear(rows, weight, bias)`, over the rows whose label is not -100.

    It is the cross-entropy, or with a `teacher`'s logits the KL divergence from those. Without a
    weight, the rows are the logits. Products are in the type of autocast, or else of the weight,
    and sums in at least float32.
    """
    count = (labels != IGNORED_LABEL).sum().clamp(min=1)
    classes = rows.shape[1] if weight is None else len(weight)
    if len(rows) <= _rows_at_once(classes, None, teacher is not None) or transforms_active():
        return _total(rows, weight, bias, labels, teacher, temperature) / count
    dtype = rows.dtype if weight is None else weight.dtype
    if weight is not None and dtype != torch.float64:
        dtype = autocast_dtype(rows) or dtype
    inputs = rows, weight, bias
    wanted = [torch.is_grad_enabled() and t is not None and t.requires_grad for t in inputs]
    variable = changing(temperature)
    fixed = float(temperature) if variable is None else 1.0
    total: Tensor = _LogitsInChunks.apply(*inputs, labels, teacher, variable, fixed, dtype, wanted)
    return total / count


def _total(
    rows: Tensor, weight: Any, bias: Any, labels: Tensor, teacher: Any, temperature: float
) -> Tensor:
    kept = (labels != IGNORED_LABEL)[:, None]
    rows = rows if teacher is None else rows.where(kept, 0)
    logits = at_least_float32(rows if weight is None else F.linear(rows, weight, bias))
    if teacher is None:
        return F.cross_entropy(logits, labels, reduction="sum")
    goal = teacher.where(kept, 0).to(logits.dtype)
    return divergences(logits / temperature, goal / temperature).where(kept, 0).sum()


def _results(rows: Tensor, weight: Tensor | None, wanted: list[bool]) -> list[Tensor]:
    """Zeros for the total, and for the gradients of rows, weight and bias."""
    like = rows if weight is None else weight
    shapes = zip((rows.shape, like.shape, like.shape[:1]), wanted, strict=True)
    dtype = torch.promote_types(like.dtype, torch.float32)
    return [rows.new_zeros(s, dtype=dtype) for s in ((), *(s if w else (0,) for s, w in shapes))]


def _in_chunks(
    rows: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    labels: Tensor,
    teacher: Tensor | None,
    variable: Tensor | None,  # in place of `temperature`
    temperature: float,
    dtype: torch.dtype,
    wanted: list[bool],
) -> list[Tensor]:
    temperature = temperature if variable is None else float(variable)
    total, for_rows, for_weight, for_bias = results = _results(rows, weight, wanted)
    boost = _BOOST if dtype == torch.float16 else 1
    weight, bias = (None if t is None else t.to(dtype) for t in (weight, bias))
    fused = gpu.fuses_logits(rows, dtype, teacher)
    errors_of = gpu.logit_errors_triton if fused else logit_errors
    classes = rows.shape[1] if weight is None else len(weight)
    step = _rows_at_once(classes, dtype if fused else None, teacher is not None)
    with autocast_off(rows):
        for part in (slice(start, start + step) for start in range(0, len(rows), step)):
            x, y, goal = (
                rows[part].to(dtype),
                labels[part],
                None if teacher is None else teacher[part],
            )
            x = x.where((y != IGNORED_LABEL)[:, None], 0)  # a copy, and with no NaN of the padding
            logits = x if weight is None else F.linear(x, weight, bias)
            loss, errors = errors_of(logits, y, goal, temperature, boost)
            total += loss
            if wanted[2]:
                for_bias.add_(errors.sum(0, dtype=for_bias.dtype), alpha=1 / boost)
            errors = errors if weight is None else errors.to(dtype)
            if wanted[0]:
                for_rows[part].add_(errors if weight is None else errors @ weight, alpha=1 / boost)
            if wanted[1]:
                _add_product(for_weight, errors, x, boost)
    return results


def _rows_at_once(classes: int, fused_type: torch.dtype | None, soft: bool) -> int:
    if fused_type is None:
        return max(1, _LOGITS_AT_ONCE // (8 if soft else 1) // classes)  # the KL has more copies
    rows = max(1, _FUSED_BYTES // fused_type.itemsize // classes)
    return rows // 128 * 128 or rows


def _add_product(total: Tensor, errors: Tensor, x: Tensor, boost: float) -> None:
    """total += errors.T @ x / boost."""
    if x.dtype == total.dtype:
        total.addmm_(errors.T, x)
    elif boost == 1:
        total += errors.T @ x
    else:  # a power of two on x keeps the sum over its rows within float16
        largest = x.abs().max().float().clamp(min=2.0**-14)
        scale = (largest * (len(x) * boost / 2**15)).log2().ceil().exp2()
        product = errors.T @ (x.float() / scale).to(x.dtype)
        total.addcmul_(product, scale.view(1, 1), value=1 / boost)


# torch.compile would unroll the loop, and keep every chunk for backward.
_chunks_op = torch.library.custom_op("sidegrad::logits", _in_chunks, mutates_args=())
# It reads a temperature that changes on the host, which a replay would not do again.
_scheduled_op = outside_graphs("sidegrad::scheduled_logits", _in_chunks)
for _op in (_chunks_op, _scheduled_op):
    _op.register_fake(lambda rows, weight, *rest: _results(rows, weight, rest[-1]))


class _LogitsInChunks(torch.autograd.Function):
    """The gradients are taken along with the loss, so no logits outlive their chunk."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        op = _chunks_op if inputs[5] is None else _scheduled_op
        run = op if torch.compiler.is_compiling() else _in_chunks
        total, *grads = run(*inputs)
        ctx.save_for_backward(*inputs[:5], *grads)
        ctx.temperature, ctx.dtype, ctx.wanted = inputs[6:]
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, bias, labels, teacher, *grads = ctx.saved_tensors
        inputs = list(zip((rows, weight, bias), grads, ctx.wanted, strict=True))
        if torch.is_grad_enabled():  # create_graph: the gradients need a graph of their own
            cast: Any = [None if t is None else t.to(ctx.dtype) for t, _, _ in inputs]
            total = _total(cast[0], cast[1], cast[2], labels, teacher, ctx.temperature)
            wanted = [tensor for tensor, _, asked in inputs if asked]
            found = iter(torch.autograd.grad(total, wanted, factor, create_graph=True))
            return *(next(found) if asked else None for asked in ctx.wanted), *[None] * 6
        keeps = torch.compiler.is_dynamo_compiling() or graph_is_retained()
        scaled = [
            (grad * factor if keeps else grad.mul_(factor)).to(tensor.dtype) if asked else None
            for tensor, grad, asked in inputs
        ]
        return *scaled, *[None] * 6
