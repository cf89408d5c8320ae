"""Pool and interpolate maps, also where torch must be deterministic."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import permutations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sidegrad._torch.precision import at_least_float32, autocast_off
from sidegrad._torch.private import transforms_active

MOST_AXES = 3
_LONGEST_ON_DEVICE = 2048

Matrix = Callable[[int, int, Tensor], Tensor]


def pooled(maps: Tensor, grid: Sequence[int], valid: Tensor | None = None) -> Tensor:
    """Average `maps` down to `grid`, and flatten each sample. Padding belongs to no cell."""
    if valid is None:
        return averaged(maps, grid).flatten(1)
    if maps.shape[2:] == tuple(grid) and not any(valid.stride()[2:]):  # a mask of whole samples
        return maps.where(valid, 0).flatten(1)
    with autocast_off(maps):
        return _pooled_within(maps, grid, valid)


def keeping_only_shapes(maps: Tensor, grid: Sequence[int]) -> AbstractContextManager[Any]:
    """For pooling, which saves its input for backward and then reads only the shape."""
    if transforms_active() or not can_pool(maps, grid):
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
    if maps.shape[2:] == tuple(size):
        return maps
    with autocast_off(maps):  # which would first make a float32 copy
        if can_pool(maps, size):
            return getattr(F, f"adaptive_avg_pool{len(size)}d")(maps, list(size))  # type: ignore[no-any-return]
        return _by_matrices(maps, size, _pooling_matrix)


def interpolated(maps: Tensor, size: Sequence[int], valid: Tensor | None = None) -> Tensor:
    """In at least float32, as under autocast: CUDA adds up the gradient in the maps' own type."""
    if valid is not None:
        shares = interpolated(valid.to(maps.dtype), size)
        return interpolated(maps.where(valid, 0), size) / shares.where(shares > 0, 1)
    if maps.shape[2:] == tuple(size):
        return maps
    maps = at_least_float32(maps)
    with autocast_off(maps):
        if must_repeat(maps):
            return _by_matrices(maps, size, _interpolating_matrix)
        return _interpolate(maps, list(size))


def nearest(labels: Tensor, size: Sequence[int]) -> Tensor:
    """A mask or a label map at another size, by nearest neighbour."""
    if labels.shape[2:] == tuple(size):
        return labels
    if labels.dtype == torch.bool:
        return (
            F.interpolate(labels.to(torch.uint8 if labels.is_cpu else torch.float32), list(size))
            > 0
        )
    for axis, length in enumerate(size, start=2):  # floats would round large labels
        places = torch.arange(labels.shape[axis], dtype=torch.float32, device=labels.device)
        labels = labels.index_select(axis, F.interpolate(places[None, None], length)[0, 0].long())
    return labels


def refuse_transposed(ours: Sequence[int], theirs: Sequence[int]) -> None:
    """Refuse a target whose axes are in proportion to ours only in another order."""
    if tuple(ours) == tuple(theirs):
        return

    def is_in_proportion(sizes: Sequence[int]) -> bool:
        pairs = list(zip(ours, sizes, strict=True))
        return all(a * d == b * c for a, b in pairs for c, d in pairs)

    if not is_in_proportion(theirs) and any(map(is_in_proportion, permutations(theirs))):
        raise ValueError(
            f"The positions {tuple(theirs)} of the target or mask fit the output's {tuple(ours)} "
            "only if they are transposed. Put its axes in the output's order, as in "
            "target.transpose(-1, -2). If they already are, resize it yourself with F.interpolate."
        )


def must_repeat(maps: Tensor) -> bool:
    """CUDA has no deterministic pooling, interpolation or cross-entropy of maps."""
    return not maps.is_cpu and torch.are_deterministic_algorithms_enabled()


def can_pool(maps: Tensor, size: Sequence[int]) -> bool:
    """MPS pools only sizes that divide, and not in three dimensions.

    On CUDA, backward needs shared memory for each position of the last axis.
    """
    if not maps.is_mps:
        return not must_repeat(maps) and (maps.is_cpu or maps.shape[-1] < _LONGEST_ON_DEVICE)
    divides = all(n % cells == 0 for n, cells in zip(maps.shape[2:], size, strict=True))
    return divides and len(size) < 3 and not must_repeat(maps)


def _interpolate(maps: Tensor, size: list[int]) -> Tensor:
    return F.interpolate(maps, size, mode=("linear", "bilinear", "trilinear")[len(size) - 1])


def _by_matrices(maps: Tensor, size: Sequence[int], matrix: Matrix) -> Tensor:
    """Either operation is a matrix product along every axis."""
    for axis in reversed(range(2, maps.ndim)):
        weights = matrix(maps.shape[axis], size[axis - 2], maps)
        maps = (maps.movedim(axis, -1) @ weights).movedim(-1, axis)
    return maps


def _pooling_matrix(length: int, cells: int, like: Tensor) -> Tensor:
    places, cell = (torch.arange(n, device=like.device) for n in (length, cells))
    inside = (places[:, None] >= cell * length // cells) & (
        places[:, None] * cells < (cell + 1) * length
    )
    return inside.to(like.dtype) / inside.sum(0)


def _interpolating_matrix(length: int, cells: int, like: Tensor) -> Tensor:
    return _interpolate(torch.eye(length, dtype=like.dtype, device=like.device)[None], [cells])[0]


def stride_between(ours: int, theirs: int) -> int | None:
    """The integer that divides the longer size into the shorter, to within a position."""
    short, long = min(ours, theirs), max(ours, theirs)
    least = max(long // max(short, 1), 1)
    return next((s for s in (least, least + 1) if abs(long - s * short) <= s), None)


def refuse_stretched(
    ours: Sequence[int], theirs: Sequence[int], what: str, are_tokens: bool = False
) -> None:
    """Refuse to resize between two sizes unless a stride explains them.

    After a conv without padding, a map covers only the middle of the image. Stretching it would
    pair each position with another one's label.
    """
    if tuple(ours) == tuple(theirs):
        return
    strides = [stride_between(a, b) for a, b in zip(ours, theirs, strict=True)]
    if are_tokens and theirs[0] > ours[0] and (strides[0] or 1) > 1:
        raise ValueError(
            f"Expected {what} for each of the {ours[0]} frames or tokens, found {theirs[0]}. If "
            f"the model has a stride of {strides[0]} before this layer, take as many, as in "
            f"{what}[:, ::{strides[0]}][:, :{ours[0]}]."
        )
    if are_tokens or strides == [1]:
        raise ValueError(
            f"Expected {what} for each of the {ours[0]} tokens, found {theirs[0]}. Drop any class "
            "or virtual tokens, as in pick=lambda output: output[:, 1:], and do not shift the "
            f"{what}. After a conv without padding, crop them."
        )
    refuse_transposed(ours, theirs)
    if None in strides:
        raise ValueError(
            f"No stride gives the positions {tuple(ours)} from those of the {what}, "
            f"{tuple(theirs)}. After a conv without padding, crop the {what} to the middle. If "
            f"the map covers the whole image, resize the {what} with F.interpolate."
        )
