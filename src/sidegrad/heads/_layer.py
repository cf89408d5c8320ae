"""One layer of a head, which sizes itself on the first output that it sees."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._layout import channels_first
from sidegrad._masks import any_valid, valid_in, valid_mean, zeroed
from sidegrad._resizing import MOST_AXES, averaged, keeping_only_shapes, pooled
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.precision import at_least_float32, for_weight
from sidegrad._torch.randomness import private_generator, uniform
from sidegrad._torch.sizing import SIZE_FIRST, LazyModule, UnsizedParameter, fill, has_no_size
from sidegrad.heads._stored import Misfits, Shapes, chain_misfits

_LAYERS = (F.linear, F.conv1d, F.conv2d, F.conv3d)


def head_maps(output: Tensor, channel_dim: int | None) -> Tensor:
    """`channels_first`, for a head that pools or convolves."""
    maps = channels_first(output, channel_dim)
    if maps.ndim - 2 > MOST_AXES:
        raise ValueError(
            f"The default head pools at most {MOST_AXES} position axes, found an output of "
            f"shape {tuple(output.shape)}. Pass a head of your own."
        )
    return maps


def shrunk(output: Tensor, channel_dim: int | None, cells: int, mask: Any) -> tuple[Tensor, Any]:
    """`output` and its mask after pooling, in its layout, if that makes it smaller."""
    maps = head_maps(output, channel_dim)
    grid, valid = [cells] * (maps.ndim - 2), valid_in(maps, mask)
    if maps.shape[2:].numel() <= cells ** len(grid):
        return output, mask
    if valid is None:
        with keeping_only_shapes(maps, grid):
            small = averaged(maps, grid)
    else:
        small = pooled(maps, grid, valid).view(*maps.shape[:2], *grid)
    return small if channel_dim in (None, 1) else small.movedim(1, channel_dim), any_valid(valid)


class LazyLayer(LazyModule):
    """The weight and bias of one layer of a head. `stream` seeds its initial values.

    `rows` is the number of its outputs, if that does not depend on the input.
    """

    pools = False  # whether it gets several cells of each channel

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
        self.weight.rank = 1 if constant == 1 else 2  # a norm, or else a matrix at least

    def _rows_for(self, shape: tuple[int, ...]) -> int | None:
        return self.rows

    def stored_misfits(self, shapes: Shapes, channels: int | None) -> Misfits:
        return chain_misfits([("", self)], shapes, channels, "" if self.pools else "none")

    def size(self, shape: tuple[int, ...], like: Tensor) -> None:
        """Give the weight `shape`, or check that it has it."""
        if has_no_size(self.weight):
            self._draw(shape, like)
        elif self.weight.shape != shape:
            raise ValueError(
                f"The head was sized for a weight of {tuple(self.weight.shape)}, but an output of "
                f"shape {tuple(like.shape)} needs {shape}. Use one objective for each width."
            )

    def leave_unused(self, like: Tensor) -> None:
        if has_no_size(self.weight) or self.weight.requires_grad:
            self.size((0,), like)
            for parameter in (self.bias, self.weight):
                if parameter is not None:
                    parameter.requires_grad_(False)

    def size_for(self, maps: Tensor, outputs: int, inputs: int | None = None) -> None:
        """Size a conv with kernels of 3 over the positions of `maps`; with none, a linear map."""
        inputs = maps.shape[1] if inputs is None else inputs
        self.size((outputs, inputs, *[3] * (maps.ndim - 2)), maps)

    def transform(self, input: Tensor, stride: int = 1) -> Tensor:
        options = {"padding": 1, "stride": stride} if self.weight.ndim > 2 else {}
        layer: Callable[..., Tensor] = _LAYERS[self.weight.ndim - 2]
        return layer(for_weight(input, self.weight), self.weight, self.bias, **options)

    def normalise(self, input: Tensor, valid: Tensor | None = None) -> Tensor:
        """BatchNorm with no running statistics, for the heads that are used only in training."""
        if valid is None:
            return F.batch_norm(input, None, None, self.weight, self.bias, training=True)
        axes, shape = [0, *range(2, input.ndim)], (-1, *[1] * (input.ndim - 2))
        input = at_least_float32(input)
        centred = input - valid_mean(input, valid, axes)
        normal = centred * (valid_mean(centred.square(), valid, axes) + 1e-5).rsqrt()
        assert self.bias is not None
        return zeroed(normal * self.weight.view(shape) + self.bias.view(shape), valid)

    @uncompiled(SIZE_FIRST)
    def _draw(self, shape: tuple[int, ...], like: Tensor) -> None:
        generator = private_generator(purpose=self.stream)
        bound = max(torch.Size(shape[1:]).numel(), 1) ** -0.5  # nn.Linear's distribution
        weight, bias = self._first_values(shape, bound, generator)
        if self.bias is not None and has_no_size(self.bias):
            fill(self.bias, bias, like)
        fill(self.weight, weight, like)  # last, since it says whether the layer has its size

    def _first_values(
        self, shape: tuple[int, ...], bound: float, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        if self.constant is None:
            return uniform(shape, bound, generator), uniform(shape[:1], bound, generator)
        return torch.full(shape, self.constant, device="cpu"), torch.zeros(shape[:1], device="cpu")


def pointwise(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear` along axis 1, by the operator that suits the memory format."""
    input = for_weight(input, weight)
    if input.ndim == 4 and input.stride(1) == 1 and input.numel():
        return F.conv2d(input, weight[:, :, None, None], bias)
    if input.ndim == 2 or input.stride(1) == 1:  # the channels lie last in memory
        return F.linear(input.movedim(1, -1), weight, bias).movedim(-1, 1)
    factors = weight.expand(len(input), -1, -1), input.flatten(2)
    found = torch.bmm(*factors) if bias is None else torch.baddbmm(bias[:, None], *factors)
    return found.view(*found.shape[:2], *input.shape[2:])


class Pointwise(LazyLayer):
    """A linear map of the channels at each position."""

    def __init__(self, rows: int | None = None, stream: int = 11) -> None:
        super().__init__(stream, rows)

    def transform(self, input: Tensor, stride: int = 1) -> Tensor:
        return pointwise(input, self.weight, self.bias)

    def rows_of(self, maps: Tensor) -> Tensor:
        """The result as (positions of all samples, outputs)."""
        rows = for_weight(maps, self.weight).movedim(1, -1).flatten(0, -2)
        return F.linear(rows, self.weight, self.bias)


class Regressor(Pointwise):
    """The same, which between equal widths starts as the identity."""

    def _first_values(
        self, shape: tuple[int, ...], bound: float, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        if shape[0] != shape[1]:
            return super()._first_values(shape, bound, generator)
        return torch.eye(shape[0], device="cpu"), torch.zeros(shape[0], device="cpu")


class Connector(Pointwise):
    """The same, and nothing at all between equal widths."""

    def size_for_width(self, maps: Tensor, width: int) -> None:
        is_unused = has_no_size(self.weight) or not self.weight.numel()
        if is_unused and maps.shape[1] == width:
            self.leave_unused(maps)
        else:
            self.size((width, maps.shape[1]), maps)

    def transform(self, input: Tensor, stride: int = 1) -> Tensor:
        return super().transform(input) if self.weight.numel() else input
