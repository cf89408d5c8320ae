"""Pool and interpolate maps, also where torch must be deterministic."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_AXES = 3

Resize = Callable[[Tensor, list[int]], Tensor]


def pooled(maps: Tensor, grid: Sequence[int]) -> Tensor:
    """Average `maps` down to `grid`, and flatten each sample."""
    return _resized(maps, grid, _pool).flatten(1)


def interpolated(maps: Tensor, size: Sequence[int]) -> Tensor:
    return _resized(maps, size, _interpolate)


def _pool(maps: Tensor, size: list[int]) -> Tensor:
    pool: Resize = getattr(F, f"adaptive_avg_pool{len(size)}d")
    return pool(maps, size)


def _interpolate(maps: Tensor, size: list[int]) -> Tensor:
    return F.interpolate(maps, size, mode=("linear", "bilinear", "trilinear")[len(size) - 1])


def _resized(maps: Tensor, size: Sequence[int], resize: Resize) -> Tensor:
    if maps.shape[2:] == tuple(size):
        return maps
    if maps.is_cpu or not torch.are_deterministic_algorithms_enabled():
        return resize(maps, list(size))
    # CUDA has no deterministic backward for these. Each is a matrix product along every axis.
    for axis, length in enumerate(size, start=2):
        identity = torch.eye(maps.shape[axis], dtype=maps.dtype, device=maps.device)
        maps = (maps.movedim(axis, -1) @ resize(identity[None], [length])[0]).movedim(-1, axis)
    return maps
