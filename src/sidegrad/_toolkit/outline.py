"""The structure of a tree of tensors, kept apart from the tensors."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._text import describe


def outline_of(tree: object, tensors: list[Tensor], name: str) -> "Outline":
    try:
        return Outline(tree, tensors, name)
    except RecursionError:
        raise ValueError(
            f"A TreeFunction's {name or 'result'} is cyclic, or nested too deep for Python's "
            "stack. Flatten it."
        ) from None


class Outline:
    """One node of a tree. Building it appends the tree's tensors to `tensors`."""

    def __init__(self, node: Any, tensors: list[Tensor], path: str) -> None:
        self.path, self.kind = path, type(node)
        self.index: int | None = None
        self.children: dict[Any, Outline] | None = None
        if isinstance(node, Tensor):
            self.index, self.shape = len(tensors), _shape(node)
            tensors.append(node)
        elif (children := _children(node)) is not None:
            self.children = {k: Outline(c, tensors, f"{path}[{k!r}]") for k, c in children.items()}
        else:
            self.constant = node

    @property
    def is_sequence(self) -> bool:
        return issubclass(self.kind, (list, tuple, nn.ParameterList, nn.ModuleList))

    def filled(self, values: Sequence[Any], constants: bool = True) -> Any:
        """The tree, with `values` for its tensors. Modules become plain dicts and lists."""
        if self.index is not None:
            return values[self.index]
        if self.children is None:
            return self.constant if constants else False
        parts = {key: child.filled(values, constants) for key, child in self.children.items()}
        if dataclasses.is_dataclass(self.kind) and not issubclass(self.kind, Mapping):
            instance: Any = object.__new__(self.kind)
            for name, value in parts.items():
                object.__setattr__(instance, name, value)
            return instance
        if issubclass(self.kind, tuple):
            return getattr(self.kind, "_make", self.kind)(list(parts.values()))
        return list(parts.values()) if self.is_sequence else parts

    def collect(self, tree: Any, grads: list[Tensor | None]) -> None:
        """Put the gradients in `tree`, which mirrors this node, in their places in `grads`."""
        if tree is None:
            return
        if self.index is not None:
            if not isinstance(tree, Tensor) or self.shape not in (None, _shape(tree)):
                raise ValueError(
                    f"expected a gradient of shape {tuple(self.shape or ())} for {self.path}, "
                    f"found {describe(tree)}"
                )
            grads[self.index] = tree
            return
        if self.children is None:
            raise ValueError(f"expected None for {self.path}, no tensor, found {describe(tree)}")
        parts = _children(tree)
        short = isinstance(tree, (list, tuple)) and len(tree) != len(self.children)
        if parts is None or short:
            raise ValueError(
                f"expected gradients for the {len(self.children)} entries of {self.path}, in its "
                f"structure, found {describe(tree)}"
            )
        for key, part in parts.items():
            if key not in self.children:
                raise ValueError(
                    f"found a gradient for {self.path}[{key!r}], which forward did not have; the "
                    f"keys there were {list(self.children)}"
                )
            self.children[key].collect(part, grads)


def _shape(tensor: Tensor) -> torch.Size | None:
    return None if tensor.is_nested else tensor.shape


def _children(node: Any) -> dict[Any, Any] | None:
    if isinstance(node, (Mapping, nn.ParameterDict, nn.ModuleDict)):
        return dict(node.items())
    if isinstance(node, (list, tuple, nn.ParameterList, nn.ModuleList)):
        return dict(enumerate(node))
    if isinstance(node, nn.Module) and next(node.parameters(), None) is not None:
        return dict(node.named_parameters(recurse=False)) | dict(node.named_children())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None
