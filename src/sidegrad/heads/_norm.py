"""The normalisation layers of heads."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._masks import valid_mean, zeroed
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.precision import at_least_float32
from sidegrad._torch.sizing import (
    SIZE_FIRST,
    Late,
    UnsizedParameter,
    fill,
    has_no_size,
    unsized_buffer,
)

Kind = Literal["batch", "sample"] | None
KINDS: tuple[Kind, ...] = (None, "sample", "batch")  # a state_dict holds the index

_EPS, _MOMENTUM = 1e-5, 0.1  # as in nn.BatchNorm2d
_INITIAL = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}


class Norm(Late):
    """BatchNorm for "batch", GroupNorm with one group for "sample", or no normalisation.

    Its parameters do not depend on `kind`. So a head can take the kind of a stored state, and an
    optimizer that was built before loading still holds the right parameters.
    """

    running_mean: Tensor | None
    running_var: Tensor | None

    def __init__(
        self, kind: Kind, channels: int | None = None, *, weight: bool = True, bias: bool = True
    ) -> None:
        super().__init__()
        self.kind: Kind = None
        self.channels = channels
        self.weight = UnsizedParameter() if weight else None
        self.bias = UnsizedParameter() if bias else None
        self.register_buffer("running_mean", None)
        self.register_buffer("running_var", None)
        self.set_kind(kind)

    def set_kind(self, kind: Kind, like: Tensor | None = None) -> None:
        if kind == self.kind:
            return
        self.kind = kind
        options: Any = () if like is None else (like.dtype, like.device)
        self.running_mean, self.running_var = (
            unsized_buffer(*options) if kind == "batch" else None for _ in range(2)
        )

    def leave_unused(self, like: Tensor) -> None:
        self._size(0, like)
        if self.weight is not None and self.weight.requires_grad:
            self.requires_grad_(False)

    def forward(self, maps: Tensor, valid: Tensor | None = None, bias: Any = None) -> Tensor:
        """`bias` is that of the layer before, which BatchNorm would cancel if it came first."""
        self._size(maps.shape[1], maps)
        bias = self.bias if bias is None else bias
        if self.kind == "batch" and self.training and maps.numel() == maps.shape[1]:
            raise ValueError(
                "The head has BatchNorm, which needs more than one sample in training, and got a "
                "batch of one. Pass drop_last=True to your DataLoader, or build the head with "
                'norm="sample".'
            )
        if valid is None and self.kind == "sample":
            return F.group_norm(maps.contiguous(), 1, self._scale(bias), bias, _EPS)
        if valid is None and self.kind == "batch" and maps.numel():
            statistics = self.running_mean, self.running_var
            return F.batch_norm(
                maps, *statistics, self._scale(bias), bias, self.training, _MOMENTUM, _EPS
            )
        if self.kind is not None:
            maps = self._normalised(at_least_float32(maps), valid)
        shape = (-1, *[1] * (maps.ndim - 2))
        maps = maps if self.weight is None else maps * self.weight.view(shape)
        return zeroed(maps + bias.view(shape), valid)

    def _scale(self, bias: Tensor) -> Tensor:
        """Several of torch's kernels fail on a bias without a weight."""
        return torch.ones_like(bias) if self.weight is None else self.weight

    def _normalised(self, maps: Tensor, valid: Tensor | None) -> Tensor:
        """By the statistics of the valid positions only."""
        running: Any = self.running_mean, self.running_var
        axes = [0 if self.kind == "batch" else 1, *range(2, maps.ndim)]
        if self.kind == "batch" and (not self.training or valid is None):  # or an empty batch
            mean, variance = (t.view(-1, *[1] * (maps.ndim - 2)) for t in running)
            return (zeroed(maps, valid) - mean) * (variance + _EPS).rsqrt()  # type: ignore[no-any-return]
        mean = valid_mean(maps, valid, axes)
        centred = zeroed(maps - mean, valid)
        variance = valid_mean(centred.square(), valid, axes)
        if self.kind == "batch" and valid is not None:
            count = valid.sum().to(variance.dtype)
            unbiased = variance * count / (count - 1).clamp(min=1)
            for old, new in zip(running, (mean, unbiased), strict=True):
                old.lerp_(new.detach().flatten().to(old.dtype).where(count > 1, old), _MOMENTUM)
        return centred * (variance + _EPS).rsqrt()

    def _size(self, channels: int, like: Tensor) -> None:
        for name in _INITIAL:
            if (tensor := getattr(self, name)) is not None and has_no_size(tensor):
                self._fill(name, channels, like)

    @uncompiled(SIZE_FIRST)
    def _fill(self, name: str, channels: int, like: Tensor) -> None:
        fill(getattr(self, name), torch.full((channels,), _INITIAL[name], device="cpu"), like)

    def _rows_for(self, shape: tuple[int, ...]) -> int | None:
        return self.channels

    def extra_repr(self) -> str:
        return repr(self.kind)
