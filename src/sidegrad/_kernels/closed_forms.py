"""Reductions over whole maps, with gradients in closed form. Those take fewer passes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from sidegrad._kernels.rows import divergences, tempered, unit_rows
from sidegrad._masks import valid_mean, zeroed
from sidegrad._torch.precision import at_least_float32, autocast_off
from sidegrad._torch.private import transforms_active

# The value; a function from its gradient and the rest to the first input's gradient; the rest.
Fused = tuple[Tensor, Callable[..., Tensor], Sequence[Tensor]]


def is_plain(tensor: Tensor) -> bool:
    """Whether this is an eager call on real values, whose derivative only backward takes."""
    if torch.compiler.is_compiling() or transforms_active() or not tensor.numel():
        return False
    return type(tensor) is Tensor and unpack_dual(tensor).tangent is None


def _computed(
    formula: Callable[..., Tensor], fused: Callable[..., Fused], *inputs: Tensor
) -> Tensor:
    """`formula` is the definition. The compiler, torch.func and higher derivatives use it."""
    with autocast_off(inputs[0]):
        if all(map(is_plain, inputs)):
            return _InClosedForm.apply(formula, fused, *inputs)  # type: ignore[no-any-return]
        return formula(*inputs)


class _InClosedForm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, formula: object, fused: Any, *inputs: Tensor) -> Any:
        value, ctx.gradient, rest = fused(*inputs)
        ctx.formula, ctx.count = formula, len(inputs)
        ctx.save_for_backward(*inputs, *rest)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        with autocast_off(grad):
            if torch.is_grad_enabled():
                _, pull_back, *_ = torch.func.vjp(
                    lambda x: ctx.formula(x, *saved[1 : ctx.count]), saved[0]
                )
                (found,) = pull_back(grad)
            else:
                found = ctx.gradient(grad, *saved[ctx.count :])
        return None, None, found, *[None] * (ctx.count - 1)


def _squares(x: Tensor, dim: Any) -> Tensor:
    if x.is_cpu:  # where a norm is slow across strides, and rounds more
        return (x * x).sum(dim, keepdim=True)
    return torch.linalg.vector_norm(x, 2, dim, keepdim=True).square()  # type: ignore[no-any-return]


def _largest(x: Tensor, dim: Any) -> Tensor:
    if x.is_cpu:
        return x.amax(dim, keepdim=True).maximum(-x.amin(dim, keepdim=True))
    return torch.linalg.vector_norm(x, torch.inf, dim, keepdim=True)  # type: ignore[no-any-return]


def _scaled(grad: Tensor, x: Tensor, factor: Any = 2) -> Tensor:
    scale: Tensor = grad * factor
    return x * scale


def sum_of_squares(x: Tensor, dim: int | Sequence[int]) -> Tensor:
    """The summed axes stay, with size 1."""
    return _computed(
        lambda x: x.square().sum(dim, keepdim=True), lambda x: (_squares(x, dim), _scaled, [x]), x
    )


def squared_deviations(x: Tensor, dim: int) -> Tensor:
    """The sum of squares around the mean, which is exactly zero for a constant."""

    def fused(x: Tensor) -> Fused:
        centred = x - x.narrow(dim, 0, 1)
        centred -= centred.mean(dim, keepdim=True)
        return _squares(centred, dim), _scaled, [centred]

    def formula(x: Tensor) -> Tensor:
        return x.var(dim, correction=0, keepdim=True) * x.shape[dim]

    return _computed(formula, fused, x) if x.is_cpu else formula(x)  # a GPU's var is one pass


def mean_squared_error(found: Tensor, goal: Tensor, valid: Tensor | None) -> Tensor:
    def formula(found: Tensor, goal: Tensor) -> Tensor:
        found = at_least_float32(found)
        return (found - goal.to(found.dtype)).square().sum(1, keepdim=True)

    def fused(found: Tensor, goal: Tensor) -> Fused:
        errors = _difference(found, goal)
        return _squares(errors, 1), _scaled, [errors]

    pair = zeroed(found, valid), zeroed(goal, valid)
    rows = formula(*pair) if goal.requires_grad else _computed(formula, fused, *pair)
    return valid_mean(rows, valid) / max(found.shape[1], 1)


def _no_wider(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A narrower type stays, since the next operator widens it with no copy."""
    return x.to(dtype) if x.itemsize > dtype.itemsize else x


def _difference(found: Tensor, goal: Tensor) -> Tensor:
    """In at least float32, with no copy of either side for that."""
    dtype = torch.promote_types(found.dtype, torch.float32)
    goal = _no_wider(goal, dtype)
    if dtype in (found.dtype, goal.dtype):
        return found - goal
    return found.addcmul(goal, found.new_full((1,), -1, dtype=dtype))


def cosine_distances(found: Tensor, goal: Tensor) -> Tensor:
    """1 - cos along axis 1. Equal rows get exactly zero gradient."""

    def formula(found: Tensor, goal: Tensor) -> Tensor:
        found = unit_rows(at_least_float32(found))
        goal = unit_rows(goal.to(found.dtype))
        missing = 1 - (found.detach().any(1, True).to(goal) + goal.any(1, True)) / 2
        return (found - goal).square().sum(1, True) / 2 + missing

    def fused(found: Tensor, goal: Tensor) -> Fused:
        dtype = torch.promote_types(found.dtype, torch.float32)
        (ours, inverse, largest), (theirs, _, peak) = (_units(t, dtype) for t in (found, goal))
        errors, both = theirs.neg_().add_(ours), (largest != 0) & (peak != 0)
        distances = _squares(errors, 1) * (both * 0.5)
        factor = (inverse / largest).where(both, 0)
        return distances + ~both, gradient, [errors, ours, distances, factor]

    def gradient(
        grad: Tensor, errors: Tensor, ours: Tensor, along: Tensor, factor: Tensor
    ) -> Tensor:
        return errors.addcmul(ours, along, value=-1) * (grad * factor)

    return formula(found, goal) if goal.requires_grad else _computed(formula, fused, found, goal)


