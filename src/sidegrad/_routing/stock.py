"""Recognise torch's own conv and linear modules, and run them along the affine route."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from sidegrad import _torch_private
from sidegrad._routing import affine

StockRoute = Callable[..., tuple[Tensor, Tensor]]


def stock_route(module: nn.Module) -> StockRoute | None:
    """The route that stands in for `module`'s class's forward; None if that forward is custom."""
    forward = type(module).forward
    if forward is nn.Linear.forward:
        return _linear
    for cls in (nn.Conv1d, nn.Conv2d, nn.Conv3d):
        if forward is cls.forward and _torch_private.has_stock_conv_forward(module, cls):
            return _conv
    for transposed in (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d):
        if forward is transposed.forward:
            return _conv_transpose
    return None


# Each reads `weight` once, as torch does: a read may run a parametrization that has state.


def _linear(layer: Any, input: Tensor) -> tuple[Tensor, Tensor]:
    return affine.linear(input, layer.weight, layer.bias)


def _conv(layer: Any, input: Tensor) -> tuple[Tensor, Tensor]:
    padding = layer.padding
    if layer.padding_mode != "zeros":
        input, padding = F.pad(input, _torch_private.mode_padding(layer), layer.padding_mode), 0
    options = (layer.stride, padding, layer.dilation, layer.groups)
    return affine.conv(len(layer.kernel_size), input, layer.weight, layer.bias, *options)


def _conv_transpose(
    layer: Any, input: Tensor, output_size: list[int] | None = None
) -> tuple[Tensor, Tensor]:
    output_padding = _torch_private.output_padding(layer, input, output_size)
    options = (layer.stride, layer.padding, output_padding, layer.groups, layer.dilation)
    return affine.conv_transpose(len(layer.kernel_size), input, layer.weight, layer.bias, *options)
