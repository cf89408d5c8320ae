"""Find and replace the tensors in any structure: containers, dataclasses, plain objects.

A model may return anything, and torch's own pytrees see only registered types.
"""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from types import ModuleType
from typing import Any

from torch import Tensor


def leaves(tree: object) -> list[Any]:
    """Everything in `tree` that holds nothing else, in order."""
    if tree is None or isinstance(tree, Tensor):
        return [tree]
    found, stack = [], [tree]
    seen: set[int | None] = set()
    while stack:
        node = stack.pop()
        plain = node is None or isinstance(node, Tensor)  # the usual cases
        children = [] if plain else [*_items(node).values(), *_attributes(node).values()]
        if not children:
            found.append(node)
        elif (key := _identity(node)) is None or key not in seen:
            seen.add(key)
            stack.extend(children[::-1])
    return found


def tensors(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    if type(tree) in (tuple, list) and all(isinstance(part, Tensor) for part in tree):
        return list(tree)
    return [leaf for leaf in leaves(tree) if isinstance(leaf, Tensor)]


def map_tensors(fn: Callable[[Tensor], Tensor], tree: object, copies_all: bool = False) -> Any:
    """Replace each tensor by `fn(tensor)`. Holders of a changed tensor are copied, not edited.

    With `copies_all`, so is every other holder, and nothing that is done to the result shows.
    """
    if isinstance(tree, Tensor):
        return fn(tree)
    done: dict[int | None, tuple[Any, bool]] = {}  # each node's result, and whether it is new
    results: list[tuple[Any, bool]] = []
    stack: list[tuple[Any, Any]] = [(tree, None)]  # a node comes again, after its children
    while stack:
        node, children = stack.pop()
        key = _identity(node)
        if children is not None:
            attributes, items = [_changes(names, results) for names in children[::-1]]
            changed = copies_all or len(items) + len(attributes) > 0
            done[key] = _updated(node, items, attributes) if changed else node, changed
        elif isinstance(node, Tensor) and (key is None or key not in done):
            done[key] = (new := fn(node)), new is not node
        elif key is None or key not in done:
            done[key] = node, False  # this also ends a cycle
            children = _items(node), _attributes(node)
            below = [*children[0].values(), *children[1].values()]
            if below or (copies_all and _can_change(node)):
                stack.extend([(node, children)] + [(child, None) for child in below[::-1]])
                continue
        results.append(done[key])
    return results[0][0]


def distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())


def replaced(tree: object, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    """`tree`, with each tensor of `old` replaced by its partner in `new`."""
    partners = dict(zip(map(id, old), new, strict=True))
    return map_tensors(lambda tensor: partners.get(id(tensor), tensor), tree)


def _changes(children: dict[Any, Any], results: list[tuple[Any, bool]]) -> dict[Any, Any]:
    """Take the results of `children` off the end of `results`, and keep the new ones."""
    taken = [(name, results.pop()) for name in list(children)[::-1]]
    return {name: value for name, (value, is_new) in taken[::-1] if is_new}


def _can_change(node: Any) -> bool:
    if type(node) in (list, tuple, dict):
        return type(node) is not tuple
    if node is None or isinstance(node, (ModuleType, Enum, int, float, str)) or callable(node):
        return False
    return isinstance(node, (list, dict, set, deque)) or hasattr(node, "__dict__")


def _identity(node: Any) -> int | None:
    """What tells a node that was met before. The compiler gets None."""
    return id(node)


def _items(node: Any) -> dict[Any, Any]:
    if isinstance(node, (list, tuple, deque)):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def _is_rebuilt_from_fields(node: Any) -> bool:
    """An eager call can copy any holder. The compiler cannot."""
    return False


def _attributes(node: Any) -> dict[str, Any]:
    if node is None or type(node) in (list, tuple, dict):
        return {}
    if isinstance(node, (Tensor, ModuleType, Enum, int, float, str)) or callable(node):
        return {}
    if _is_rebuilt_from_fields(node):
        return {name: getattr(node, name) for name in type(node).__dataclass_fields__}
    classes = type(node).__mro__ if hasattr(node, "__slots__") else ()
    slots = [name for cls in classes for name in vars(cls).get("__slots__", ())]
    filled = {name: getattr(node, name) for name in slots if name[0] != "_" and hasattr(node, name)}
    return filled | dict(getattr(node, "__dict__", {}))


def tuple_like(kind: Any, items: list[Any]) -> Any:
    """A named tuple takes its items one by one."""
    if hasattr(kind, "_make"):
        return kind._make(items)
    return kind(*items) if hasattr(kind, "_asdict") else kind(items)


def _updated(node: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    if _is_rebuilt_from_fields(node):
        return type(node)(**(_attributes(node) | items | attributes))
    if isinstance(node, tuple):
        new = tuple_like(type(node), [items.get(i, old) for i, old in enumerate(node)])
    else:
        # torch.compile cannot trace copy.copy on a list or a dict.
        new = type(node)(node) if type(node) in (list, dict) else copy.copy(node)
        for key, value in items.items():
            new[key] = value
    for name, value in attributes.items():
        object.__setattr__(new, name, value)  # frozen dataclasses too
    return new