def _units(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """`unit_rows(x)`, their largest elements, and those of `x`."""
    largest = _largest(x, 1).to(dtype)
    scaled = _no_wider(x, dtype) / largest.masked_fill(largest == 0, torch.inf)
    inverse = (_squares(scaled, 1) + (largest == 0)).rsqrt()
    return scaled.mul_(inverse), inverse, largest


def softmax_divergences(logits: Tensor, goal: Tensor, temperature: float = 1.0) -> Tensor:
    """`divergences` along the last axis, of both over `temperature`. `goal` is a constant."""
    dtype = torch.promote_types(logits.dtype, torch.float32)

    def formula(*pair: Tensor) -> Tensor:
        ours, theirs = (tempered(t.to(dtype), temperature, -1) for t in pair)
        return divergences(ours, theirs, -1)

    def fused(logits: Tensor, goal: Tensor) -> Fused:
        logs, gaps = (_log_softmax(t, temperature, dtype) for t in (logits, goal))
        wanted = gaps.exp()
        terms = gaps.sub_(logs).mul_(wanted).nansum(-1, keepdim=True)  # 0 log 0 is 0
        errors = logs.exp_().sub_(wanted)
        value = terms + errors.sum(-1, keepdim=True)
        return value, partial(_scaled, factor=1 / temperature), [errors]

    return _computed(formula, fused, logits, goal.detach())


def _log_softmax(logits: Tensor, temperature: float, dtype: torch.dtype) -> Tensor:
    if temperature < 1:  # a logit that rules out a class may be the lowest float
        return tempered(logits.to(dtype), temperature, -1).log_softmax(-1)
    return (logits if temperature == 1 else logits.to(dtype) / temperature).log_softmax(-1, dtype)


def binary_divergences(logits: Tensor, goal: Tensor, temperature: float) -> Tensor:
    """KL(sigmoid(goal), sigmoid(logits)) of each element, at `temperature`."""
    dtype = torch.promote_types(logits.dtype, torch.float32)
    largest = torch.finfo(dtype).max
    pair = [(t.to(dtype) / temperature).clamp(-largest, largest) for t in (logits, goal.detach())]
    total = torch.zeros_like(pair[0])
    for ours, theirs in (pair, [-t for t in pair]):
        logs, wanted = F.logsigmoid(ours), F.logsigmoid(theirs)
        shares = wanted.exp()  # the last term makes the gradient of equal logits exactly zero
        total = total + shares * (wanted - logs) + (logs.exp() - shares)
    return total


def centred_products(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """The products of the rows with each other in `dtype`, once their mean is taken off."""

    def formula(rows: Tensor) -> Tensor:
        rows = rows - rows.mean(0, dtype=dtype)
        return rows @ rows.T

    def fused(rows: Tensor) -> Fused:
        rows = rows - rows.mean(0, dtype=dtype)
        return rows @ rows.T, gradient, [rows]

    def gradient(grad: Tensor, rows: Tensor) -> Tensor:
        both = grad + grad.T
        return (both - both.mean(0)) @ rows

    return _computed(formula, fused, _no_wider(rows, dtype))


def channel_products(maps: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor]:
    """The products of the centred channels, each over a constant scale; and those scales.

    The scale keeps the squares from overflowing or vanishing. A constant channel gives zeros.
    """
    axes, fixed = [0, *range(2, maps.ndim)], maps.detach()
    low = (fixed if valid is None else fixed.where(valid, torch.inf)).amin(axes, keepdim=True)
    high = (fixed if valid is None else fixed.where(valid, -torch.inf)).amax(axes, keepdim=True)
    scales = (high / 2 - low / 2).clamp(min=0)
    divisors = scales.masked_fill(scales == 0, torch.inf)

    def formula(maps: Tensor, divisors: Tensor) -> Tensor:
        scaled = zeroed(maps - valid_mean(maps, valid, axes), valid) / divisors
        rows = scaled.movedim(1, -1).flatten(0, -2)
        return rows.T @ rows

    if valid is not None:
        return formula(zeroed(maps, valid), divisors), scales.flatten()
    return _computed(formula, partial(_products, axes), maps, divisors), scales.flatten()


def _products(axes: list[int], maps: Tensor, divisors: Tensor) -> Fused:
    scaled, shape = (maps - maps.mean(axes, keepdim=True)).div_(divisors), maps.shape
    by_sample = scaled.is_contiguous() and shape[2:].numel() >= shape[1]  # which needs no copy
    rows = scaled.view(*shape[:2], -1) if by_sample else scaled.movedim(1, -1).flatten(0, -2)

    def gradient(grad: Tensor, rows: Tensor, divisors: Tensor) -> Tensor:
        both = (grad + grad.T) / divisors.flatten()
        if by_sample:
            return torch.bmm(both.T.expand(shape[0], -1, -1), rows).view(shape)
        return (rows @ both).view(shape[0], *shape[2:], shape[1]).movedim(-1, 1)

    return (rows @ rows.mT).sum(0) if by_sample else rows.T @ rows, gradient, [rows, divisors]
