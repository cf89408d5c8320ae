"""Heads that size themselves on the first output they see."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sidegrad._kernels.labels import as_tensor
from sidegrad._protocol import keywords_of
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.randomness import private_generator, uniform
from sidegrad._torch.sizing import SIZE_FIRST, Late, UnsizedParameter, fill, has_no_size
from sidegrad.objectives._layout import channels_first
from sidegrad.objectives._masks import over_positions, valid_in, valid_mean, zeroed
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

    def normalise(self, input: Tensor, valid: Tensor | None = None) -> Tensor:
        """BatchNorm on the batch's own statistics. A head serves training, and needs no others."""
        if valid is None:
            return F.batch_norm(input, None, None, self.weight, self.bias, training=True)
        axes, shape = [0, *range(2, input.ndim)], (-1, *[1] * (input.ndim - 2))
        centred = input - valid_mean(input, valid, axes)
        normal = centred * (valid_mean(centred.square(), valid, axes) + 1e-5).rsqrt()
        assert self.bias is not None
        return zeroed(normal * self.weight.view(shape) + self.bias.view(shape), valid)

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


class Pointwise(Layer):
    """A linear map of the channels at each position."""

    def __init__(self, rows: int | None = None, stream: int = 11) -> None:
        super().__init__(stream, rows)

    def transform(self, input: Tensor) -> Tensor:
        input = input.to(self.weight.dtype)
        if input.ndim == 2 or input.stride(1) == 1:  # the channels lie last in memory
            return F.linear(input.movedim(1, -1), self.weight, self.bias).movedim(-1, 1)
        assert self.bias is not None
        weights = self.weight.expand(len(input), -1, -1)
        found = torch.baddbmm(self.bias[:, None], weights, input.flatten(2))
        return found.view(*found.shape[:2], *input.shape[2:])


class PooledProjection(Layer):
    """Average each position axis down to 3 cells, then project linearly to `width` features."""

    def __init__(self, channel_dim: int | None, width: int = WIDTH) -> None:
        super().__init__(stream=2, rows=width)
        self.channel_dim, self.width = channel_dim, width

    def features(self, output: Tensor) -> int:
        maps = head_maps(output, self.channel_dim)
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
        maps = channels_first(output, self.channel_dim)
        return self.transform(pooled(maps, [_GRID] * (maps.ndim - 2), valid_in(maps, mask)))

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

    def forward(self, output: Tensor, mask: Any = None) -> Tensor:
        maps = channels_first(output, self.channel_dim)
        valid = valid_in(maps, mask)
        maps = self.norm.normalise(self.conv.transform(zeroed(maps, valid)), valid)
        features = over_positions(maps.relu(), valid)
        return self.last.transform(self.hidden.transform(features).relu())


def size_head(head: Head, output: Tensor) -> None:
    """Size `head` for `output`, if it is one of ours."""
    if isinstance(head, (PooledProjection, ConvProjection)):
        head.initialize_parameters(output)


def through_head(head: Head, output: Tensor, mask: Any) -> tuple[Tensor, Tensor | None]:
    """Run a head that gives one row for each sample. Also returns what is valid, by sample."""
    if mask is None:
        return head(output), None
    flags = (as_tensor(mask) != 0).to(output.device)
    valid = flags.reshape(len(flags), 1, flags.shape[1:].numel())
    if "mask" in keywords_of(head):
        return head(output, mask=flags), valid  # type: ignore[call-arg]
    if flags.shape != output.shape[:1]:
        raise TypeError(
            f"There is a mask of shape {tuple(flags.shape)}, but the head takes none, and would "
            "read the padding. Give the head's forward a keyword `mask`, or use the default head."
        )
    return head(zeroed(output, flags.view(-1, *[1] * (output.ndim - 1)))), valid
