"""Layers with a local objective, and the contrastive losses, as functions.

Each layer takes the arguments of its namesake in `torch.nn.functional` and returns the same
output. In backward it evaluates `objective(output, target)`, and adds the gradient, times
`local_weight` and `local_scale`, to the task's for the weight and bias only:

    weight and bias receive   g + h
    the input receives        g

>>> import torch
>>> x, weight = torch.tensor([2.0], requires_grad=True), torch.tensor([[3.0]], requires_grad=True)
>>> linear(x, weight, objective=lambda y, _: y.square().sum() / 2).backward()  # g = 1, h = 6
>>> weight.grad, x.grad
(tensor([[14.]]), tensor([3.]))
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels.losses import contrast_kernel, feature_map_contrast_loss, supcon_loss
from sidegrad._protocol import Objective, check_objective, wants_layer_input
from sidegrad._routes import conv_linear
from sidegrad._routes.operators import Size
from sidegrad._step import injection
from sidegrad._step.circumstances import Circumstances
from sidegrad._step.log import Latest, Log
from sidegrad._step.scale import Scale, checked_scale, factor_of
from sidegrad._step.term import Scope, Term
from sidegrad._step.ties import tie
from sidegrad._step.turns import Turns
from sidegrad._torch.compiling import uncompiled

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
    local_weight: float = 1.0,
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
    local_weight: float = 1.0,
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
    local_weight: float = 1.0,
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
    local_weight: float = 1.0,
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
    local_weight: float = 1.0,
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
    local_weight: float = 1.0,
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
    local_weight: float = 1.0,
    local_scale: Scale | None = None,
) -> Tensor:
    """`F.conv_transpose3d`, whose weight and bias also descend `objective(output, target)`."""
    args = (input, weight, bias, stride, padding, output_padding, groups, dilation)
    local = (objective, target, local_weight, local_scale)
    return _layer("conv_transpose3d", partial(conv_linear.conv_transpose, 3), args, *local)


@uncompiled("sidegrad injects outside compiled graphs. Use fullgraph=False.")
def _layer(
    name: str,
    route: Callable[..., conv_linear.Routed],
    args: tuple[Any, ...],
    objective: Objective,
    target: Any,
    weight: float,
    scale: Scale | None,
) -> Tensor:
    layer = f"sidegrad.functional.{name}"
    check_objective(objective, layer)
    weight, scale = _checks.finite(weight, f"{layer}: local_weight"), checked_scale(scale)
    if weight == 0 or not torch.is_grad_enabled():
        plain: Tensor = getattr(F, name)(*args)
        return plain
    layer_input = args[0].detach().clone() if wants_layer_input(objective) else None
    output, local = route(conv_linear.Wiring(), *args)
    factor = factor_of(scale, layer, output)
    term = Term(name, layer, objective, weight, Scope(Log(Latest()), Turns()))
    if term.stateful:  # with no wrapper, the objective keeps its own order
        term.scope.turns = vars(objective).setdefault("_turns", Turns())
    term.take(local, layer_input)
    term.aim(target, output)
    if not injection.can_wait(term):
        injection.save_as_token(local, layer_input)
        return tie(output, injection.token_in_forward(term, factor))
    token = injection.token_of(term, factor, Circumstances())
    term.local = term.layer_input = None
    return tie(output, token)
