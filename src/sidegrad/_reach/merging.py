"""Let the conv and linear layers in a selected module take one weight gradient for both passes.

The module's nested pass would compute each weight gradient from h, and the user's pass again from
g. So in the first pass a layer only stores h, and in the second it adds that to g.
"""

from collections.abc import Container, Iterable
from typing import Any

from torch import Tensor

from sidegrad._torch.private import backward_id


class DeferredGradients:
    """Gradients are kept by backward pass, since other nested passes may come by in between."""

    owner: int | None = None  # during a nested pass: the pass around it, which takes what is kept
    input_wanted = True

    def __init__(self, parameters: frozenset[int]) -> None:
        self.parameters = parameters
        self.grads: dict[int | None, Tensor | None] = {}

    def keep(self, h: Tensor | None) -> None:
        self.grads[self.owner] = sum_of(self.grads.get(self.owner), h)

    def take(self) -> Tensor | None:
        return self.grads.pop(backward_id(), None)


class Merging:
    """Has the layers among `nodes` whose parameters are all `targets` put off their gradients."""

    def __init__(self, nodes: Iterable[Any], targets: set[int], outside: Container[Any]) -> None:
        self.before = []
        for node in nodes:
            if isinstance(deferred := getattr(node, "deferred", None), DeferredGradients):
                self.before.append((deferred, deferred.owner, deferred.input_wanted))
                deferred.owner = backward_id() if deferred.parameters <= targets else None
                deferred.input_wanted = node.next_functions[0] not in outside

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        for deferred, owner, input_wanted in self.before:
            deferred.owner, deferred.input_wanted = owner, input_wanted


def sum_of(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b
