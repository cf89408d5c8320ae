"""Match the distances and angles between samples."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from sidegrad._kernels.closed_forms import centred_products
from sidegrad._layout import axes_for
from sidegrad._masks import any_valid, flags_of, valid_in, valid_mean, zeroed
from sidegrad._torch.private import transforms_active
from sidegrad.objectives._matching import Matching

_ANGLES_AT_ONCE = 2**21


class Relational(Matching):
    """Relational knowledge distillation (Park et al. 2019). It has no head.

        loss = mean_ij huber(D_ij - D'_ij) + 2 mean_ijk huber(C_ijk - C'_ijk)

    Each sample is flattened. D holds the distances over their mean for distinct pairs, C_ijk is
    the cosine of the angle at i between j and k, and primes mark the target's. Time is cubic in the
    batch, and memory is quadratic.

    >>> rows = torch.eye(3)
    >>> Relational()(rows, 2 * rows + 1) < 1e-9
    tensor(True)
    """

    def __init__(
        self,
        *,
        channel_dim: int | None = None,
        target_channel_dim: int | None = None,
        prefix_tokens: int = 0,
        target_prefix_tokens: int = 0,
    ) -> None:
        prefixes = prefix_tokens, target_prefix_tokens
        super().__init__(channel_dim, target_channel_dim, prefixes=prefixes)
        self._per_position = False

    def prepare_local(self, output: Tensor, target: Any) -> None:
        axes_for(self, self._target(output, target), "target")
        self._settle(output)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        valid = None
        if mask is None and not (self.prefix_tokens or self.target_prefix_tokens):
            target = self._target(output, target).to(output.device)  # it needs no channel axis
        else:
            target, (output, valid) = (
                self._goal(output, target).to(output),
                self._tokens(output, mask),
            )
        present = any_valid(valid)
        kept = output.new_ones(len(output)) if present is None else present.to(output.dtype)
        if target.ndim > 2 and valid is not None:
            whole = valid.shape[2:] != target.shape[2:] and flags_of(mask).ndim == 1
            target = zeroed(target, valid_in(target, present if whole else valid))
        count, pairs = kept.sum().clamp(min=1), kept[:, None] * kept
        sides = [
            _squared_distances(t, present, output.dtype) for t in (zeroed(output, valid), target)
        ]
        ours, theirs = (_root(squares) * pairs for squares in sides)
        means = [(d.sum() / (count * (count - 1)).clamp(min=1)) for d in (ours, theirs)]
        ours, theirs = (d / m.where(m > 0, 1) for d, m in zip((ours, theirs), means, strict=True))
        loss = F.smooth_l1_loss(ours, theirs, reduction="sum") / count**2
        loss = loss + 2 * _all_angles(sides[0], sides[1], kept) / count**3
        return self._beyond_rounding(loss * (count > 2), ours, theirs)  # two have no geometry


def _all_angles(ours: Tensor, theirs: Tensor, kept: Tensor) -> Tensor:
    if (
        len(kept) ** 3 <= _ANGLES_AT_ONCE
        or torch.compiler.is_dynamo_compiling()
        or transforms_active()
    ):
        return _angles(ours, theirs, kept, slice(None))
    return _AnglesInChunks.apply(ours, theirs, kept)  # type: ignore[no-any-return]


class _AnglesInChunks(torch.autograd.Function):
    """Nothing outlives a chunk, so malloc can reuse its memory for the next."""

    @staticmethod
    def forward(ctx: Any, ours: Tensor, theirs: Tensor, kept: Tensor) -> Tensor:
        total, gradient, leaf = ours.new_zeros(()), torch.zeros_like(ours), ours.detach()
        step = max(1, _ANGLES_AT_ONCE // len(kept) ** 2)
        for start in range(0, len(kept), step):
            with torch.enable_grad(), saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                part = _angles(leaf.requires_grad_(), theirs, kept, slice(start, start + step))
            total += part.detach()
            if ctx.needs_input_grad[0]:
                gradient += torch.autograd.grad(part, leaf)[0]
            del part
        ctx.save_for_backward(gradient, ours, theirs, kept)
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor, None, None]:
        gradient, *inputs = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return gradient * factor, None, None
        total = _angles(inputs[0], inputs[1], inputs[2], slice(None))
        return torch.autograd.grad(total, inputs[0], factor, create_graph=True)[0], None, None


def _squared_distances(maps: Tensor, present: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Those that are mere rounding become zero."""
    rows = (maps.movedim(1, -1) if maps.stride(1) == 1 else maps).flatten(1)  # in any order
    if present is not None:  # the others move to the mean, and so leave it where it is
        rows = rows.where(present[:, None], valid_mean(rows, present[:, None], 0).detach())
    products = centred_products(rows, dtype)
    sums = products.diagonal()[:, None] + products.diagonal()
    squares = sums - 2 * products
    return squares.where(~(squares <= 8 * torch.finfo(dtype).eps * sums), 0)


def _root(squares: Tensor) -> Tensor:
    """With no gradient at zero."""
    return squares.where(squares != 0, 1).sqrt().where(squares != 0, 0)


def _angles(ours: Tensor, theirs: Tensor, kept: Tensor, corners: slice) -> Tensor:
    """The summed loss of the angles at `corners`, from squared distances by the law of cosines."""

    def cosines(squares: Tensor) -> Tensor:
        legs = squares[corners]
        inverse = legs.where(legs != 0, 1).rsqrt().where(legs != 0, 0) * kept * kept[corners, None]
        products = (legs[:, :, None] + legs[:, None] - squares) / 2
        return products * inverse[:, :, None] * inverse[:, None]

    return F.smooth_l1_loss(cosines(ours), cosines(theirs), reduction="sum")
