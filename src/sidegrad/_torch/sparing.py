"""Keep an extra backward pass from overwriting what the user's pass needs.

Fused kernels write their results over the tensors that they saved, and over the incoming gradient,
where torch's version counter cannot see it. In an extra pass, other people's Functions get copies.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from sidegrad._torch.private import function_of, transforms_active

# torch's own Functions protect their saved tensors.
_TRUSTED = ("sidegrad.", "torch.")


def protect_saved(nodes: Iterable[Node]) -> Callable[[], None]:
    """Have the custom Functions among `nodes` work on copies. Returns what undoes that."""
    foreign: list[tuple[Any, type]] = [
        (node, type(node))
        for node in nodes
        if isinstance(node, BackwardCFunction)
        and not isinstance(node, _Spared)
        and (hasattr(node, "users_ctx") or not function_of(node).__module__.startswith(_TRUSTED))
    ]
    kinds = {kind: type(kind.__name__, (_Spared, kind), {}) for _, kind in foreign}
    for node, kind in foreign:
        node.__class__ = kinds[kind]

    def undo() -> None:
        for node, kind in foreign:
            node.__class__ = kind

    return undo


class _Spared(BackwardCFunction):
    @property
    def saved_tensors(self) -> Any:  # type: ignore[override]
        return _copied(super().saved_tensors)

    def apply(self, *grads: Any) -> Any:
        return self._on_copies(super().apply, grads)

    def apply_boxed(self, *grads: Any) -> Any:
        """What the engine calls for a Function with `boxed_grads_call = True`."""
        return self._on_copies(getattr(super(), "apply_boxed"), grads)  # noqa: B009

    def _on_copies(self, backward: Callable[..., Any], grads: Any) -> Any:
        attributes = vars(getattr(self, "users_ctx", self))
        originals = dict(attributes)
        attributes.update(_copied(originals))
        try:
            return backward(*_copied(grads))
        finally:  # a backward may also delete what it has used
            attributes.update(originals)


def _copied(value: Any) -> Any:
    """`value`, with copies of its tensors and plain containers. Parameters stay as they are."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(part) for key, part in value.items()}
    if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
        return value
    if value.layout != torch.strided or value.is_nested or transforms_active():
        return value.clone()
    if 0 in value.stride() or type(value) is not Tensor:
        return value.clone()
    return value.new_empty_strided(value.shape, value.stride()).copy_(value)
