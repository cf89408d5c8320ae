"""The normalisation layers of heads."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sidegrad._masks import valid_mean, zeroed
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.precision import at_least_float32
from sidegrad._torch.sizing import (
    SIZE_FIRST,
    LazyModule,
    UnsizedParameter,
    fill,
    has_no_size,
    unsized_buffer,
)

Kind = Literal["batch", "sample"] | None
KINDS: tuple[Kind, ...] = (None, "sample", "batch")  # a state_dict holds the index

_EPS = 1e-5


class Norm(LazyModule):
    """BatchNorm for "batch", GroupNorm with one group for "sample", or no normalisation.

    Its parameters do not depend on `kind`. So a head can take the kind of a stored state, and an
    optimizer that was built before loading still holds the right parameters.
    """

    def __init__(
        self, kind: Kind, channels: int | None = None, *, weight: bool = True, bias: bool = True
    ) -> None:
        super().__init__()
        self.kind: Kind = None
        self.channels = channels
        self.weight = UnsizedParameter() if weight else None
        self.bias = UnsizedParameter() if bias else None
        self.batch: Any = None
        self.set_kind(kind)

    def set_kind(self, kind: Kind, like: Tensor | None = None) -> None:
        if kind != self.kind:
            self.kind = kind
            self.batch = _BatchNorm(like).train(self.training) if kind == "batch" else None

    def leave_unused(self, like: Tensor) -> None:
        self._size(0, like)
        if self.weight is not None and self.weight.requires_grad:
            self.requires_grad_(False)

    def forward(self, maps: Tensor, valid: Tensor | None = None, bias: Any = None) -> Tensor:
        """`bias` is that of the layer before, which BatchNorm would cancel if it came first."""
        self._size(maps.shape[1], maps)
        bias, batch = self.bias if bias is None else bias, self.batch
        if valid is None and self.kind is not None and not isinstance(batch, nn.SyncBatchNorm):
            # Several of torch's kernels fail on a bias without a weight.
            weight = torch.ones_like(bias) if self.weight is None else self.weight
            if batch is not None:
                return batch(maps, None, weight, bias)  # type: ignore[no-any-return]
            return F.group_norm(maps.contiguous(), 1, weight, bias, _EPS)
        if isinstance(batch, nn.SyncBatchNorm) and valid is not None:
            raise TypeError(
                "The head has SyncBatchNorm, which cannot leave out padding. Convert only "
                'net.model, or build the head with norm="sample".'
            )
        if batch is not None:
            maps = batch(maps) if valid is None else batch(at_least_float32(maps), valid)
        elif self.kind == "sample":
            maps = _standardised(at_least_float32(maps), valid, [*range(1, maps.ndim)])[0]
        maps = maps if self.weight is None else maps * _per_channel(self.weight, maps)
        return zeroed(maps + _per_channel(bias, maps), valid)

    def _size(self, channels: int, like: Tensor) -> None:
        tensors = [(self.weight, 1.0), (self.bias, 0.0)]
        if self.batch is not None:
            tensors += [(self.batch.running_var, 1.0), (self.batch.running_mean, 0.0)]
        for tensor, value in tensors:
            if tensor is not None and has_no_size(tensor):
                _fill(tensor, channels, value, like)

    def _rows_for(self, shape: tuple[int, ...]) -> int | None:
        return self.channels

    def extra_repr(self) -> str:
        return repr(self.kind)


class _BatchNorm(nn.BatchNorm1d):
    """For maps of any rank, with a mask. As torch's class, `update_bn` and its like find it."""

    def __init__(self, like: Tensor | None) -> None:
        options: Any = (None, None) if like is None else (like.dtype, like.device)
        super().__init__(0, _EPS, affine=False, device=options[1])
        self.running_mean, self.running_var = unsized_buffer(*options), unsized_buffer(*options)

    def forward(
        self, maps: Tensor, valid: Tensor | None = None, weight: Any = None, bias: Any = None
    ) -> Tensor:
        running: tuple[Any, Any] = self.running_mean, self.running_var
        momentum = self._count_batch(maps) if self.training else 0.0
        if valid is None:
            return F.batch_norm(maps, *running, weight, bias, self.training, momentum, self.eps)
        if not self.training:
            return F.batch_norm(zeroed(maps, valid), *running, eps=self.eps)
        maps, mean, variance = _standardised(maps, valid, [0, *range(2, maps.ndim)])
        count = valid.sum().to(variance.dtype)
        unbiased = variance * count / (count - 1).clamp(min=1)
        for old, new in zip(running, (mean, unbiased), strict=True):
            old.lerp_(new.detach().flatten().to(old.dtype).where(count > 1, old), momentum)
        return maps

    def _count_batch(self, maps: Tensor) -> float:
        """Returns this batch's weight in the running statistics."""
        if maps.numel() == maps.shape[1]:
            raise ValueError(
                "The head has BatchNorm, which needs more than one sample in training, and got a "
                "batch of one. Pass drop_last=True to your DataLoader, or build the head with "
                'norm="sample".'
            )
        batches: Any = self.num_batches_tracked
        batches.add_(1)
        return 1 / float(batches) if self.momentum is None else self.momentum

    def extra_repr(self) -> str:
        return ""


def _standardised(maps: Tensor, valid: Tensor | None, axes: list[int]) -> tuple[Tensor, ...]:
    """`maps` with zero mean and unit variance over what is valid, and those two as they were."""
    mean = valid_mean(maps, valid, axes)
    centred = zeroed(maps - mean, valid)
    variance = valid_mean(centred.square(), valid, axes)
    return centred * (variance + _EPS).rsqrt(), mean, variance


def _per_channel(values: Tensor, maps: Tensor) -> Tensor:
    return values.view(-1, *[1] * (maps.ndim - 2))


@uncompiled(SIZE_FIRST)
def _fill(tensor: Tensor, channels: int, value: float, like: Tensor) -> None:
    fill(tensor, torch.full((channels,), value, device="cpu"), like)
