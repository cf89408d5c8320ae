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
from sidegrad._autograd.compiling import uncompiled
from sidegrad._kernels.losses import contrast_kernel, feature_map_contrast_loss, supcon_loss
from sidegrad._protocol import Objective, check_objective, has_state, wants_layer_input
from sidegrad._routing import affine, injection
from sidegrad._routing.calculus import Size
from sidegrad._routing.circumstances import Circumstances
from sidegrad._routing.injection import Scale
from sidegrad._routing.objective import Term
from sidegrad._routing.turns import Turns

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
    return _layer("linear", affine.linear, (input, weight, bias), *local)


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
    return _layer("conv1d", partial(affine.conv, 1), args, *local)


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
    return _layer("conv2d", partial(affine.conv, 2), args, *local)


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
    return _layer("conv3d", partial(affine.conv, 3), args, *local)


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
    return _layer("conv_transpose1d", partial(affine.conv_transpose, 1), args, *local)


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
    return _layer("conv_transpose2d", partial(affine.conv_transpose, 2), args, *local)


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
    return _layer("conv_transpose3d", partial(affine.conv_transpose, 3), args, *local)


@uncompiled("sidegrad injects outside compiled graphs. Use fullgraph=False.")
def _layer(
    name: str,
    route: Callable[..., affine.Routed],
    args: tuple[Any, ...],
    objective: Objective,
    target: Any,
    weight: float,
    scale: Scale | None,
) -> Tensor:
    layer = f"sidegrad.functional.{name}"
    check_objective(objective, layer)
    term = Term(layer, objective, target, _checks.finite(weight, f"{layer}: local_weight"))
    scale = injection.checked_scale(scale)
    if term.weight == 0 or not torch.is_grad_enabled():
        plain: Tensor = getattr(F, name)(*args)
        return plain
    layer_input = args[0].detach().clone() if wants_layer_input(objective) else None
    output, local = route(affine.Wiring(), *args)
    assert local is not None
    factor = injection.factor(term, local, scale)
    term.prepare(local)
    # With no wrapper, an objective with state keeps its own order.
    stateful = any(map(has_state, term.parts()))
    turns = vars(objective).setdefault("_turns", Turns()) if stateful else Turns()
    token = injection.Injector(Circumstances(), turns).token(term, local, layer_input, factor, None)
    return injection.tie(output, [token])
