"""Objectives whose target is the output of a teacher, or of another layer."""

from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._kernels.rows import unit_rows
from sidegrad._layout import FollowsAxes, channels_first, samples_of
from sidegrad._masks import (
    any_valid,
    count_of,
    over_positions,
    valid_in,
    valid_mean,
    zeroed,
)
from sidegrad._resizing import MOST_AXES, averaged
from sidegrad._text import describe
from sidegrad._torch.precision import at_least_float32
from sidegrad.heads._calling import Head, Headed, check_head, run_head, through_head
from sidegrad.heads._defaults import Logits
from sidegrad.heads._layer import Pointwise


class Matching(nn.Module, FollowsAxes):
    """What the objectives with a tensor as their target share."""

    _per_position = True  # whether the latest target made the loss a mean over positions

    def __init__(self, channel_dim: int | None, target_channel_dim: int | None) -> None:
        super().__init__()
        self.channel_dim, self.target_channel_dim = channel_dim, target_channel_dim

    def count_local(self, target: Any, mask: Any = None) -> Tensor | None:
        """How many valid positions, or samples, the loss is a mean over."""
        return count_of(mask, self._per_position)

    def _both(self, output: Tensor, target: Any) -> tuple[Tensor, Tensor]:
        """The output and the target, channels first."""
        axis = self._channel_dim(output)
        maps, target = channels_first(output, axis), checked_target(output, target)
        if self.target_channel_dim is not None:
            axis = self.target_channel_dim
        elif target.ndim != output.ndim:
            axis = -1 if target.ndim == 3 else None
        return maps, channels_first(target, axis)

    def _note(self, per_position: bool) -> None:
        if not torch.compiler.is_compiling() and per_position != self._per_position:
            self._per_position = per_position


def checked_target(output: Tensor, target: Any) -> Tensor:
    samples = samples_of(output)
    if not isinstance(target, Tensor) or not target.is_floating_point() or target.ndim < 2:
        raise TypeError(
            f"Expected a batch of floating-point features as the target, found {describe(target)}. "
            "Pass target=sidegrad.targets.Teacher(model) or Layer(name) to attach, with a pick if "
            "that layer returns more than a tensor."
        )
    if len(target) != samples:
        raise ValueError(
            f"Expected a target for each of the {samples} samples, found {describe(target)}. Check "
            "that both have their samples on the first axis."
        )
    return target.detach()


def _on_one_grid(a: Tensor, b: Tensor, masked: bool = False) -> tuple[Tensor, Tensor]:
    """View two batches of maps with equally many position axes. Tokens may stand for a square."""

    def square(tokens: Tensor, other: Tensor) -> Tensor:
        if tokens.ndim != 3 or other.ndim != 4:
            return tokens
        side: Any = other.shape[2:] if other.shape[2:].numel() == tokens.shape[2] else None
        root = round(tokens.shape[2] ** 0.5)
        side = side or ((root, root) if root * root == tokens.shape[2] else None)
        return tokens if side is None else tokens.unflatten(2, side)

    a, b = square(a, b), square(b, a)
    differ = a.shape[2:] != b.shape[2:]
    if a.ndim != b.ndim or (differ and (masked or a.ndim - 2 > MOST_AXES)):
        raise ValueError(
            f"The output's positions {tuple(a.shape[2:])} do not fit the target's "
            f"{tuple(b.shape[2:])}. Tokens stand for a map if their number is a square, so drop "
            "any class token with a function as pick. With a mask, both must have one size."
        )
    return a, b


