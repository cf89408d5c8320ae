"""A local gradient that is estimated from directional derivatives."""

from typing import Any

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._protocol import Objective
from sidegrad._runs import for_each_run
from sidegrad._torch.precision import at_least_float32
from sidegrad.objectives._sum import WeightedSum


class ForwardGradient(WeightedSum):
    """Replace the gradient that `objective` sends to its layer by an estimate (Ren et al. 2023).

        estimate of h_i = mean over `directions` of <h_i, v_i> v_i

    Each sample i, along the first axis, draws its own `v_i` from a standard normal distribution,
    by torch's generator. The estimate has no bias. The loss, and the gradient of any head, stay
    exact. `<h_i, v_i>` is read from a backward pass through the head, so this saves no work.

    >>> output = torch.ones(2, 3, requires_grad=True)
    >>> ForwardGradient(lambda output, _: output[0].sum())(output).backward()
    >>> bool(output.grad[0].all()), bool(output.grad[1].any())
    (True, False)
    """

    needs_forward = True  # the directions are drawn in the layers' order

    def __init__(self, objective: Objective, directions: int = 1) -> None:
        super().__init__((1.0, objective))
        self.directions = _checks.count(directions, "directions")

    def _call(self, objective: Objective, output: object, target: object, extra: object) -> Any:
        return super()._call(objective, for_each_run(self._projected, output), target, extra)

    def _projected(self, output: object) -> Any:
        if not isinstance(output, Tensor):
            raise TypeError(
                "ForwardGradient takes one tensor. Choose it with a single pick, as in pick=0."
            )
        if not output.requires_grad:
            return output
        like = at_least_float32(output.detach())
        drawn = torch.randn((self.directions, *like.shape), dtype=like.dtype, device=like.device)
        return _Projected.apply(output, drawn)

    def extra_repr(self) -> str:
        return f"directions={self.directions}"


class _Projected(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(output: Tensor, directions: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, h: Tensor) -> tuple[Tensor, None]:
        rows = ctx.saved_tensors[0].reshape(len(ctx.saved_tensors[0]), *h.shape[:1] or [1], -1)
        slopes = (rows * h.reshape(rows.shape[1:])).sum(2, keepdim=True)
        return (slopes * rows).mean(0).view(h.shape).to(h.dtype), None
