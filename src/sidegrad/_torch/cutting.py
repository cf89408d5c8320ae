"""Cut a tensor from its graph."""

from typing import Any

import torch
from torch import Tensor

from sidegrad._torch.graph import anchor
from sidegrad._torch.private import saving_is_hooked

DEAD_END = "_DeadEndBackward"  # the class name of the node that a cut may leave


def cut(tensor: Tensor) -> Tensor:
    """`tensor`'s values, with no path to what made them."""
    if not tensor.requires_grad:
        return tensor
    if not saving_is_hooked():
        return tensor.detach()
    # A checkpoint recomputes with no cut, and what later ops save depends on requires_grad.
    end: Tensor = _DeadEnd.apply(tensor.detach(), anchor(tensor))
    return end


class _DeadEnd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None]:
        return None, None


def twin(tensor: Tensor) -> Tensor:
    """The same values, for a Function's other output. The compiler would lose an alias's node."""
    return tensor.detach() if type(tensor) is Tensor else tensor.clone()
