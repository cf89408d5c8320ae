"""Leave padding out. `valid` is None for no mask, or a boolean (samples, 1, *positions)."""

from typing import Any

import torch
from torch import Tensor

from sidegrad._text import describe


def valid_in(maps: Tensor, mask: Any) -> Tensor | None:
    """The user's `mask` for channels-first `maps`, on their device."""
    if mask is None:
        return None
    shape = (len(maps), *maps.shape[2:])
    mask = mask if isinstance(mask, Tensor) else torch.as_tensor(mask, device="cpu")
    if mask.ndim == maps.ndim and mask.shape[1] == 1:
        mask = mask[:, 0]
    if mask.ndim == 1 and len(mask) == len(maps):  # one flag for each whole sample
        mask = mask.view(-1, *[1] * (maps.ndim - 2)).expand(shape)
    if mask.shape != shape:
        raise ValueError(
            f"Expected a mask of shape {shape}, the output's samples and positions, found "
            f"{describe(mask)}. Nonzero means valid. Check channel_dim too."
        )
    valid: Tensor = (mask != 0).to(maps.device, non_blocking=mask.is_cpu)
    return valid[:, None]


def zeroed(maps: Tensor, valid: Tensor | None) -> Tensor:
    """`maps` with zeros for padding, whatever that held."""
    return maps if valid is None else maps.where(valid, 0)


def any_valid(valid: Tensor | None) -> Tensor | None:
    """Which samples have a valid position."""
    return None if valid is None else valid.flatten(1).any(1)


def valid_mean(values: Tensor, valid: Tensor | None, dim: Any = None) -> Tensor:
    """The float32 mean over what is valid, or zero if nothing is. With `dim`, axes are kept."""
    keep, dtype = dim is not None, torch.promote_types(values.dtype, torch.float32)
    if valid is None:
        return (values.mean if values.numel() else values.sum)(dim, keep, dtype=dtype)
    count = valid.expand_as(values).sum(dim, keep).clamp(min=1)
    return zeroed(values, valid).sum(dim, keep, dtype=dtype) / count


def over_positions(maps: Tensor, valid: Tensor | None) -> Tensor:
    """Each channel's mean, as (samples, channels)."""
    if maps.ndim == 2:
        return zeroed(maps, valid)
    if valid is None and maps.numel():
        return maps.flatten(2).mean(2)  # it adds up in float32, and its backward stays in the type
    return valid_mean(maps.flatten(2), None if valid is None else valid.flatten(2), 2)[..., 0]


def count_of(mask: Any, per_position: bool) -> Tensor | None:
    """How many positions, or how many samples, a mask leaves. None for no mask."""
    if mask is None:
        return None
    valid = torch.as_tensor(mask) != 0
    return (valid if per_position or valid.ndim == 1 else valid.flatten(1).any(1)).sum()
