"""Find and replace the tensors in any structure: containers, dataclasses, plain objects.

A model may return anything, and torch's own pytrees see only registered types.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor


def leaves(tree: Any, seen: set[int | None] | None = None) -> Iterator[Any]:
    """Yield, in order, everything in `tree` that holds nothing else."""
    if tree is None or isinstance(tree, Tensor):  # the usual cases, at the cost of one test
        yield tree
        return
    seen = set() if seen is None else seen
    children = [*_items(tree).values(), *_attributes(tree).values()]
    if not children:
        yield tree
    elif (key := _identity(tree)) is None or key not in seen:
        seen.add(key)
        for child in children:
            yield from leaves(child, seen)


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(fn: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Replace each tensor by `fn(tensor)`. Holders of a changed tensor are copied, not edited."""
    return _mapped(fn, tree, {})


def replaced(tree: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    """`tree`, with each tensor of `old` replaced by its partner in `new`."""

    def partner(tensor: Tensor) -> Tensor:
        for before, after in zip(old, new, strict=True):
            if tensor is before:
                return after
        return tensor

    return partner(tree) if isinstance(tree, Tensor) else map_tensors(partner, tree)


def _mapped(fn: Callable[[Tensor], Tensor], node: Any, done: dict[int | None, Any]) -> Any:
    def changes(children: dict[Any, Any]) -> dict[Any, Any]:
        mapped = {key: _mapped(fn, child, done) for key, child in children.items()}
        return {key: new for key, new in mapped.items() if new is not children[key]}

    if (key := _identity(node)) is None or key not in done:
        done[key] = node  # ends a cycle
        if isinstance(node, Tensor):
            done[key] = fn(node)
        else:
            done[key] = _updated(node, changes(_items(node)), changes(_attributes(node)))
    return done[key]


def _identity(node: Any) -> int | None:
    """torch 2.9 cannot compile `id` of a tensor or a plain container."""
    plain = isinstance(node, Tensor) or type(node) in (list, tuple, dict)
    return None if plain and torch.compiler.is_compiling() else id(node)


def _items(node: Any) -> dict[Any, Any]:
    if isinstance(node, (list, tuple, deque)):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def _attributes(node: Any) -> dict[str, Any]:
    if isinstance(node, (Tensor, ModuleType, int, float, str)) or callable(node):
        return {}
    if node is None or type(node) in (list, tuple, dict):
        return {}
    classes = type(node).__mro__ if hasattr(node, "__slots__") else ()
    slots = [name for cls in classes for name in vars(cls).get("__slots__", ())]
    filled = {name: getattr(node, name) for name in slots if name[0] != "_" and hasattr(node, name)}
    return filled | dict(getattr(node, "__dict__", {}))


def _updated(node: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    if not items and not attributes:
        return node
    if isinstance(node, tuple):
        new = getattr(node, "_make", type(node))([items.get(i, old) for i, old in enumerate(node)])
    else:
        # torch.compile cannot trace copy.copy on a list or a dict.
        new = type(node)(node) if type(node) in (list, dict) else copy.copy(node)
        for key, value in items.items():
            new[key] = value
    for name, value in attributes.items():
        object.__setattr__(new, name, value)  # frozen dataclasses too
    return new
