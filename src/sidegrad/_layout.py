"""The axes of a layer's output and of its target, and the grids on which tokens lie."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._masks import valid_in
from sidegrad._resizing import MOST_AXES, refuse_transposed
from sidegrad._torch.axis_tags import TAG, added_tokens, tag_of

Grid = Sequence[int] | None


class WithAxes(nn.Module):
    """An objective or a head that must know the axes of what it is given.

    It reads them from the tags of `_torch/axis_tags.py`, in its first call in a wrapper. Called by
    hand it finds no tags,
    and takes axis 0 for the batch and, unless there are three axes, axis 1 for the channels.
    """

    channel_dim: int | None = None
    pairs_samples = True  # false if its loss would be the same with samples and positions swapped
    _settles_in_first_call = True

    def arrange_local(self, output: Tensor, role: str = "raw") -> Tensor:
        """`output` with its samples on the first axis."""
        axes = axes_for(self, output, role)
        return output.movedim(axes[0], 0) if axes is not None and axes[0] else output

    @property
    def is_settled(self) -> bool:
        return self._has_tracked("output")

    def _settle(self, output: Tensor) -> None:
        """Record the axes now, since their tags are gone by backward."""
        if (axes_for(self, output, "output") or (None, None))[0]:
            raise ValueError(
                f"The samples of an output of shape {tuple(output.shape)} are not on its first "
                "axis. Move them there: give attach pick=lambda output: output.transpose(0, 1)."
            )

    def _channel_dim(self, output: Tensor) -> int | None:
        axes = axes_for(self, output, "output")
        if axes is not None and not axes[0] and axes[1] and output.ndim > 2:
            return axes[1] if self.channel_dim is None else self.channel_dim
        self._settle(output)
        return self._found(output, "output", self.channel_dim, "channel_dim")

    def _maps(self, output: Tensor) -> Tensor:
        """`output` as (samples, channels, *positions)."""
        return channels_first(output, self._channel_dim(output))

    def _valid_beside(self, output: Tensor, mask: Any) -> Tensor | None:
        """The user's `mask`, laid out to broadcast with `output` as that is."""
        self._settle(output)
        return None if mask is None else valid_beside(output, mask, self._channel_dim(output))

    def _found(self, tensor: Tensor, role: str, stated: int | None, option: str) -> int | None:
        """The channel axis. None leaves it to the default, where nothing was ever tracked."""
        axes = axes_for(self, tensor, role)
        if stated is not None or tensor.ndim < 3:
            return stated
        if axes is None and not self._has_tracked(role):
            return None
        if axes is None or not axes[1]:
            raise ValueError(
                f"sidegrad cannot infer which axis of the {role} of shape {tuple(tensor.shape)} "
                f"holds the channels. Pass {option}=1 for feature maps, or {option}=-1 for "
                "tokens. It is an argument of the objective, or of its head if that is from "
                "sg.heads. If the model merges the channels with the samples there, select "
                "another layer."
            )
        return axes[1]

    def _has_tracked(self, role: str) -> bool:
        return hasattr(self, f"_{role}_is_tracked")


def axes_for(part: WithAxes, tensor: Tensor, role: str) -> tuple[int | None, int | None] | None:
    """The batch and channel axes that `part` has seen for tensors of this role and rank."""
    known, name = part.__dict__, f"_{role}_axes_{tensor.ndim}"
    if name not in known and hasattr(tensor, TAG):
        note_axes(part, tensor, role)
    return known.get(name)


def note_axes(part: WithAxes, tensor: Tensor, role: str) -> None:
    """An attribute for each, since the compiler would not see a change to a dict."""
    if (tag := tag_of(tensor)) is None:
        return
    rank, known = tensor.ndim, vars(part)
    if rank == 3 and tag[1] == 2:
        known.setdefault(f"_{role}_added_tokens", added_tokens(tensor))
    known.setdefault(f"_{role}_axes_{rank}", (None, 1) if rank < 3 else tag[:2])
    known[f"_{role}_is_tracked"] = True


