"""Keep a `Share` from magnifying a gradient that is only rounding.

A share scales any gradient up to a part of the task's. With a number as the weight nothing here
applies, and each loss is its formula.
"""

import torch
from torch import Tensor

_ROUNDINGS = 32


class Shared:
    """For an objective whose gradient can be mere rounding."""

    has_share = False  # the wrapper sets this with the layer's weight

    def _beyond_rounding(self, loss: Tensor, found: Tensor, goal: Tensor) -> Tensor:
        """`loss`, with no gradient if there is a share and all of `found` is `goal`, rounded."""
        return constant_if(loss, is_rounding(found, goal)) if self.has_share else loss


def is_rounding(found: Tensor, goal: Tensor) -> Tensor:
    """Each element is its own scale, since a large one says nothing of the others' precision."""
    dtype = torch.promote_types(found.dtype, torch.float32)
    tolerance = _ROUNDINGS * torch.finfo(dtype).eps
    found, goal = found.detach().to(dtype), goal.detach().to(dtype)
    # `isclose` takes several times as long. Two zeros or two infinities give NaN, which is skipped.
    excess = (found / goal).sub_(1).abs_().sub_(tolerance).relu_().nansum()
    # A NaN in the input is no rounding, and neither are infinities of both signs.
    return (excess == 0) & ~(found.sum() + goal.sum()).isnan()


def constant_if(loss: Tensor, is_constant: Tensor | bool) -> Tensor:
    """`loss`, whose gradient is exactly zero if `is_constant`."""
    if isinstance(is_constant, Tensor):
        return loss.detach().where(is_constant, loss)
    return loss.detach() + 0 * loss if is_constant else loss
