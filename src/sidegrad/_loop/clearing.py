"""`model.zero_grad()` does not reach the heads of a model that is attached in place."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sidegrad._loop.weights import stacked
from sidegrad._torch import private


class Clearing:
    """Clears the heads' gradients when those of the model have been cleared.

    A head with an optimizer of its own is left to that, which may step at other times.
    """

    def __init__(self) -> None:
        self.holders: list[Tensor] = []  # the model's parameters that the latest pass reached
        self.apart: set[int] = set()  # the parameters of optimizers that hold none of the model's
        self.has_stepped = False

    def before_step(self, held: set[int], is_of_model: bool) -> None:
        if is_of_model:
            self.has_stepped = True
        else:
            self.apart |= held

    def begin_pass(self, model: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        """No gradient of this pass has reached a head yet."""
        left = [p for p in others if p.grad is not None and id(p) not in self.apart]
        if left and self.holders:
            self._clear({id(p): p for p in left}, model)
        self.has_stepped = False
        private.after_backward(lambda: self._note(model))

    def _clear(self, left: dict[int, Tensor], model: Sequence[Tensor]) -> None:
        for parameter in model:
            left.pop(id(parameter), None)
        grads = [p.grad for p in self.holders if p.grad is not None]
        if not grads:
            for parameter in left.values():
                parameter.grad = None
        elif self.has_stepped:  # they may be zeros, which only the device knows
            is_clear = ~stacked(private.sizes(grads)).any()
            with torch.no_grad():
                for grad in (p.grad for p in left.values()):
                    if grad is not None and not grad.is_sparse:
                        grad.masked_fill_(is_clear.to(grad.device), 0)

    def _note(self, model: Sequence[Tensor]) -> None:
        self.holders = [p for p in model if p.grad is not None]
