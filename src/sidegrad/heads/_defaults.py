"""The heads that built-in objectives have by default."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from sidegrad._layout import WithAxes, channels_first
from sidegrad._masks import over_positions, valid_in, zeroed
from sidegrad._resizing import interpolated, nearest, pooled
from sidegrad._torch.modules import remember
from sidegrad._torch.precision import for_weight
from sidegrad._torch.sizing import INITIALIZE, has_no_size
from sidegrad.heads._layer import LazyLayer, Pointwise, head_maps

_GRID = 3
_MOST_FEATURES = 4096
_HIDDEN_CHANNELS = 12
WIDTH = 128


class PooledProjection(LazyLayer, WithAxes):
    """Average each position axis down to 3 cells, then project linearly to `width` features.

    It takes fewer cells where 3 would give more than 4,096 features. A stored head keeps its size.
    """

    pools = True
    _sizes: tuple[int, ...] = ()  # the numbers of features that its layer's output can pool to

    def __init__(self, channel_dim: int | None, width: int = WIDTH) -> None:
        super().__init__(stream=2, rows=width)
        self.channel_dim, self.width = channel_dim, width
        self.register_load_state_dict_pre_hook(_take_stored_cells)

    def _cells(self, maps: Tensor) -> int:
        weight, channels, axes = self.weight, int(maps.shape[1]), maps.ndim - 2
        is_sized = not has_no_size(weight)
        if is_sized and weight.shape[1:2] == (channels * _GRID**axes,):
            return _GRID
        sizes = [channels * cells**axes for cells in range(_GRID + 1)]
        if not is_sized:
            remember(self, "_sizes", tuple(sizes[1:]))
        return max([1, *[cells for cells in (2, _GRID) if sizes[cells] <= _MOST_FEATURES]])

    def _can_take(self, shape: tuple[int, ...]) -> bool:
        return len(shape) > 1 and shape[0] == len(self.weight) and shape[1] in self._sizes

    def features(self, output: Tensor) -> int:
        maps = head_maps(output, self._channel_dim(output))
        return int(maps.shape[1] * self._cells(maps) ** (maps.ndim - 2))

    def initialize_parameters(self, output: Tensor) -> None:
        """Size the projection for `output`, or check that its size fits."""
        self._size_for(self.features(output), output)

    def _size_for(self, features: int, output: Tensor) -> None:
        if has_no_size(weight := self.weight):
            self.size((self.width, features), output)
        elif weight.shape[1] != features:
            raise ValueError(
                f"The head was sized for {self.weight.shape[1]} pooled features, found {features} "
                f"in an output of shape {tuple(output.shape)}. Use one objective for each width."
            )

    def forward(self, output: Tensor, mask: Any = None) -> Tensor:
        return self.planned(output, mask)(output)

    def planned(self, output: Tensor, mask: Any = None) -> Callable[[Tensor], Tensor]:
        """Check and size. Returns what does the tensor work, for any output of this form."""
        axis = self._channel_dim(output)
        maps = head_maps(output, axis)
        cells, axes = self._cells(maps), maps.ndim - 2
        grid, valid = [cells] * axes, valid_in(maps, mask)
        self._size_for(maps.shape[1] * cells**axes, output)
        is_small = valid is None and maps.shape[2:] == tuple(grid)
        weight: Tensor = self.weight
        bias = self.bias

        def project(output: Tensor) -> Tensor:
            maps = output if axis in (None, 1) else channels_first(output, axis)
            features = maps.flatten(1) if is_small else pooled(maps, grid, valid)
            matrix = weight if weight.ndim == 2 else weight.flatten(1)
            if features.dtype is not matrix.dtype:
                features = for_weight(features, matrix)
            return F.linear(features, matrix, bias)

        return project

    @property
    def pools_first(self) -> bool:
        return type(self) is PooledProjection

    def pooled_cells(self, output: Tensor) -> int:
        return self._cells(channels_first(output, self._channel_dim(output)))

    def extra_repr(self) -> str:
        return f"out_features={self.width}"


def _take_stored_cells(head: Any, state: dict[str, Any], prefix: str, *_: object) -> None:
    stored = state.get(f"{prefix}weight")
    is_sized = (
        isinstance(stored, Tensor) and not has_no_size(stored) and not has_no_size(head.weight)
    )
    if is_sized and stored.shape != head.weight.shape and head._can_take(stored.shape):  # type: ignore[union-attr]
        head.weight.data, head.weight.grad = head.weight.new_empty(stored.shape), None  # type: ignore[union-attr]


class ConvProjection(WithAxes):
    """InfoPro's head: conv, BatchNorm, ReLU, global average, and an MLP of 128 and 128 units."""

    def __init__(self, channel_dim: int | None) -> None:
        super().__init__()
        self.channel_dim = channel_dim
        self.conv, self.norm = LazyLayer(3, bias=False), LazyLayer(0, constant=1)
        self.hidden, self.last = LazyLayer(4, WIDTH), LazyLayer(5, WIDTH)

    def initialize_parameters(self, output: Tensor) -> None:
        maps = head_maps(output, self._channel_dim(output))
        self.conv.size_for(maps, maps.shape[1])
        self.norm.size((maps.shape[1],), maps)
        self.hidden.size((WIDTH, maps.shape[1]), maps)
        self.last.size((WIDTH, WIDTH), maps)

    def forward(self, output: Tensor, mask: Any = None) -> Tensor:
        self.initialize_parameters(output)
        maps = self._maps(output)
        valid = valid_in(maps, mask)
        maps = self.norm.normalise(self.conv.transform(zeroed(maps, valid)), valid)
        features = over_positions(maps.relu(), valid)
        return self.last.transform(self.hidden.transform(features).relu())


