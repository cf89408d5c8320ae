"""Heads of a few layers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._layout import Axial
from sidegrad._masks import valid_in, valid_mean, zeroed
from sidegrad._resizing import pooled
from sidegrad._torch.precision import at_least_float32
from sidegrad._torch.sizing import has_no_size
from sidegrad.heads._layer import Layer, Pointwise, head_maps, shrunk

_MOST_HALVINGS = 6  # from 256 cells to 4


class MLP(Axial):
    """Pool each position axis to `cells`, then linear layers with ReLUs, to (samples, `outputs`).

    With `cells=None` it works at each position and keeps the layout, as `Hint`,
    `DenseCrossEntropy` and a decoder need. It sizes itself, and takes a mask.

    >>> import torch
    >>> MLP(10)(torch.ones(4, 8, 5, 5)).shape, MLP(10, cells=None)(torch.ones(4, 8, 5, 5)).shape
    (torch.Size([4, 10]), torch.Size([4, 10, 5, 5]))
    """

    def __init__(
        self,
        outputs: int,
        hidden: Sequence[int] = (256,),
        *,
        cells: int | None = 3,
        channel_dim: int | None = None,
    ) -> None:
        super().__init__()
        hidden = [hidden] if isinstance(hidden, int) else hidden
        widths = [*(_checks.count(n, "hidden") for n in hidden), _checks.count(outputs, "outputs")]
        self.cells = None if cells is None else _checks.count(cells, "cells")
        self.channel_dim = channel_dim
        self.layers = nn.ModuleList(Pointwise(n, stream=20 + i) for i, n in enumerate(widths))

    def forward(self, output: Tensor, mask: Any = None) -> Tensor:
        axis = self._channel_dim(output)
        maps = head_maps(output, axis)
        valid = valid_in(maps, mask)
        maps = self._features(zeroed(maps, valid), valid)
        if self.cells is not None:
            maps = pooled(maps, [self.cells] * (maps.ndim - 2), valid)
        layers: Any = self.layers
        for i, layer in enumerate(layers):
            layer.size((layer.rows, maps.shape[1]), maps)
            maps = layer.transform(maps.relu() if i else maps)
        return maps.movedim(1, axis or 1) if maps.ndim > 2 else maps

    def _features(self, maps: Tensor, valid: Tensor | None) -> Tensor:
        return maps

    @property
    def pools_first(self) -> bool:
        return self.cells is not None and type(self) is MLP

    def shrunk(self, output: Tensor, mask: Any) -> tuple[Tensor, Any]:
        return shrunk(output, self._channel_dim(output), self.cells or 1, mask)


class Conv(MLP):
    """`convs` times a conv of kernel 3, a norm and a ReLU, and then the `MLP`.

    The convs have `channels`, by default as many as the layer. Each sample is normalised by
    itself, so a prediction never depends on its batch.

    >>> import torch
    >>> Conv(10)(torch.ones(4, 8, 5, 5)).shape
    torch.Size([4, 10])
    """

    def __init__(
        self,
        outputs: int,
        hidden: Sequence[int] = (256,),
        *,
        convs: int = 1,
        channels: int | None = None,
        cells: int | None = 3,
        channel_dim: int | None = None,
    ) -> None:
        super().__init__(outputs, hidden, cells=cells, channel_dim=channel_dim)
        self.channels = None if channels is None else _checks.count(channels, "channels")
        numbers = range(_checks.count(convs, "convs"))
        self.convs = nn.ModuleList(Layer(100 + i, self.channels, bias=False) for i in numbers)
        self.norms = nn.ModuleList(Layer(0, self.channels, constant=1) for _ in numbers)

    def _features(self, maps: Tensor, valid: Tensor | None) -> Tensor:
        layers: Any = zip(self.convs, self.norms, strict=True)
        for conv, norm in layers:
            conv.size_for(maps, self.channels or maps.shape[1])
            norm.size((len(conv.weight),), maps)
            maps = conv.transform(maps)
            if valid is None:
                maps = nn.functional.group_norm(maps.contiguous(), 1, norm.weight, norm.bias)
            else:
                axes, shape = list(range(1, maps.ndim)), (-1, *[1] * (maps.ndim - 2))
                maps = at_least_float32(maps) - valid_mean(maps, valid, axes)
                maps = maps * (valid_mean(maps.square(), valid, axes) + 1e-5).rsqrt()
                maps = maps * norm.weight.view(shape) + norm.bias.view(shape)
            maps = zeroed(maps.relu(), valid)
        return maps


class Pyramid(MLP):
    """Convs of stride 2 shrink the maps to at most `side` cells an axis; then the mean, and an MLP.

    Each conv doubles the channels, up to `widest`, and is followed by a norm and a ReLU. So an
    early layer gets a deep head, and a late one a shallow head. The first output fixes the depth.
    Each sample is normalised by itself. A stride cannot skip padding, so this head takes no mask.

    >>> import torch
    >>> Pyramid(10)(torch.ones(4, 8, 32, 32)).shape
    torch.Size([4, 10])
    """

    def __init__(
        self,
        outputs: int,
        hidden: Sequence[int] = (256,),
        *,
        side: int = 4,
        widest: int = 256,
        channel_dim: int | None = None,
    ) -> None:
        super().__init__(outputs, hidden, cells=1, channel_dim=channel_dim)
        self.side, self.widest = _checks.count(side, "side"), _checks.count(widest, "widest")
        self.convs = nn.ModuleList(Layer(200 + i, bias=False) for i in range(_MOST_HALVINGS))
        self.norms = nn.ModuleList(Layer(0, constant=1) for _ in range(_MOST_HALVINGS))

    def forward(self, output: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(output)

    def _features(self, maps: Tensor, valid: Tensor | None) -> Tensor:
        layers: Any = zip(self.convs, self.norms, strict=True)
        first: Any = self.layers[0]
        is_new = has_no_size(first.weight)
        for conv, norm in layers:
            is_unused = has_no_size(conv.weight) or not conv.weight.numel()
            if all(n <= self.side for n in maps.shape[2:]) if is_new else is_unused:
                conv.leave_unused(maps)
                norm.leave_unused(maps)
                continue
            conv.size_for(maps, min(2 * maps.shape[1], self.widest))
            norm.size((len(conv.weight),), maps)
            maps = conv.transform(maps, stride=2).contiguous()
            maps = nn.functional.group_norm(maps, 1, norm.weight, norm.bias).relu()
        return maps