def channels_first(output: Tensor, channel_dim: int | None) -> Tensor:
    """View `output` as (samples, channels, *positions)."""
    if channel_dim == 1 and output.ndim > 1:
        return output
    shape = tuple(output.shape)
    if output.ndim < 2:
        raise ValueError(
            f"Expected an output with a batch axis and a channel axis, found shape {shape}. "
            "Call the model on a batch."
        )
    if channel_dim is None:
        if output.ndim == 3:
            raise ValueError(
                f"An output of shape {shape} may be (batch, channels, length) or (batch, tokens, "
                "features). Give the objective, or its head from sg.heads, channel_dim=1 for the "
                "first, or channel_dim=-1 for the second. If it is (batch, views, features), put "
                "the views on the batch axis with pick=lambda y: y.flatten(0, 1), and repeat each "
                "label for its views."
            )
        return output
    if not 0 < abs(channel_dim) < output.ndim:
        raise ValueError(
            f"Expected channel_dim to name an axis after the batch axis, found {channel_dim} for "
            f"an output of shape {shape}. Conv maps have channel_dim=1 and tokens channel_dim=-1."
        )
    return output.movedim(channel_dim, 1)


def samples_of(output: Tensor) -> int:
    """The size of the batch, once `output` is seen to be one."""
    return (output if output.ndim > 1 else channels_first(output, 1)).shape[0]


def valid_beside(output: Tensor, mask: Any, channel_dim: int | None) -> Tensor | None:
    """The user's `mask`, laid out to broadcast with `output` as that is."""
    if mask is None:
        return None
    if channel_dim is None and output.ndim == 3:  # the mask's length tells, unless both fit
        shape = torch.as_tensor(mask).shape[1:]
        fits = [axis for axis in (1, -1) if shape != (output.shape[axis],)]
        channel_dim = fits[0] if fits else None
    valid = valid_in(channels_first(output, channel_dim), mask)
    return None if valid is None else valid.movedim(1, channel_dim or 1)


def checked_grid(grid: Grid, what: str) -> Grid:
    if grid is None:
        return None
    if not isinstance(grid, tuple | list) or not 0 < len(grid) <= MOST_AXES:
        raise ValueError(f"{what} must be a tuple such as (14, 14), found {grid!r}.")
    return tuple(size if size == -1 else _checks.count(size, what) for size in grid)


def without_prefix(maps: Tensor, prefix: int, option: str) -> Tensor:
    """Channels-first tokens, without class tokens, registers and their like."""
    if prefix and (maps.ndim != 3 or maps.shape[2] <= prefix):
        raise ValueError(
            f"{option}={prefix} needs more tokens than that, found the positions "
            f"{tuple(maps.shape[2:])}."
        )
    return maps[:, :, prefix:] if prefix else maps


def on_one_grid(ours: Tensor, theirs: Tensor, grids: tuple[Grid, Grid]) -> tuple[Tensor, Tensor]:
    """View two batches of channels-first maps or tokens with equally many position axes."""
    a, b = _laid(ours, grids[0], "grid"), _laid(theirs, grids[1], "target_grid")
    if a.shape[2:] == b.shape[2:]:
        return a, b
    a = a if grids[0] else _like(a, b)
    b = b if grids[1] else _like(b, a)
    are_lines = a.ndim == 3 and not (grids[0] or grids[1])
    if a.ndim != b.ndim or are_lines or a.ndim - 2 > MOST_AXES:
        raise ValueError(
            f"The output's positions {tuple(a.shape[2:])} do not fit the target's "
            f"{tuple(b.shape[2:])}. Drop any class token, registers or virtual tokens with "
            "prefix_tokens= or target_prefix_tokens=, and give the shapes of the rest with "
            "grid=(h, w) and target_grid=(h, w). For a signal that may be averaged along its one "
            "axis, pass grid=(-1,)."
        )
    refuse_transposed(a.shape[2:], b.shape[2:])
    return a, b


def _laid(maps: Tensor, grid: Grid, option: str) -> Tensor:
    if grid is None:
        return maps
    cells, count = abs(math.prod(grid)), maps.shape[2:].numel()
    if maps.ndim != 3 or (count % cells if -1 in grid else count != cells):
        raise ValueError(
            f"{option}={grid} does not fit the positions {tuple(maps.shape[2:])}. It is for "
            "tokens, and counts those that are left after the prefix."
        )
    return torch.unflatten(maps, 2, grid)


def _like(tokens: Tensor, other: Tensor) -> Tensor:
    """View tokens as a feature map if they fill a grid of the same proportions."""
    if tokens.ndim != 3 or other.ndim < 4 or not other.shape[2:].numel():
        return tokens
    sizes, count = [int(size) for size in other.shape[2:]], int(tokens.shape[2])
    ratio = (count / math.prod(sizes)) ** (1 / len(sizes))
    grid = [round(size * ratio) for size in sizes]
    fits = all(a * sizes[0] == b * grid[0] for a, b in zip(grid, sizes, strict=True))
    return tokens.unflatten(2, grid) if fits and math.prod(grid) == count else tokens