class Logits(PooledProjection):
    """Pools and projects, or is linear at each position. Its weight's shape tells which."""

    def __init__(self) -> None:
        super().__init__(channel_dim=1, width=0)
        self.rows = None

    def _settle(self, output: Tensor) -> None:
        """Its objective gives it the channels first."""

    is_settled, pairs_samples = True, False
    _is_new_map = False  # whether it was drawn, and not loaded, to change the width alone

    def size_for_target(self, maps: Tensor, goal: Tensor) -> None:
        """An output with the target's classes needs no head. One that was stored stays in use."""
        is_unused = has_no_size(self.weight) or not self.weight.numel()
        if is_unused and (maps.ndim, maps.shape[1]) == (goal.ndim, goal.shape[1]):
            self.leave_unused(maps)
        else:
            inputs = maps.shape[1] if goal.ndim > 2 else self.features(maps)
            # Stored as a third axis of the weight.
            is_mean = maps.ndim > goal.ndim and inputs == maps.shape[1]
            if has_no_size(self.weight) and maps.ndim == goal.ndim:
                self._is_new_map = True
            self.size((goal.shape[1], inputs, *[1] * is_mean), maps)

    def refuse_model_output(self, layer: str) -> None:
        """The wrapper calls this if the layer's output is the model's."""
        if self._is_new_map:
            theirs, ours = self.weight.shape[:2]
            raise ValueError(
                f"{layer} gives the model's own {ours} logits, and its target has {theirs}. "
                "SoftTargets will not map one to the other by a new layer. To compare the classes "
                f"that both have, pass pick=lambda logits: logits[:, :{min(ours, theirs)}] to "
                f"{'attach' if ours > theirs else 'the source of the target'}. If the output "
                f"holds features, pass head=sg.heads.MLP({theirs}, ())."
            )

    def logits(self, maps: Tensor, mask: Any) -> Tensor:
        if has_no_size(self.weight):
            raise RuntimeError(f"The head takes its size from a target. {INITIALIZE} first.")
        if not self.weight.numel():
            return maps
        if self.weight.shape[1:] == maps.shape[1:2]:
            return Pointwise.transform(self, zeroed(maps, valid_in(maps, mask)))  # type: ignore[arg-type]
        return self.forward(maps, mask=mask)

    def extra_repr(self) -> str:
        return ""


class Decoder(WithAxes):
    def __init__(self, channel_dim: int | None) -> None:
        super().__init__()
        self.channel_dim = channel_dim
        self.first, self.norm, self.last = (
            LazyLayer(8, bias=False),
            LazyLayer(0, constant=1),
            LazyLayer(9),
        )

    def size(self, output: Tensor, images: Tensor) -> None:
        maps = head_maps(output, self._channel_dim(output))
        if maps.ndim == images.ndim > 2:
            self.first.size_for(maps, _HIDDEN_CHANNELS)
            self.norm.size((_HIDDEN_CHANNELS,), maps)
            self.last.size_for(maps, images.shape[1], _HIDDEN_CHANNELS)
        else:
            self.last.size((images.shape[1:].numel(), maps.shape[1:].numel()), maps)
            for unused in (self.first, self.norm):
                unused.leave_unused(maps)

    def forward(self, output: Tensor, images: Tensor, mask: Any) -> tuple[Tensor, Tensor | None]:
        """The decoded images, and which of their positions are valid."""
        maps = head_maps(output, self._channel_dim(output))
        valid = valid_in(maps, mask)
        shown = None if valid is None else for_images(valid, images)
        if self.last.weight.ndim == 2:
            return self.last.transform(zeroed(maps, valid).flatten(1)).view(images.shape), shown
        maps = zeroed(interpolated(maps, images.shape[2:], valid), shown)
        hidden = self.norm.normalise(self.first.transform(maps), shown)
        return self.last.transform(hidden.relu()), shown


def for_images(valid: Tensor, images: Tensor) -> Tensor:
    if valid.ndim == images.ndim > 2:
        return nearest(valid, images.shape[2:])
    return valid.flatten(1).any(1).view(-1, *[1] * (images.ndim - 1))
