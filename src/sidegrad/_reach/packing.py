"""Send several tensors along a route as one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sidegrad._torch import private, trees
from sidegrad._torch.precision import can_have_gradient


def packed(tree: object) -> tuple[Tensor, list[Tensor], Callable[[Tensor], Any]]:
    """One flat tensor; those of `tree` that it holds; and what rebuilds the tree from a copy."""
    found = trees.distinct(trees.tensors(tree))
    sources = [tensor for tensor in found if can_have_gradient(tensor)]
    flat, split = concatenated(sources)
    # Stand-ins of no size, so that neither the values nor their graph are kept a second time.
    kept = [t.new_empty((0,)) if can_have_gradient(t) else t.clone() for t in found]
    outline, blanks = trees.replaced(tree, found, kept), list(filter(can_have_gradient, kept))
    return flat, sources, lambda copy: trees.replaced(outline, blanks, split(copy))


def concatenated(tensors: list[Tensor]) -> tuple[Tensor, Callable[[Tensor], list[Tensor]]]:
    """One flat tensor, and what splits a copy of it. Each part keeps its memory format."""
    are_last = [has_channels_last(tensor) for tensor in tensors]
    flat = flattened(tensors, are_last)
    shapes = [
        (t.movedim(1, -1) if last else t).shape for t, last in zip(tensors, are_last, strict=True)
    ]
    blanks = [t.new_empty(()).expand_as(t) for t in tensors]  # they carry the axes' tags

    def split(copy: Tensor) -> list[Tensor]:
        found, parts = [], private.split_for_writing(copy, [shape.numel() for shape in shapes])
        for part, shape, last, blank in zip(parts, shapes, are_last, blanks, strict=True):
            part = part.view(shape).movedim(-1, 1) if last else part.view(shape)
            part = (part if blank.is_complex() else part.real).to(blank.device)
            found.append(part.view_as(blank))
        return found

    return flat, split


def has_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim > 3 and not tensor.is_contiguous() and tensor.stride(1) == 1


def flattened(tensors: list[Tensor], are_last: list[bool]) -> Tensor:
    laid = [t.movedim(1, -1) if last else t for t, last in zip(tensors, are_last, strict=True)]
    return torch.cat([tensor.flatten().to(tensors[0].device) for tensor in laid])
