"""Take over the one call in which a conv or linear layer's own forward applies its weight."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

CONVS = nn.Conv1d, nn.Conv2d, nn.Conv3d
TRANSPOSED = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
RANKS = {
    getattr(F, f"conv{kind}{rank}d"): (rank, bool(kind))
    for kind in ("", "_transpose")
    for rank in (1, 2, 3)
}
_LINEAR = {"input": None, "weight": None, "bias": None}
_CONV = _LINEAR | {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSE = _LINEAR | {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}


def with_weight_call(
    layer: nn.Module, instead: Callable[..., Any], forward: Callable[[], Any]
) -> Any:
    """Call `forward`, in which `instead(function, *all_its_arguments)` applies the weight."""
    with (mode := _Replacing(shape_of(layer), instead)):
        output = forward()
    if mode.calls[0] != 1:
        raise TypeError(
            f"Expected the forward of a {type(layer).__name__} to apply its weight in one call of "
            f"F.linear or of a conv in torch.nn.functional, found {mode.calls[0]} such calls. "
            "Select another layer."
        )
    return output


def shape_of(layer: Any) -> tuple[int, ...]:
    """Without reading the weight, which may run a parametrization that has state."""
    if isinstance(layer, nn.Linear):
        return layer.out_features, layer.in_features
    channels = (layer.out_channels, layer.in_channels)
    first, second = channels[::-1] if layer.transposed else channels
    return first, second // layer.groups, *layer.kernel_size


class _Replacing(TorchFunctionMode):
    def __init__(self, shape: tuple[int, ...], instead: Callable[..., Any]) -> None:
        super().__init__()
        self.shape, self.instead, self.calls = shape, instead, [0]

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not F.linear and func not in RANKS:
            return func(*args, **kwargs)
        defaults = _LINEAR if func is F.linear else _TRANSPOSE if RANKS[func][1] else _CONV
        given: list[Any] = [
            *args,
            *[kwargs.get(*each) for each in list(defaults.items())[len(args) :]],
        ]
        if given[1].shape != self.shape:
            return func(*args, **kwargs)
        self.calls[0] += 1
        return self.instead(func, *given)
