"""Conv and linear layers with a forward of their own, such as one that standardises its weight."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._reach import conv_linear
from sidegrad._reach.conv_linear import BackwardWeight, Wiring
from sidegrad._torch.weight_calls import RANKS, with_weight_call


def with_backward_weight(
    forward: Callable[..., Any],
    layer: nn.Module,
    backward_weight: BackwardWeight,
    *args: object,
    **kw: object,
) -> Any:
    """Run `forward`, whose conv or linear call sends the gradient back through another matrix."""
    return with_weight_call(layer, partial(_routed, backward_weight), partial(forward, *args, **kw))


def _routed(
    backward_weight: BackwardWeight, function: Callable[..., Tensor], *arguments: Any
) -> Tensor:
    wiring = Wiring(False, backward_weight)
    if function is torch.nn.functional.linear:
        return conv_linear.linear(wiring, *arguments)[0]
    rank, is_transposed = RANKS[function]
    route: Any = conv_linear.conv_transpose if is_transposed else conv_linear.conv
    return route(rank, wiring, *arguments)[0]  # type: ignore[no-any-return]