def _at_one_size(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Average each position axis down to the shorter of the two."""
    size = [min(m, n) for m, n in zip(a.shape[2:], b.shape[2:], strict=True)]
    return averaged(a, size), averaged(b, size)


class Hint(Matching, Headed):
    """Regress the target's features through a connector r (FitNets, Romero et al. 2015).

        "mse"      mean((r(output) - target)^2)
        "cosine"   mean over positions of 1 - cos(r(output), target), as in REPA (Yu et al. 2025)

    The default r is linear at each position. Each position axis is averaged down to the shorter of
    the two sides; against a vector, all positions are. Your own `head` keeps the output's layout.

    >>> Hint(head=nn.Identity())(torch.ones(2, 3, 4, 4), torch.zeros(2, 3, 2, 2))
    tensor(1.)
    """

    def __init__(
        self,
        loss: Literal["mse", "cosine"] = "mse",
        head: Head | None = None,
        *,
        channel_dim: int | None = None,
        target_channel_dim: int | None = None,
    ) -> None:
        super().__init__(channel_dim, target_channel_dim)
        check_head(head, None)
        self.loss = _checks.one_of(loss, ("mse", "cosine"), "loss")
        self.head = Pointwise() if head is None else head

    def prepare_local(self, output: Tensor, target: Any) -> None:
        maps, goal = self._both(output, target)
        self._note(maps.ndim > 2 and goal.ndim > 2)
        if isinstance(self.head, Pointwise):
            if maps.ndim > 2 and goal.ndim > 2:
                _on_one_grid(maps, goal)
            self.head.size((goal.shape[1], maps.shape[1]), maps)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        maps, goal = self._both(output, target)
        valid, goal = valid_in(maps, mask), goal.to(maps.device)
        maps = zeroed(maps, valid)
        if not isinstance(self.head, Pointwise):
            axis = self._channel_dim(output) or 1
            maps = run_head(self.head, maps.movedim(1, axis))
            maps = maps.movedim(axis, 1) if maps.ndim > 2 else maps
        if maps.ndim == 2 or goal.ndim == 2:
            fits = [valid is not None and t.shape[2:] == valid.shape[2:] for t in (maps, goal)]
            pairs = zip((maps, goal), fits, strict=True)
            maps, goal = (over_positions(t, valid if fit else None) for t, fit in pairs)
            valid = None if valid is None else valid.flatten(1).any(1, keepdim=True)
        else:
            maps, goal = _at_one_size(*_on_one_grid(maps, goal, valid is not None))
            valid = None if valid is None else valid.reshape(len(maps), 1, *maps.shape[2:])
        found = at_least_float32(
            self.head.transform(maps) if isinstance(self.head, Pointwise) else maps
        )
        if found.shape != goal.shape:
            raise ValueError(
                f"Expected the head to give the target's {goal.shape[1]} channels, found "
                f"{found.shape[1]}. Change the head, or leave it out for a linear connector."
            )
        goal = zeroed(goal, valid).to(found.dtype)
        if self.loss == "cosine":
            return valid_mean(1 - (unit_rows(found) * unit_rows(goal)).sum(1, keepdim=True), valid)
        if valid is None and found.numel():
            return F.mse_loss(found, goal)
        return valid_mean((found - goal).square(), valid)

    def extra_repr(self) -> str:
        return repr(self.loss)


class AttentionTransfer(Matching):
    """Match where the target is active (Zagoruyko and Komodakis 2017). It has no head.

        loss = mean((A(output) - A(target))^2)

    A is the mean square over channels, flattened and scaled to length 1 for each sample. Each
    position axis is averaged down to the shorter side. A vector's features count as positions.

    >>> AttentionTransfer()(torch.ones(2, 3, 4, 4), 5 * torch.ones(2, 8, 2, 2))
    tensor(0.)
    """

    def __init__(
        self, *, channel_dim: int | None = None, target_channel_dim: int | None = None
    ) -> None:
        super().__init__(channel_dim, target_channel_dim)

    def prepare_local(self, output: Tensor, target: Any) -> None:
        self._note(output.ndim > 2)
        _on_one_grid(*self._both(output, target)) if output.ndim > 2 else self._vectors(
            output, target
        )

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        maps, goal = (
            self._both(output, target) if output.ndim > 2 else self._vectors(output, target)
        )
        valid = valid_in(maps, mask)
        maps, goal = _on_one_grid(maps, goal.to(maps), valid is not None and output.ndim > 2)
        if valid is not None and output.ndim == 2:
            valid = valid[:, :, :1]
        elif valid is not None:
            valid = valid.reshape(len(maps), 1, *maps.shape[2:])
        energies = (zeroed(t, valid).square().mean(1, keepdim=True) for t in (maps, goal))
        ours, theirs = (unit_rows(t.flatten(1)) for t in _at_one_size(*energies))
        return valid_mean((ours - theirs).square(), None if valid is None else valid.flatten(1))

    def _vectors(self, output: Tensor, target: Any) -> tuple[Tensor, Tensor]:
        if checked_target(output, target).ndim != 2:
            raise ValueError(
                f"The output is a batch of vectors, with no positions to match those of the target "
                f"{describe(target)}. Use Hint or Relational."
            )
        return output[:, None], target.detach()[:, None]


class SoftTargets(Matching, Headed):
    """Distil the target's logits into a head on this layer (Hinton et al. 2015).

        loss = T^2 KL(softmax(target / T), softmax(head(output) / T))

    The mean is over samples, or over valid positions if the target has them. The default head is
    that of `CrossEntropy`, or linear at each position. On a layer that gives logits itself, pass
    `head=nn.Identity()`.

    >>> SoftTargets(head=nn.Identity())(torch.ones(2, 3), torch.zeros(2, 3))
    tensor(0.)
    """

    scheduled = ("temperature",)

    def __init__(
        self,
        temperature: float = 4.0,
        head: Head | None = None,
        *,
        channel_dim: int | None = None,
        target_channel_dim: int | None = None,
    ) -> None:
        super().__init__(channel_dim, target_channel_dim)
        check_head(head, None)
        self.temperature = _checks.positive(temperature, "temperature")
        self.head = Logits() if head is None else head

    def prepare_local(self, output: Tensor, target: Any) -> None:
        dense = checked_target(output, target).ndim > 2
        self._note(dense)
        if isinstance(self.head, Logits):
            maps, goal = self._both(output, target)
            self.head.size_for_target(maps, _on_one_grid(maps, goal)[1] if dense else goal)

    def predict(self, output: Tensor, mask: Any = None) -> Tensor:
        """The head's logits."""
        if not isinstance(self.head, Logits):
            return (
                run_head(self.head, output)
                if self._per_position
                else through_head(self.head, output, mask)[0]
            )
        axis = self._channel_dim(output)
        logits = self.head.logits(channels_first(output, axis), mask)
        return logits.movedim(1, axis or 1) if logits.ndim > 2 else logits

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        if target.ndim == 2 and not isinstance(self.head, Logits):
            (logits, valid), goal = through_head(self.head, output, mask), target.detach()
        else:
            (maps, goal), axis = self._both(output, target), self._channel_dim(output) or 1
            valid = valid_in(maps, mask)
            if isinstance(self.head, Logits):
                logits = self.head.logits(maps, mask)
            else:
                logits = run_head(self.head, zeroed(maps, valid).movedim(1, axis)).movedim(axis, 1)
        if goal.ndim > 2 and logits.ndim > 2:
            logits, goal = _at_one_size(*_on_one_grid(logits, goal, valid is not None))
            valid = None if valid is None else valid.reshape(len(goal), 1, *goal.shape[2:])
        elif (present := any_valid(valid)) is not None:
            valid = present[:, None]
        if logits.shape != goal.shape:
            raise ValueError(
                f"Expected the head to return logits like the target's {tuple(target.shape)}, "
                f"found {tuple(logits.shape)} with the classes on axis 1."
            )
        logs = (at_least_float32(logits) / self.temperature).log_softmax(1)
        chances = (zeroed(goal.to(logs), valid) / self.temperature).softmax(1)
        # A class that the teacher rules out adds nothing, even where the student rules it out too.
        terms = torch.xlogy(chances, chances) - chances * logs.where(chances > 0, 0)
        return self.temperature**2 * valid_mean(terms.sum(1, keepdim=True), valid)

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"
