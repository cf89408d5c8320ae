"""Leave padding out. `valid` is None for no mask, or a boolean (samples, 1, *positions)."""

from typing import Any

import torch
from torch import Tensor

from sidegrad._resizing import nearest, refuse_stretched, stride_between
from sidegrad._text import describe
from sidegrad._torch.copying import moved
from sidegrad._torch.private import check

_NO_FLAGS = (
    "A mask must hold booleans, or zeros and ones with 1 for valid. Pass labels != -100 for "
    "labels, arange(length) < lengths[:, None] for lengths, or mask == 0 for an additive mask."
)


def flags_of(mask: Any, may_wait: bool = False) -> Tensor:
    """`mask` as booleans. On a device, other values stop it, unless the host `may_wait`."""
    mask = mask if isinstance(mask, Tensor) else torch.as_tensor(mask, device="cpu")
    if mask.dtype == torch.bool:
        return mask  # type: ignore[no-any-return]
    flags: Tensor = mask != 0
    check((mask == flags).all(), _NO_FLAGS, may_wait)
    return flags


def advanced(flags: Tensor, shift: int) -> Tensor:
    """Each position gets the flag of the one `shift` further on."""
    if not shift:
        return flags
    return torch.cat([flags[:, :, shift:], torch.zeros_like(flags[:, :, :shift])], 2)


def valid_in(maps: Tensor, mask: Any) -> Tensor | None:
    """The user's `mask` for channels-first `maps`. One of an image is resized, as labels are."""
    if mask is None:
        return None
    shape = (len(maps), *maps.shape[2:])
    mask = flags_of(mask)
    if mask.ndim == maps.ndim and mask.shape[1] == 1:
        mask = mask[:, 0]
    if mask.ndim == 1 and len(mask) == len(maps):  # one flag for each whole sample
        mask = mask.view(-1, *[1] * (maps.ndim - 2)).expand(shape)
    is_image = mask.ndim == len(shape) > 2 and len(mask) == len(maps)
    if mask.shape != shape and not is_image:
        if mask.ndim == len(shape) == 2 and len(mask) == len(maps):
            _refuse_strided(shape[1], mask.shape[1])
        raise ValueError(
            f"Expected a mask of shape {shape}, the output's samples and positions, found "
            f"{describe(mask)}. True means valid. Give attach a mask for this layer, as in "
            'mask=sg.targets.Argument("name"), or mask=False for none. Check channel_dim too.'
        )
    refuse_stretched(shape[1:], mask.shape[1:], "mask")
    return nearest(moved(mask, maps.device)[:, None], shape[1:])


def _refuse_strided(ours: int, theirs: int) -> None:
    if theirs > ours and (stride := stride_between(ours, theirs) or 1) > 1:
        raise ValueError(
            f"The mask has {theirs} positions, and the output {ours}. A mask of a sequence is "
            f"never resized. If the model has a stride of {stride} up to this layer, take as many: "
            f"mask=sg.targets.Argument(name, pick=lambda mask: mask[:, ::{stride}][:, :{ours}])."
        )


def padding_for(mask: Tensor, outputs: list[Tensor], layer: str) -> Tensor | None:
    """The call's own mask, unless none of a layer's `outputs` has positions."""
    has_positions = False
    for output in outputs:
        shape, rows = output.shape, (len(mask), mask.shape[:-1].numel())
        if output.ndim < 2 or (
            output.ndim == 2 and mask.ndim > 1 and any(len(output) == n for n in rows)
        ):
            continue
        forms = [shape[:-1], shape[:1] + shape[2:], *([shape[1::-1]] if output.ndim == 3 else [])]
        if not any(mask.shape == form for form in forms):
            raise ValueError(
                f"The call's padding mask of shape {tuple(mask.shape)} does not fit the output of "
                f"{layer}, of shape {tuple(shape)}, so its objective would read the padding. Give "
                'attach a mask for this layer, as in mask=sg.targets.Argument("name"), or '
                "mask=False if it has no padding. After a stride of s, add pick=lambda mask: "
                "mask[:, ::s] to that Argument."
            )
        has_positions = True
    return mask if has_positions else None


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
    valid = flags_of(mask)
    return (valid if per_position or valid.ndim == 1 else valid.flatten(1).any(1)).sum()
