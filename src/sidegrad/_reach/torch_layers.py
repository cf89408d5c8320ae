"""Recognise torch's own conv and linear modules, and run them along their route."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sidegrad._reach import conv_linear
from sidegrad._reach.conv_linear import Routed, Wiring
from sidegrad._reach.operators import ConvOp
from sidegrad._torch import private
from sidegrad._torch.weight_calls import CONVS, shape_of

StockRoute = Callable[..., Routed]


def stock_route(module: nn.Module) -> StockRoute | None:
    """The route that stands in for `module`'s class's forward; None if that forward is custom."""
    forward = type(module).forward
    if forward is nn.Linear.forward:
        return _linear
    for cls in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
        if forward is cls.forward and private.has_stock_conv_forward(module, cls):
            return _conv
    for transposed in (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d):
        if forward is transposed.forward:
            return _conv_transpose
    return None


def op_of(layer: Any, route: StockRoute | None) -> ConvOp | None:
    """What `route` takes after the layer. A transposed conv's options depend on the call."""
    if route is not _conv:
        return None
    padding = layer.padding if layer.padding_mode == "zeros" else 0
    return ConvOp(len(layer.kernel_size), layer.stride, padding, layer.dilation, layer.groups)


def signature_of_layer(layer: nn.Module) -> tuple[object, ...] | None:
    """All that `stock_route` and `op_of` read. None if a list could change unseen."""
    kind = type(layer)
    if not isinstance(layer, CONVS):
        return kind, kind.forward
    options = private.conv_options(layer)
    return None if list in map(type, options) else (kind, kind.forward, options)


def weight_shape(layer: Any) -> tuple[int, ...] | None:
    """The shape of a stock layer's weight, found without reading it; None if it has none yet."""
    if any(map(is_lazy, layer.parameters())):
        return None
    own = dict(layer.named_parameters(recurse=False))
    if "weight" in own:
        return tuple(own["weight"].shape)
    return shape_of(layer)


# Each reads `weight` once, as torch does: a read may run a parametrization that has state.


def _linear(layer: Any, op: None, wiring: Wiring, input: Tensor) -> Routed:
    return conv_linear.linear(wiring, input, layer.weight, layer.bias)


def _conv(layer: Any, op: ConvOp, wiring: Wiring, input: Tensor) -> Routed:
    if layer.padding_mode != "zeros":
        input = F.pad(input, private.mode_padding(layer), layer.padding_mode)
    return conv_linear.convolve(op, wiring, input, layer.weight, layer.bias)


def _conv_transpose(
    layer: Any, op: None, wiring: Wiring, input: Tensor, output_size: list[int] | None = None
) -> Routed:
    output_padding = private.output_padding(layer, input, output_size)
    options = (layer.stride, layer.padding, output_padding, layer.groups, layer.dilation)
    rank = len(layer.kernel_size)
    return conv_linear.conv_transpose(rank, wiring, input, layer.weight, layer.bias, *options)
