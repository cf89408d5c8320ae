"""The local gradient that a layer keeps from a block's pass until the user's comes by."""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from sidegrad._torch_private import backward_id


@dataclass
class Deferral:
    """Gradients are kept by backward pass, since other blocks' passes may come by in between."""

    parameters: frozenset[int]
    owner: int | None = None  # during a block's pass: the pass around it, which takes what is kept
    input_wanted: bool = True
    kept: dict[int | None, Tensor | None] = field(default_factory=dict)

    def keep(self, h: Tensor | None) -> None:
        self.kept[self.owner] = sum_of(self.kept.get(self.owner), h)

    def take(self) -> Tensor | None:
        return self.kept.pop(backward_id(), None)


@contextmanager
def deferring(nodes: Iterable[Any], targets: set[int], outside: Container[Any]) -> Iterator[None]:
    """Have the layers among `nodes` whose parameters are all `targets` put off their gradients."""
    before = []
    for node in nodes:
        deferral = getattr(node, "deferral", None)
        if isinstance(deferral, Deferral):
            before.append((deferral, deferral.owner, deferral.input_wanted))
            deferral.owner = backward_id() if deferral.parameters <= targets else None
            deferral.input_wanted = node.next_functions[0][0] not in outside
    try:
        yield
    finally:
        for deferral, owner, input_wanted in before:
            deferral.owner, deferral.input_wanted = owner, input_wanted


def sum_of(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b
