"""The heads that built-in objectives have by default."""

from typing import Any

from torch import Tensor

from sidegrad._layout import Axial
from sidegrad._masks import over_positions, valid_in, zeroed
from sidegrad._resizing import interpolated, nearest, pooled
from sidegrad._torch.sizing import INITIALIZE, has_no_size
from sidegrad.heads._layer import Layer, Pointwise, head_maps, shrunk

_GRID = 3
_HIDDEN_CHANNELS = 12
WIDTH = 128


class PooledProjection(Layer, Axial):
    """Average each position axis down to 3 cells, then project linearly to `width` features."""

    def __init__(self, channel_dim: int | None, width: int = WIDTH) -> None:
        super().__init__(stream=2, rows=width)
        self.channel_dim, self.width = channel_dim, width

    def features(self, output: Tensor) -> int:
        maps = head_maps(output, self._channel_dim(output))
        return int(maps.shape[1] * _GRID ** (maps.ndim - 2))

    def initialize_parameters(self, output: Tensor) -> None:
        """Size the projection for `output`, or check that its size fits."""
        features = self.features(output)
        if not has_no_size(self.weight) and self.weight.shape[1] != features:
            raise ValueError(
                f"The head was sized for {self.weight.shape[1]} pooled features, found {features} "
                f"in an output of shape {tuple(output.shape)}. Use one objective for each width."
            )
        self.size((self.width, features), output)

    def forward(self, output: Tensor, mask: Any = None) -> Tensor:
        if has_no_size(self.weight):
            self.initialize_parameters(output)
        maps = self._maps(output)
        return self.transform(pooled(maps, [_GRID] * (maps.ndim - 2), valid_in(maps, mask)))

    @property
    def pools_first(self) -> bool:
        return type(self) is PooledProjection

    def shrunk(self, output: Tensor, mask: Any) -> tuple[Tensor, Any]:
        return shrunk(output, self._channel_dim(output), _GRID, mask)

    def extra_repr(self) -> str:
        return f"grid={_GRID}, out_features={self.width}"


class ConvProjection(Axial):
    """InfoPro's head: conv, BatchNorm, ReLU, global average, and an MLP of 128 and 128 units."""

    def __init__(self, channel_dim: int | None) -> None:
        super().__init__()
        self.channel_dim = channel_dim
        self.conv, self.norm = Layer(3, bias=False), Layer(0, constant=1)
        self.hidden, self.last = Layer(4, WIDTH), Layer(5, WIDTH)

    def initialize_parameters(self, output: Tensor) -> None:
        maps = head_maps(output, self._channel_dim(output))
        self.conv.size_for(maps, maps.shape[1])
        self.norm.size((maps.shape[1],), maps)
        self.hidden.size((WIDTH, maps.shape[1]), maps)
        self.last.size((WIDTH, WIDTH), maps)

    def forward(self, output: Tensor, mask: Any = None) -> Tensor:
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

    is_settled = True

    def size_for_target(self, maps: Tensor, goal: Tensor) -> None:
        """An output of the target's shape needs no head. One that was stored stays in use."""
        is_unused = has_no_size(self.weight) or not self.weight.numel()
        if is_unused and maps.shape[1:] == goal.shape[1:]:
            self.leave_unused(maps)
        else:
            inputs = maps.shape[1] if goal.ndim > 2 else self.features(maps)
            self.size((goal.shape[1], inputs), maps)

    def logits(self, maps: Tensor, mask: Any) -> Tensor:
        if has_no_size(self.weight):
            raise RuntimeError(f"The head takes its size from a target. {INITIALIZE} first.")
        if not self.weight.numel():
            return maps
        if self.weight.shape[1] == maps.shape[1]:
            return Pointwise.transform(self, zeroed(maps, valid_in(maps, mask)))  # type: ignore[arg-type]
        return self.forward(maps, mask=mask)

    def extra_repr(self) -> str:
        return ""


class Decoder(Axial):
    def __init__(self, channel_dim: int | None) -> None:
        super().__init__()
        self.channel_dim = channel_dim
        self.first, self.norm, self.last = Layer(8, bias=False), Layer(0, constant=1), Layer(9)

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
