"""Add up the gradients of an isolated block that runs more than once, as they come."""

from collections.abc import Sequence

from torch import Tensor

from sidegrad._isolation.gradients import Grads, carrier
from sidegrad._reach.merging import sum_of
from sidegrad._torch.precision import at_least_float32


class Sum:
    def __init__(self, layer: str) -> None:
        self.layer = layer
        self.loss: Tensor | None = None
        self.has_graph = False
        self.grads: dict[int, tuple[Tensor, Tensor]] = {}  # each with the tensor that it is for
        self.own: set[int] = set()  # those that no other tensor shares, since they are sums
        self.scale: Tensor | None = None  # on all of them; only the first run keeps its own

    def add(self, loss: Tensor, ends: Sequence[Tensor], grads: Grads, scale: Tensor | None) -> None:
        if self.loss is None:
            self.scale, scale = scale, None
        elif self.scale is not None:
            self.grads = {k: (end, _unscaled(g, self.scale)) for k, (end, g) in self.grads.items()}
            self.scale = None
        self.loss, self.has_graph = (
            sum_of(self.loss, loss.detach()),
            self.has_graph or loss.requires_grad,
        )
        for end, grad in zip(ends, grads, strict=True):
            if grad is not None:
                before = self.grads.get(id(end))
                grad = _unscaled(grad, scale)
                if before is None:
                    self.grads[id(end)] = end, grad
                elif (
                    id(end) in self.own
                    and before[1].layout == grad.layout
                    and before[1].dtype == grad.dtype
                ):
                    before[1].add_(grad)
                else:
                    self.grads[id(end)] = end, before[1] + grad
                    self.own.add(id(end))

    def delivering(self) -> Tensor:
        """The summed loss, whose backward hands over the gradients."""
        assert self.loss is not None
        ends, grads = ([pair[i] for pair in self.grads.values()] for i in (0, 1))
        return carrier(
            self.layer, self.loss.detach().requires_grad_(self.has_graph), ends, grads, self.scale
        )


def _unscaled(grad: Tensor, scale: Tensor | None) -> Tensor:
    return grad if scale is None else at_least_float32(grad) / scale.to(grad.device)
