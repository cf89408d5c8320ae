"""What the objectives with a tensor as their target share: its axes, its grid and its levels."""

from typing import Any

from torch import Tensor

from sidegrad import _checks
from sidegrad._layout import (
    Grid,
    WithAxes,
    channels_first,
    checked_grid,
    on_one_grid,
    samples_of,
    without_prefix,
)
from sidegrad._masks import count_of, over_positions, valid_in, zeroed
from sidegrad._resizing import averaged, nearest
from sidegrad._text import describe
from sidegrad.heads._calling import run_dense_head
from sidegrad.heads._layer import Pointwise
from sidegrad.objectives._levels import ForLevels
from sidegrad.objectives._rounding import Shared


class Matching(Shared, ForLevels, WithAxes):
    has_target_per_level = True
    _per_position = True  # whether the latest target made the loss a mean over positions

    def __init__(
        self,
        channel_dim: int | None,
        target_channel_dim: int | None,
        grids: tuple[Grid, Grid] = (None, None),
        prefixes: tuple[int, int] = (0, 0),
    ) -> None:
        super().__init__()
        self.channel_dim, self.target_channel_dim = channel_dim, target_channel_dim
        self.grid, self.target_grid = map(checked_grid, grids, ("grid", "target_grid"))
        self.prefix_tokens = _checks.count(prefixes[0], "prefix_tokens", least=0)
        self.target_prefix_tokens = _checks.count(prefixes[1], "target_prefix_tokens", least=0)

    def count_local(self, target: Any, mask: Any = None) -> Tensor | None:
        """How many valid positions, or samples, the loss is a mean over."""
        mask = mask if mask is None or not self.prefix_tokens else mask[:, self.prefix_tokens :]
        return count_of(mask, self._per_position)

    def _target(self, output: Tensor, target: object) -> Tensor:
        """With its samples first, and detached unless it is to be trained."""
        if not isinstance(output, Tensor):
            raise TypeError(
                f"Expected one tensor as the output, found {describe(output)}. For a loss on each "
                'of several, name them in a tuple, as in pick=("0", "1").'
            )
        if not isinstance(target, Tensor) or not target.is_floating_point() or target.ndim < 2:
            raise TypeError(
                "Expected a batch of floating-point features as the target, found "
                f"{describe(target)}. Pass target=sg.targets.Teacher(model) or Layer(name) "
                "to attach, with a pick if that layer returns more than a tensor."
            )
        target = self.arrange_local(target, "raw_target")
        if len(target) != samples_of(output):
            raise ValueError(
                f"Expected a target for each of the {len(output)} samples, found "
                f"{describe(target)}. Check that both have their samples on the first axis."
            )
        return target if getattr(self, "_trains_target", False) else Tensor.detach(target)

    def _goal(self, output: Tensor, target: object) -> Tensor:
        """The target, channels first and with no prefix."""
        target = self._target(output, target)
        axis = self._found(target, "target", self.target_channel_dim, "target_channel_dim")
        if axis is None:  # it is the user's own, and so laid out as the docs say
            alike = target.ndim == output.ndim
            axis = self._channel_dim(output) if alike else -1 if target.ndim == 3 else None
        goal = channels_first(target, axis).to(output.device)
        return without_prefix(goal, self.target_prefix_tokens, "target_prefix_tokens")

    def _tokens(self, output: Tensor, mask: Any) -> tuple[Tensor, Tensor | None]:
        """The output, channels first and with no prefix, and what is valid in it."""
        maps = self._maps(output)
        valid, prefix = valid_in(maps, mask), self.prefix_tokens
        maps = without_prefix(maps, prefix, "prefix_tokens")
        return maps, valid[:, :, prefix:] if prefix and valid is not None else valid

    def _on_one_grid(self, maps: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens may fill a grid by chance, as 7 x 9 patches and a class token do one of 8 x 8."""
        if maps.ndim != goal.ndim and min(maps.ndim, goal.ndim) == 3:
            role, side = ("output", "") if maps.ndim == 3 else ("target", "target_")
            added = getattr(self, f"_{role}_added_tokens", 0)
            if (
                getattr(self, f"{side}grid") is None
                and getattr(self, f"{side}prefix_tokens") < added
            ):
                raise ValueError(
                    f"The model has joined {added} tokens, such as a class token, to those of the "
                    f"{role}, so they form no map. Pass {side}prefix_tokens={added}, and give "
                    f"the shape of the rest as {side}grid=(h, w)."
                )
        return on_one_grid(maps, goal, (self.grid, self.target_grid))

    def _aligned(
        self, maps: Tensor, goal: Tensor, valid: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Both on one grid, with each position axis averaged down to the shorter side."""
        maps, goal = self._on_one_grid(maps, goal)
        if maps.shape[2:] == goal.shape[2:]:
            return (
                maps,
                goal,
                None if valid is None else valid.reshape(len(maps), 1, *maps.shape[2:]),
            )
        if valid is not None and (valid.ndim < 4 or valid.shape[2:] != maps.shape[2:]):
            raise ValueError(
                f"With a mask, the output's positions {tuple(maps.shape[2:])} must be the "
                f"target's, found {tuple(goal.shape[2:])}. If nothing is padded, pass mask=False."
            )
        size = [min(m, n) for m, n in zip(maps.shape[2:], goal.shape[2:], strict=True)]
        if valid is None:
            return averaged(maps, size), averaged(goal, size), None
        pair = [_averaged_within(t, nearest(valid, t.shape[2:]), size) for t in (maps, goal)]
        return pair[0][0], pair[1][0], nearest(valid, size) & pair[0][1] & pair[1][1]

    def _both_maps(self, output: Tensor, target: object) -> tuple[Tensor, Tensor]:
        """The output and the target on one grid, for a loss that needs positions in both."""
        maps, goal = self._maps(output), self._goal(output, target)
        if maps.ndim < 3 or goal.ndim < 3:
            raise ValueError(
                f"Expected positions in the output and in the target, found {describe(output)} and "
                f"{describe(target)}. For vectors, use Hint or SoftTargets."
            )
        return self._on_one_grid(maps, goal)

    def _connected(
        self, output: Tensor, target: object, mask: Any, head: object
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """What `head` makes of the output; the target, at the same size; and what is valid."""
        goal, (maps, valid) = self._goal(output, target), self._tokens(output, mask)
        maps = zeroed(maps, valid)
        if not isinstance(head, Pointwise):
            axis = self._channel_dim(output) or 1
            maps = run_dense_head(head, maps.movedim(1, axis), valid)
            maps = maps.movedim(axis, 1) if maps.ndim > 2 else maps
            if valid is not None and valid.ndim == maps.ndim > 3:  # the head may resize
                valid = nearest(valid, maps.shape[2:])
        if maps.ndim == 2 or goal.ndim == 2:
            fits = [valid is not None and t.shape[2:] == valid.shape[2:] for t in (maps, goal)]
            pairs = zip((maps, goal), fits, strict=True)
            maps, goal = (over_positions(t, valid if fit else None) for t, fit in pairs)
            valid = None if valid is None else valid.flatten(1).any(1, keepdim=True)
        else:
            maps, goal, valid = self._aligned(maps, goal, valid)
        found = head.transform(maps) if isinstance(head, Pointwise) else maps
        if found.shape != goal.shape:
            raise ValueError(
                f"Expected the head to give the target's {goal.shape[1]} channels, found "
                f"{found.shape[1]}. Change the head, or leave it out for a linear connector."
            )
        return found, goal, valid

    def _note(self, per_position: bool) -> None:
        if per_position != self._per_position:
            self._per_position = per_position


def _averaged_within(maps: Tensor, valid: Tensor, size: list[int]) -> tuple[Tensor, Tensor]:
    """Each cell's mean over what is valid in it, and which cells have any."""
    shares = averaged(valid.to(maps.dtype), size)
    return averaged(zeroed(maps, valid), size) / shares.where(shares > 0, 1), shares > 0
