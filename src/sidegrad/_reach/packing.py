"""Send several tensors along a route as one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sidegrad._torch import trees
from sidegrad._torch.precision import can_have_gradient


def packed(tree: Any) -> tuple[Tensor, list[Tensor], Callable[[Tensor], Any]]:
    """One flat tensor; those of `tree` that it holds; and what rebuilds the tree from a copy."""
    found = trees.distinct(trees.tensors(tree))
    sources = [tensor for tensor in found if can_have_gradient(tensor)]
    flat = torch.cat([tensor.flatten().to(sources[0].device) for tensor in sources])
    # Stand-ins of no size, so that neither the values nor their graph are kept a second time.
    kept = [t.new_empty(()).expand_as(t) if can_have_gradient(t) else t.clone() for t in found]
    outline, blanks = trees.replaced(tree, found, kept), list(filter(can_have_gradient, kept))

    def unpack(copy: Tensor) -> Any:
        parts, start = [], 0
        for blank in blanks:
            part = copy[start : start + blank.numel()].view_as(blank).to(blank.device)
            parts.append(part if blank.is_complex() else part.real)
            start += blank.numel()
        return trees.replaced(outline, blanks, parts)

    return flat, sources, unpack
