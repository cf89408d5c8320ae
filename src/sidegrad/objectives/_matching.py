"""What the objectives with a tensor as their target share: its axes, its grid and its levels."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._layout import (
    Axial,
    Grid,
    channels_first,
    checked_grid,
    on_one_grid,
    samples_of,
    without_prefix,
)
from sidegrad._masks import count_of, valid_in
from sidegrad._protocol import call_in_precision
from sidegrad._resizing import averaged
from sidegrad._text import describe


class Matching(Axial):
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

    def for_several(self, picks: Sequence[Any]) -> nn.Module:
        return Levels(self, picks)

    def count_local(self, target: Any, mask: Any = None) -> Tensor | None:
        """How many valid positions, or samples, the loss is a mean over."""
        mask = mask if mask is None or not self.prefix_tokens else mask[:, self.prefix_tokens :]
        return count_of(mask, self._per_position)

    def _target(self, output: Tensor, target: Any) -> Tensor:
        """Detached, and with its samples first."""
        if not isinstance(output, Tensor):
            raise TypeError(
                f"Expected one tensor as the output, found {describe(output)}. For a loss on each "
                'of several, name them in a tuple, as in pick=("0", "1").'
            )
        if not isinstance(target, Tensor) or not target.is_floating_point() or target.ndim < 2:
            raise TypeError(
                "Expected a batch of floating-point features as the target, found "
                f"{describe(target)}. Pass target=sidegrad.targets.Teacher(model) or Layer(name) "
                "to attach, with a pick if that layer returns more than a tensor."
            )
        target = self.arrange_local(target, "raw_target")
        if len(target) != samples_of(output):
            raise ValueError(
                f"Expected a target for each of the {len(output)} samples, found "
                f"{describe(target)}. Check that both have their samples on the first axis."
            )
        return Tensor.detach(target)

    def _goal(self, output: Tensor, target: Any) -> Tensor:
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

    def _aligned(
        self, maps: Tensor, goal: Tensor, valid: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Both on one grid, with each position axis averaged down to the shorter side."""
        maps, goal = on_one_grid(maps, goal, (self.grid, self.target_grid))
        if maps.shape[2:] == goal.shape[2:]:
            return (
                maps,
                goal,
                None if valid is None else valid.reshape(len(maps), 1, *maps.shape[2:]),
            )
        if valid is not None:
            raise ValueError(
                f"With a mask, the output's positions {tuple(maps.shape[2:])} must be the "
                f"target's, found {tuple(goal.shape[2:])}. If nothing is padded, pass mask=False."
            )
        size = [min(m, n) for m, n in zip(maps.shape[2:], goal.shape[2:], strict=True)]
        return averaged(maps, size), averaged(goal, size), None

    def _note(self, per_position: bool) -> None:
        if per_position != self._per_position:
            self._per_position = per_position


class Levels(nn.ModuleList):
    """The sum of one objective's copies, each on a tensor that `pick` has chosen."""

    follows_autocast = True

    def __init__(self, objective: Matching, picks: Sequence[Any]) -> None:
        super().__init__(copy.deepcopy(objective) for _ in picks)
        self.picks = picks

    def prepare_local(self, output: Any, target: Any) -> None:
        for level, ours, theirs in self._pairs(output, target):
            level.prepare_local(level.arrange_local(ours), theirs)

    def forward(self, output: Any, target: Any) -> Tensor:
        losses = [call_in_precision(o, o, *pair) for o, *pair in self._pairs(output, target)]
        return sum(losses[1:], losses[0])  # type: ignore[no-any-return]

    def _pairs(self, output: Any, target: Any) -> list[tuple[Any, Tensor, Any]]:
        if isinstance(target, Mapping):
            target = [target[key] for key in self.picks if key in target]
        if not isinstance(target, tuple | list) or len(target) != len(self):
            raise TypeError(
                f"Expected a target for each of the picks {self.picks}, found {describe(target)}. "
                "Give its source a tuple as its pick too."
            )
        return list(zip(self, output, target, strict=True))
