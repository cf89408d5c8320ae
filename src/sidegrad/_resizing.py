"""Pool and interpolate maps, also where torch must be deterministic."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._torch.precision import autocast_off
from sidegrad._torch.private import transforms_active

MOST_AXES = 3

Resize = Callable[[Tensor, list[int]], Tensor]


def pooled(maps: Tensor, grid: Sequence[int], valid: Tensor | None = None) -> Tensor:
    """Average `maps` down to `grid`, and flatten each sample. Padding belongs to no cell."""
    if valid is None:
        return averaged(maps, grid).flatten(1)
    with autocast_off(maps):
        return _pooled_within(maps, grid, valid)


def keeping_only_shapes() -> AbstractContextManager[Any]:
    """For pooling, which saves its input for backward and then reads only the shape."""
    if transforms_active() or torch.are_deterministic_algorithms_enabled():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(
        lambda t: partial(torch.empty_strided, t.shape, t.stride(), dtype=t.dtype, device=t.device),
        lambda blank: blank(),
    )


def _pooled_within(maps: Tensor, grid: Sequence[int], valid: Tensor) -> Tensor:
    maps, counts = maps.where(valid, 0), valid.to(maps.dtype)
    for axis, cells in enumerate(grid, start=2):
        # As adaptive pooling would divide the valid stretch of this axis, for each sample.
        used = valid.movedim(axis, 1).flatten(2).any(2)
        ranks, length = used.cumsum(1)[:, :, None] - 1, used.sum(1)[:, None, None]
        cell = torch.arange(cells, device=maps.device)
        inside = (ranks >= cell * length // cells) & (ranks * cells < (cell + 1) * length)
        # Means, since sums could overflow in half precision.
        shares = inside.to(maps.dtype) / inside.sum(1, keepdim=True).clamp(min=1)
        maps, counts = (
            torch.einsum("s...p,spc->s...c", t.movedim(axis, -1), shares).movedim(-1, axis)
            for t in (maps, counts)
        )
    return (maps / counts.where(counts > 0, 1)).flatten(1)


def averaged(maps: Tensor, size: Sequence[int]) -> Tensor:
    return _resized(maps, size, _pool)


def interpolated(maps: Tensor, size: Sequence[int], valid: Tensor | None = None) -> Tensor:
    if valid is None:
        return _resized(maps, size, _interpolate)
    shares = interpolated(valid.to(maps.dtype), size)
    return interpolated(maps.where(valid, 0), size) / shares.where(shares > 0, 1)


def nearest(valid: Tensor, size: Sequence[int]) -> Tensor:
    """A mask at another size."""
    return valid if valid.shape[2:] == tuple(size) else F.interpolate(valid.float(), list(size)) > 0


def _pool(maps: Tensor, size: list[int]) -> Tensor:
    pool: Resize = getattr(F, f"adaptive_avg_pool{len(size)}d")
    return pool(maps, size)


def _interpolate(maps: Tensor, size: list[int]) -> Tensor:
    return F.interpolate(maps, size, mode=("linear", "bilinear", "trilinear")[len(size) - 1])


def _resized(maps: Tensor, size: Sequence[int], resize: Resize) -> Tensor:
    if maps.shape[2:] == tuple(size):
        return maps
    with autocast_off(maps):  # which would first make a float32 copy
        return _resized_in_own_type(maps, size, resize)


def _resized_in_own_type(maps: Tensor, size: Sequence[int], resize: Resize) -> Tensor:
    if maps.is_cpu or not torch.are_deterministic_algorithms_enabled():
        return resize(maps, list(size))
    # CUDA has no deterministic backward for these. Each is a matrix product along every axis.
    for axis, length in enumerate(size, start=2):
        identity = torch.eye(maps.shape[axis], dtype=maps.dtype, device=maps.device)
        maps = (maps.movedim(axis, -1) @ resize(identity[None], [length])[0]).movedim(-1, axis)
    return maps
