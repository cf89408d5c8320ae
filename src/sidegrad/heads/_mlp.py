"""Heads of a few layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._layout import WithAxes
from sidegrad._masks import any_valid, flags_of, valid_in, zeroed
from sidegrad._resizing import averaged, pooled
from sidegrad._torch.sizing import has_no_size
from sidegrad.heads._layer import LazyLayer, Pointwise, head_maps, pointwise
from sidegrad.heads._norm import KINDS, Kind, Norm
from sidegrad.heads._stored import Misfits, Shapes, chain_misfits

_MOST_HALVINGS = 6  # from 256 cells to 4


class MLP(WithAxes):
    """Pool each position axis to `cells`, then linear layers with ReLUs, to (samples, `outputs`).

    `norm` comes before each ReLU. "batch" is BatchNorm, with running statistics for eval mode.
    "sample" normalises each sample by itself, which suits small batches. None leaves it out.
    A head that loads a `state_dict` takes the norm that it was stored with.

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
        norm: Kind = None,
        cells: int | None = 3,
        channel_dim: int | None = None,
    ) -> None:
        super().__init__()
        if norm not in KINDS:
            raise ValueError(f'norm must be "batch", "sample" or None, found {norm!r}.')
        hidden = [hidden] if isinstance(hidden, int) else hidden
        widths = [_checks.count(n, "hidden") for n in hidden]
        self.cells = None if cells is None else _checks.count(cells, "cells")
        self.channel_dim = channel_dim
        self._build(widths, _checks.count(outputs, "outputs"), norm, scaled=False)
        self.register_state_dict_post_hook(_store_kinds)
        self.register_load_state_dict_pre_hook(_take_stored_kinds)

    def _build(self, hidden: Sequence[int | None], outputs: int, norm: Kind, scaled: bool) -> None:
        """A hidden layer of width None is as wide as its input."""
        widths = enumerate([*hidden, outputs])
        self.layers = nn.ModuleList(Pointwise(n, stream=20 + i) for i, n in widths)
        self.hidden_norms = nn.ModuleList(Norm(norm, n, weight=scaled, bias=False) for n in hidden)

    def forward(self, output: Tensor, mask: Any = None) -> Tensor:
        axis = self._channel_dim(output)
        maps = head_maps(output, axis)
        valid = valid_in(maps, mask)
        maps, valid = self._features(zeroed(maps, valid), valid)
        if self.cells is not None:
            maps = pooled(maps, [self.cells] * (maps.ndim - 2), valid)
            valid = None if valid is None else any_valid(valid)[:, None]  # type: ignore[index]
        layers: Any = self.layers
        for layer, norm in zip(layers, [*self.hidden_norms, None], strict=True):
            layer.size((layer.rows or maps.shape[1], maps.shape[1]), maps)
            if norm is None:
                maps = layer.transform(maps)
            elif norm.kind is None and norm.weight is None:
                maps = layer.transform(maps).relu()
            else:
                maps = norm(pointwise(maps, layer.weight), valid, layer.bias).relu()
        return maps.movedim(1, axis or 1) if maps.ndim > 2 else maps

    def _features(self, maps: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The maps that are pooled, and which of their positions are valid."""
        return maps, valid

    def stored_misfits(self, shapes: Shapes, channels: int | None) -> Misfits:
        if "norm_kinds" not in shapes:
            for key in (key for key in shapes if key.endswith("running_mean")):
                yield key, "no running statistics, since the state has no norm_kinds,"
        layers: list[tuple[str, nn.Module]] = []
        for first, second in (("convs", "norms"), ("layers", "hidden_norms")):
            norms = getattr(self, second, ())
            for i, layer in enumerate(getattr(self, first, ())):
                layers.append((f"{first}.{i}", layer))
                if i < len(norms):
                    layers.append((f"{second}.{i}", norms[i]))
        yield from chain_misfits(layers, shapes, channels, "layers.0")

    @property
    def pools_first(self) -> bool:
        return self.cells is not None and type(self) is MLP

    def pooled_cells(self, output: Tensor) -> int:
        return self.cells or 1


def _norms_in(head: MLP) -> list[Norm]:
    return [module for module in head.modules() if isinstance(module, Norm)]


def _store_kinds(head: MLP, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Not as extra state, which would tell the engine that a forward may change the head."""
    kinds = [KINDS.index(norm.kind) for norm in _norms_in(head)]
    if kinds:
        state[f"{prefix}norm_kinds"] = torch.tensor(kinds, device="cpu")


def _take_stored_kinds(head: MLP, state: dict[str, Any], prefix: str, *_: object) -> None:
    norms, stored = _norms_in(head), state.pop(f"{prefix}norm_kinds", None)
    if stored is not None:
        kinds = stored.tolist()
    elif f"{prefix}layers.0.weight" in state:  # before 0.3.0: "sample", and only after convs
        kinds = [KINDS.index(None if norm.bias is None else "sample") for norm in norms]
    else:
        return
    if len(kinds) != len(norms) or not set(kinds) <= set(range(len(KINDS))):
        raise RuntimeError(
            f'Expected the kinds of {len(norms)} norms as "{prefix}norm_kinds", found {kinds}. '
            "Build the head as you did when the state was saved."
        )
    for norm, kind in zip(norms, kinds, strict=True):
        norm.set_kind(KINDS[int(kind)], next(head.parameters()))


class Conv(MLP):
    """`convs` times a conv of kernel 3, a norm and a ReLU, and then the `MLP`.

    The convs have `channels`, by default as many as the layer. `norm` has the values of
    `MLP`'s, and is BatchNorm by default.

    >>> import torch
    >>> Conv(10)(torch.ones(4, 8, 5, 5)).shape
    torch.Size([4, 10])
    """

    def __init__(
        self,
        outputs: int,
        hidden: Sequence[int] = (256,),
        *,
        norm: Kind = "batch",
        convs: int = 1,
        channels: int | None = None,
        cells: int | None = 3,
        channel_dim: int | None = None,
    ) -> None:
        super().__init__(outputs, hidden, norm=norm, cells=cells, channel_dim=channel_dim)
        self.channels = None if channels is None else _checks.count(channels, "channels")
        numbers = range(_checks.count(convs, "convs"))
        self.convs = nn.ModuleList(LazyLayer(100 + i, self.channels, bias=False) for i in numbers)
        self.norms = nn.ModuleList(Norm(norm, self.channels) for _ in numbers)

    def _features(self, maps: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor | None]:
        layers: Any = zip(self.convs, self.norms, strict=True)
        for conv, norm in layers:
            conv.size_for(maps, self.channels or maps.shape[1])
            maps = norm(conv.transform(maps), valid).relu()
        return maps, valid


class _Downsampling(MLP):
    """A head whose grid depends on the size of the maps, so it cannot leave padding out."""

    def forward(self, output: Tensor, mask: Any = None) -> Tensor:
        if mask is not None and (shape := flags_of(mask).shape) != output.shape[:1]:
            raise TypeError(
                f"There is a mask of shape {tuple(shape)}, but {type(self).__name__} can mask "
                "only whole samples, and would read the padding. Use sg.heads.Conv or the default "
                "head. If nothing is padded, pass mask=False to attach."
            )
        return super().forward(output, mask)


def _valid_for(maps: Tensor, valid: Tensor | None) -> Tensor | None:
    """A mask of whole samples, at the size of `maps`."""
    return valid_in(maps, any_valid(valid))


class Pyramid(_Downsampling):
    """Convs of stride 2 shrink the maps to at most `side` cells an axis; then the mean, and an MLP.

    Each conv doubles the channels, up to `widest`, and is followed by a norm and a ReLU. So an
    early layer gets a deep head, and a late one a shallow head. The first output fixes the depth.
    `norm` is as in `Conv`. A stride cannot skip padding, so a mask may only name whole samples.

    >>> import torch
    >>> Pyramid(10)(torch.ones(4, 8, 32, 32)).shape
    torch.Size([4, 10])
    """

    def __init__(
        self,
        outputs: int,
        hidden: Sequence[int] = (256,),
        *,
        norm: Kind = "batch",
        side: int = 4,
        widest: int = 256,
        channel_dim: int | None = None,
    ) -> None:
        super().__init__(outputs, hidden, norm=norm, cells=1, channel_dim=channel_dim)
        self.side, self.widest = _checks.count(side, "side"), _checks.count(widest, "widest")
        self.convs = nn.ModuleList(LazyLayer(200 + i, bias=False) for i in range(_MOST_HALVINGS))
        self.norms = nn.ModuleList(Norm(norm) for _ in range(_MOST_HALVINGS))

    def _features(self, maps: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor | None]:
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
            maps = conv.transform(maps, stride=2)
            maps = norm(maps, valid := _valid_for(maps, valid)).relu()
        return maps, valid


class DGL(_Downsampling):
    """The head of decoupled greedy learning (Belilovsky et al. 2020).

    It averages the maps to a quarter of each side, but to no fewer than 2 cells. Then come `convs`
    convs of kernel 1, an average to 2 cells an axis, and the `hidden` linear layers. Each layer has
    a norm and a ReLU. `norm` is as in `Conv`, and a mask may only name whole samples.

    The defaults are the published ones: the convs have as many `channels` as the layer, and three
    hidden layers are as wide as their input.

    >>> import torch
    >>> DGL(10)(torch.ones(4, 8, 32, 32)).shape
    torch.Size([4, 10])
    """

    def __init__(
        self,
        outputs: int,
        hidden: Sequence[int] | None = None,
        *,
        norm: Kind = "batch",
        convs: int = 3,
        channels: int | None = None,
        channel_dim: int | None = None,
    ) -> None:
        given = () if hidden is None else hidden
        super().__init__(outputs, given, norm=norm, cells=2, channel_dim=channel_dim)
        layers: Any = self.layers
        widths = [None] * 3 if hidden is None else [layer.rows for layer in layers[:-1]]
        self._build(widths, outputs, norm, scaled=True)
        self.channels = None if channels is None else _checks.count(channels, "channels")
        numbers = range(_checks.count(convs, "convs", least=0))
        self.convs = nn.ModuleList(LazyLayer(300 + i, self.channels, bias=False) for i in numbers)
        self.norms = nn.ModuleList(Norm(norm, self.channels) for _ in numbers)

    def _features(self, maps: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor | None]:
        maps = averaged(maps, [max((n + 3) // 4, min(n, 2)) for n in maps.shape[2:]])
        valid = _valid_for(maps, valid)
        layers: Any = zip(self.convs, self.norms, strict=True)
        for conv, norm in layers:
            conv.size((self.channels or maps.shape[1], maps.shape[1]), maps)
            maps = norm(pointwise(maps, conv.weight), valid).relu()
        return maps, valid
