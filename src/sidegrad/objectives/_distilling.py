"""Objectives whose target is the features of a teacher, or of another layer."""

from typing import Any, Literal

from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels.closed_forms import cosine_distances, mean_squared_error, sum_of_squares
from sidegrad._kernels.rows import unit_rows
from sidegrad._layout import Grid
from sidegrad._masks import valid_in, valid_mean, zeroed
from sidegrad._resizing import averaged
from sidegrad._text import describe
from sidegrad._torch.precision import at_least_float32
from sidegrad.heads._calling import Head, Headed, check_head
from sidegrad.heads._layer import Pointwise, Regressor
from sidegrad.objectives._matching import Matching


class Hint(Matching, Headed):
    """Regress the target's features through a connector r (FitNets, Romero et al. 2015).

        "mse"      mean((r(output) - target)^2)
        "cosine"   mean over positions of 1 - cos(r(output), target), as in REPA (Yu et al. 2025)

    The default r is linear at each position, and between equal widths starts as the identity. Each
    position axis is averaged down to the shorter of the two sides; against a vector, all positions
    are. Your own `head` keeps the output's layout.
    `grid` is the shape of the tokens' map, after the first `prefix_tokens` are dropped.

    >>> import torch
    >>> Hint(head=torch.nn.Identity())(torch.ones(2, 3, 4, 4), torch.zeros(2, 3, 2, 2))
    tensor(1.)
    """

    pairs_samples = False
    _trains_target = False  # `attach` sets this for a target with detach=False

    def __init__(
        self,
        loss: Literal["mse", "cosine"] = "mse",
        head: Head | None = None,
        *,
        channel_dim: int | None = None,
        target_channel_dim: int | None = None,
        grid: Grid = None,
        target_grid: Grid = None,
        prefix_tokens: int = 0,
        target_prefix_tokens: int = 0,
    ) -> None:
        prefixes = prefix_tokens, target_prefix_tokens
        super().__init__(channel_dim, target_channel_dim, (grid, target_grid), prefixes)
        check_head(head, None)
        self.loss = _checks.one_of(loss, ("mse", "cosine"), "loss")
        self.head = Regressor() if head is None else head

    def prepare_local(self, output: Tensor, target: Any) -> None:
        goal, maps = self._goal(output, target), self._tokens(output, None)[0]
        self._note(maps.ndim > 2 and goal.ndim > 2)
        if isinstance(self.head, Pointwise):
            if maps.ndim > 2 and goal.ndim > 2:
                self._on_one_grid(maps, goal)
            self.head.size((goal.shape[1], maps.shape[1]), maps)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        found, goal, valid = self._connected(output, target, mask, self.head)
        if self.loss == "mse":
            loss = mean_squared_error(found, goal, valid)
        else:
            loss = valid_mean(cosine_distances(found, zeroed(goal, valid)), valid)
        if not self.has_share:
            return loss
        found, goal = (zeroed(t.detach(), valid) for t in (found, goal))
        if self.loss == "cosine":
            found, goal = (unit_rows(at_least_float32(t)) for t in (found, goal))
        return self._beyond_rounding(loss, found, goal)

    def extra_repr(self) -> str:
        return repr(self.loss)


class AttentionTransfer(Matching):
    """Match where the target is active (Zagoruyko and Komodakis 2017). It has no head.

        loss = mean((A(output) - A(target))^2)

    Each position axis is first averaged down to the shorter side. A is then the mean square over
    channels, flattened and scaled to length 1 for each sample. A vector's features count as
    positions. The options for tokens are those of `Hint`.

    >>> import torch
    >>> AttentionTransfer()(torch.ones(2, 3, 4, 4), 5 * torch.ones(2, 8, 2, 2))
    tensor(0.)
    """

    def __init__(
        self,
        *,
        channel_dim: int | None = None,
        target_channel_dim: int | None = None,
        grid: Grid = None,
        target_grid: Grid = None,
        prefix_tokens: int = 0,
        target_prefix_tokens: int = 0,
    ) -> None:
        prefixes = prefix_tokens, target_prefix_tokens
        super().__init__(channel_dim, target_channel_dim, (grid, target_grid), prefixes)

    def prepare_local(self, output: Tensor, target: Any) -> None:
        goal, maps = self._goal(output, target), self._tokens(output, None)[0]
        self._note(output.ndim > 2)
        if output.ndim > 2:
            self._on_one_grid(maps, goal)
        elif goal.ndim != 2:
            raise ValueError(
                f"The output is a batch of vectors, with no positions to match those of the target "
                f"{describe(target)}. Use Hint or Relational."
            )

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        goal, (maps, valid) = self._goal(output, target).to(output), self._tokens(output, mask)
        if output.ndim > 2:
            maps, goal, valid = self._aligned(maps, goal, valid)
        else:
            size, valid = [min(maps.shape[1], goal.shape[1])], valid_in(maps[:, None, :1], mask)
            maps, goal = averaged(maps[:, None], size), averaged(goal[:, None], size)
        ours, theirs = (
            unit_rows(sum_of_squares(zeroed(t, valid), 1).flatten(1)) for t in (maps, goal)
        )
        loss = valid_mean((ours - theirs).square(), None if valid is None else valid.flatten(1))
        return self._beyond_rounding(loss, ours, theirs)
