"""Layers with a local objective, and the contrastive losses, as functions.

Each layer takes the arguments of its namesake in `torch.nn.functional` and returns the same
output. In backward it evaluates `objective(output, target)`, and adds the gradient, times
`local_weight` and `local_scale`, to the task's for the weight and bias only:

    weight and bias receive   g + h
    the input receives        g

A step costs one forward, one input gradient and one weight gradient. Unlike `attach`, these layers
log no loss, and inject only if a backward reaches their output. A `local_weight` of zero skips the
objective. For a padding mode, call `F.pad` first, as torch's modules do.

>>> import torch
>>> x, weight = torch.tensor([2.0], requires_grad=True), torch.tensor([[3.0]], requires_grad=True)
>>> linear(x, weight, objective=lambda y, _: y.square().sum() / 2).backward()  # g = 1, h = 6
>>> weight.grad, x.grad
(tensor([[14.]]), tensor([3.]))
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._compiled import outputs
from sidegrad._compiled.overwriting import keep_overwritten_inputs
from sidegrad._compiled.traced import delivered
from sidegrad._engine import injection
from sidegrad._engine.log import Slot
from sidegrad._engine.plan import new_plan
from sidegrad._engine.scale import (
    Factor,
    Scale,
    checked_factor,
    checked_scale,
    factor_of,
    snapshot,
)
from sidegrad._engine.term import Term, evaluate, evaluate_and_check, prepare
from sidegrad._engine.ties import Gate, tie
from sidegrad._kernels.losses import contrast_kernel, feature_map_contrast_loss, supcon_loss
from sidegrad._loop.loop import loops_of_weights
from sidegrad._loop.report import BackwardReport
from sidegrad._protocol import Objective, check_objective, follows_autocast, wants_layer_input
from sidegrad._reach import conv_linear
from sidegrad._reach.operators import Size
from sidegrad._torch.compiling import traced_or_eager
from sidegrad._torch.extra_passes import unhooked
from sidegrad._torch.precision import autocast_dtype
from sidegrad._torch.private import copy_on_write

__all__ = [
    "contrast_kernel",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "feature_map_contrast_loss",
    "linear",
    "supcon_loss",
]


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    objective: Objective,
    target: Any = None,
    local_weight: Factor = 1.0,
    local_scale: Scale | None = None,
) -> Tensor:
    """`F.linear`, whose weight and bias also descend `objective(output, target)`."""
    local = (objective, target, local_weight, local_scale)
    return _layer("linear", conv_linear.linear, (input, weight, bias), *local)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    objective: Objective,
    target: Any = None,
    local_weight: Factor = 1.0,
    local_scale: Scale | None = None,
) -> Tensor:
    """`F.conv1d`, whose weight and bias also descend `objective(output, target)`."""
    args = (input, weight, bias, stride, padding, dilation, groups)
    local = (objective, target, local_weight, local_scale)
    return _layer("conv1d", partial(conv_linear.conv, 1), args, *local)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    objective: Objective,
    target: Any = None,
    local_weight: Factor = 1.0,
    local_scale: Scale | None = None,
) -> Tensor:
    """`F.conv2d`, whose weight and bias also descend `objective(output, target)`."""
    args = (input, weight, bias, stride, padding, dilation, groups)
    local = (objective, target, local_weight, local_scale)
    return _layer("conv2d", partial(conv_linear.conv, 2), args, *local)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    objective: Objective,
    target: Any = None,
    local_weight: Factor = 1.0,
    local_scale: Scale | None = None,
) -> Tensor:
    """`F.conv3d`, whose weight and bias also descend `objective(output, target)`."""
    args = (input, weight, bias, stride, padding, dilation, groups)
    local = (objective, target, local_weight, local_scale)
    return _layer("conv3d", partial(conv_linear.conv, 3), args, *local)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    objective: Objective,
    target: Any = None,
    local_weight: Factor = 1.0,
    local_scale: Scale | None = None,
) -> Tensor:
    """`F.conv_transpose1d`, whose weight and bias also descend `objective(output, target)`."""
    args = (input, weight, bias, stride, padding, output_padding, groups, dilation)
    local = (objective, target, local_weight, local_scale)
    return _layer("conv_transpose1d", partial(conv_linear.conv_transpose, 1), args, *local)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    objective: Objective,
    target: Any = None,
    local_weight: Factor = 1.0,
    local_scale: Scale | None = None,
) -> Tensor:
    """`F.conv_transpose2d`, whose weight and bias also descend `objective(output, target)`."""
    args = (input, weight, bias, stride, padding, output_padding, groups, dilation)
    local = (objective, target, local_weight, local_scale)
    return _layer("conv_transpose2d", partial(conv_linear.conv_transpose, 2), args, *local)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    objective: Objective,
    target: Any = None,
    local_weight: Factor = 1.0,
    local_scale: Scale | None = None,
) -> Tensor:
    """`F.conv_transpose3d`, whose weight and bias also descend `objective(output, target)`."""
    args = (input, weight, bias, stride, padding, output_padding, groups, dilation)
    local = (objective, target, local_weight, local_scale)
    return _layer("conv_transpose3d", partial(conv_linear.conv_transpose, 3), args, *local)


@traced_or_eager
def _layer(
    name: str,
    route: Callable[..., conv_linear.Routed],
    args: tuple[Any, ...],
    objective: Objective,
    target: Any,
    weight: Factor,
    scale: Scale | None,
) -> Tensor:
    layer = f"sidegrad.functional.{name}"
    check_objective(objective, layer)
    weight = snapshot(checked_factor(weight, f"{layer}: local_weight"))
    scaling = checked_scale(scale)
    if scaling.model_loss is not None:
        raise TypeError(f"{layer} cannot see the model's loss. Pass a number as local_scale.")
    if (not isinstance(weight, Tensor) and weight == 0) or not torch.is_grad_enabled():
        plain: Tensor = getattr(F, name)(*args)
        return plain
    is_traced = torch.compiler.is_dynamo_compiling()
    number = outputs.begin_call() if is_traced else 0
    layer_input = args[0].detach().clone() if wants_layer_input(objective) else None
    output, local = route(conv_linear.Wiring(), *args)
    assert local is not None
    precision = autocast_dtype(output), None, follows_autocast(objective)
    term = Term(_FunctionalLayer(layer), objective, target, {}, *precision)
    factor = factor_of(scaling, layer, term.autocast)
    report = BackwardReport(layer, scaling.has_number, scaling.has_scaler)
    prepare(term, local, layer_input, None)
    if is_traced:
        loss = evaluate(term, local, layer_input, None)
        keep_overwritten_inputs()
        (output,) = delivered([output], (loss, weight, layer), factor, args[1], report, number)
        outputs.end_call(number)
        return output
    gate, kept = Gate(), copy_on_write(local)
    gate.multiplier.value = factor
    for loop in loops_of_weights(*args[1:3]):
        gate.first.append(partial(loop.in_backward, report, factor))
    plan = new_plan(objective, {}, wants_layer=False, is_kept=False)
    if injection.can_wait(term, plan, local):
        unread: tuple[dict[Slot, Tensor], Slot] = {}, (0, layer)  # these layers log nothing
        waiting = injection.Waiting(term, plan, None, weight, unread, injection.surroundings())
        placeholders = injection.placeholders_for([(waiting, kept, layer_input)], gate.multiplier)
        return tie(output, gate.bundle(layer, placeholders, []))
    injection.save_as_placeholder(local, layer_input)
    with unhooked():  # a checkpoint's recomputation may take the other path
        loss = evaluate_and_check(term, kept, layer_input, None)[0]
    return tie(output, gate.bundle(layer, [], [(loss, weight, layer)]))


class _FunctionalLayer(NamedTuple):
    label: str
    sources: tuple[()] = ()
