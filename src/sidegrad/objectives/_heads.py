"""Heads that size themselves on the first output they see."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.randomness import private_generator, uniform
from sidegrad._torch.sizing import SIZE_FIRST, Late, UnsizedParameter, fill, has_no_size
from sidegrad.objectives._layout import channels_first
from sidegrad.objectives._resizing import MOST_AXES, pooled

Head = Callable[[Tensor], Tensor]

_GRID = 3
WIDTH = 128
_LAYERS = (F.linear, F.conv1d, F.conv2d, F.conv3d)


def check_head(head: object, channel_dim: int | None, name: str = "head") -> None:
    if head is not None and (isinstance(head, type) or not callable(head)):
        raise TypeError(f"{name} must be a module such as nn.Flatten(), found {head!r}.")
    if head is not None and channel_dim is not None:
        raise ValueError(
            f"channel_dim configures the default {name}, and your {name} gets the output as it "
            "is. Pass only one of the two."
        )


def head_maps(output: Tensor, channel_dim: int | None) -> Tensor:
    """`channels_first`, for a head that pools or convolves."""
    maps = channels_first(output, channel_dim)
    if maps.ndim - 2 > MOST_AXES:
        raise ValueError(
            f"The default head pools at most {MOST_AXES} position axes, found an output of "
            f"shape {tuple(output.shape)}. Pass a head of your own."
        )
    return maps


class Layer(Late):
    """The weight and bias of one layer of a head. `stream` tells its random values from others'.

    `rows` is the number of its outputs, if that does not depend on the input.
    """

    def __init__(
        self,
        stream: int,
        rows: int | None = None,
        *,
        bias: bool = True,
        constant: float | None = None,
    ) -> None:
        super().__init__()
        self.stream, self.rows, self.constant = stream, rows, constant
        self.weight = UnsizedParameter()
        self.bias = UnsizedParameter() if bias else None

    def _rows_for(self, shape: tuple[int, ...]) -> int | None:
        return self.rows

    def size(self, shape: tuple[int, ...], like: Tensor) -> None:
        """Give the weight `shape`, or check that it has it."""
        if has_no_size(self.weight):
            self._draw(shape, like)
        elif self.weight.shape != shape:
            raise ValueError(
                f"The head was sized for a weight of {tuple(self.weight.shape)}, but an output of "
                f"shape {tuple(like.shape)} needs {shape}. Use one objective for each width."
            )

    def size_for(self, maps: Tensor, outputs: int, inputs: int | None = None) -> None:
        """Size a conv with kernels of 3 over the positions of `maps`; with none, a linear map."""
        inputs = maps.shape[1] if inputs is None else inputs
        self.size((outputs, inputs, *[3] * (maps.ndim - 2)), maps)

    def transform(self, input: Tensor) -> Tensor:
        options = {"padding": 1} if self.weight.ndim > 2 else {}
        layer: Callable[..., Tensor] = _LAYERS[self.weight.ndim - 2]
        return layer(input.to(self.weight.dtype), self.weight, self.bias, **options)

    def normalise(self, input: Tensor) -> Tensor:
        """BatchNorm on the batch's own statistics. A head serves training, and needs no others."""
        return F.batch_norm(input, None, None, self.weight, self.bias, training=True)

    @uncompiled(SIZE_FIRST)
    def _draw(self, shape: tuple[int, ...], like: Tensor) -> None:
        generator = private_generator(purpose=self.stream)
        bound = max(torch.Size(shape[1:]).numel(), 1) ** -0.5  # nn.Linear's distribution
        for parameter, size, constant in (
            (self.weight, shape, self.constant),
            (self.bias, shape[:1], 0),
        ):
            if parameter is not None and self.constant is None:
                fill(parameter, uniform(size, bound, generator), like)
            elif parameter is not None:
                fill(parameter, torch.full(size, constant or 0, device="cpu"), like)


class PooledProjection(Layer):
    """Average each position axis down to 3 cells, then project linearly to `width` features."""

    def __init__(self, channel_dim: int | None, width: int = WIDTH) -> None:
        super().__init__(stream=2, rows=width)
        self.channel_dim, self.width = channel_dim, width

    def initialize_parameters(self, output: Tensor) -> None:
        """Size the projection for `output`, or check that its size fits."""
        maps = head_maps(output, self.channel_dim)
        features = maps.shape[1] * _GRID ** (maps.ndim - 2)
        if not has_no_size(self.weight) and self.weight.shape[1] != features:
            raise ValueError(
                f"The head was sized for {self.weight.shape[1]} pooled features, found {features} "
                f"in an output of shape {tuple(output.shape)}. Use one objective for each width."
            )
        self.size((self.width, features), output)

    def forward(self, output: Tensor) -> Tensor:
        if has_no_size(self.weight):
            self.initialize_parameters(output)
        maps = channels_first(output, self.channel_dim)
        return self.transform(pooled(maps, [_GRID] * (maps.ndim - 2)))

    def extra_repr(self) -> str:
        return f"grid={_GRID}, out_features={self.width}"


class ConvProjection(nn.Module):
    """InfoPro's head: conv, BatchNorm, ReLU, global average, and an MLP of 128 and 128 units."""

    def __init__(self, channel_dim: int | None) -> None:
        super().__init__()
        self.channel_dim = channel_dim
        self.conv, self.norm = Layer(3, bias=False), Layer(0, constant=1)
        self.hidden, self.last = Layer(4, WIDTH), Layer(5, WIDTH)

    def initialize_parameters(self, output: Tensor) -> None:
        maps = head_maps(output, self.channel_dim)
        self.conv.size_for(maps, maps.shape[1])
        self.norm.size((maps.shape[1],), maps)
        self.hidden.size((WIDTH, maps.shape[1]), maps)
        self.last.size((WIDTH, WIDTH), maps)

    def forward(self, output: Tensor) -> Tensor:
        maps = self.norm.normalise(self.conv.transform(channels_first(output, self.channel_dim)))
        features = pooled(maps.relu(), [1] * (maps.ndim - 2))
        return self.last.transform(self.hidden.transform(features).relu())


def size_head(head: Head, output: Tensor) -> None:
    """Size `head` for `output`, if it is one of ours."""
    if isinstance(head, (PooledProjection, ConvProjection)):
        head.initialize_parameters(output)
