"""The cross-entropy of a linear layer's logits, a few rows at a time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._kernels.labels import IGNORED_LABEL
from sidegrad._torch.precision import at_least_float32
from sidegrad._torch.private import graph_is_retained, transforms_active

_LOGITS_AT_ONCE = 2**24


def linear_cross_entropy(
    rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
) -> Tensor:
    """The mean over the rows whose label is not -100, and zero if there is none."""
    count = (labels != IGNORED_LABEL).sum().clamp(min=1)
    small = len(rows) * len(weight) <= _LOGITS_AT_ONCE
    if small or torch.compiler.is_compiling() or transforms_active():
        return _total(rows, weight, bias, labels) / count
    total: Tensor = _InChunks.apply(rows, weight, bias, labels, torch.is_grad_enabled())
    return total / count


def _total(rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
    return F.cross_entropy(at_least_float32(F.linear(rows, weight, bias)), labels, reduction="sum")


class _InChunks(torch.autograd.Function):
    """The gradients are taken along with the loss, so no logits outlive their chunk."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, grad: bool
    ) -> Tensor:
        given = zip((rows, weight, bias), ctx.needs_input_grad, strict=False)
        grads = [
            torch.zeros_like(t) if grad and t is not None and asked else None for t, asked in given
        ]
        total, step = at_least_float32(rows.new_zeros(())), max(1, _LOGITS_AT_ONCE // len(weight))
        for start in range(0, len(rows), step):
            x, y = rows[start : start + step], labels[start : start + step]
            logs = at_least_float32(F.linear(x, weight, bias))
            torch.log_softmax(logs, 1, out=logs)
            total += F.nll_loss(logs, y, reduction="sum")
            if not grad:
                continue
            kept = (y != IGNORED_LABEL)[:, None]
            errors = logs.exp_().mul_(kept)
            errors.scatter_add_(1, y[:, None].where(kept, 0), -kept.to(errors.dtype))
            errors = errors.to(weight.dtype)
            if grads[0] is not None:
                grads[0][start : start + step] = errors @ weight
            if grads[1] is not None:
                grads[1].addmm_(errors.T, x)
            if grads[2] is not None:
                grads[2] += errors.sum(0)
        ctx.save_for_backward(rows, weight, bias, labels, *grads)
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, bias, labels, *grads = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph: the gradients need a graph of their own
            wanted = [t for t, g in zip((rows, weight, bias), grads, strict=True) if g is not None]
            total = _total(rows, weight, bias, labels)
            found = iter(torch.autograd.grad(total, wanted, factor, create_graph=True))
            return *(None if grad is None else next(found) for grad in grads), None, None
        scaled = Tensor.mul if graph_is_retained() else Tensor.mul_
        return *(None if grad is None else scaled(grad, factor) for grad in grads), None, None
