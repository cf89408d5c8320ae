"""Read an autograd graph."""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from sidegrad._torch.private import base

Edge = tuple[Node, int]  # a node and one of its slots, as in `next_functions`


def edge_of(tensor: Tensor) -> Edge:
    """Where the gradient of `tensor` enters the graph."""
    return tensor.grad_fn or get_gradient_edge(tensor).node, tensor.output_nr


def edges_into(tensors: Iterable[Tensor]) -> set[Edge]:
    """An in-place op on a view sends its gradient to the view's base, so those count too."""
    return {edge_of(t) for tensor in tensors for t in (tensor, base(tensor)) if t.requires_grad}


def reaches(tensor: Tensor, edges: set[Edge]) -> bool:
    """Whether a gradient for `tensor` would go on to one of `edges`."""
    if not tensor.requires_grad:
        return False
    nodes = walk([edge_of(tensor)[0]], stop={node for node, _ in edges})
    return edge_of(tensor) in edges or any(not edges.isdisjoint(n.next_functions) for n in nodes)


def anchor(beside: Tensor) -> Tensor:
    """An empty leaf, which makes a Function get a node. A subclass's `new_empty` may refuse."""
    return torch.empty(0, dtype=beside.dtype, device=beside.device, requires_grad=True)


def walk(roots: Iterable[Node | None], stop: Container[Node | None] = ()) -> list[Node]:
    """Each node that `roots` lead to, without passing beyond the nodes in `stop`."""
    nodes = [root for root in dict.fromkeys(roots) if root is not None]
    seen = {None, *nodes}
    for node in nodes:
        if node not in stop:
            for to, _ in node.next_functions:
                if to not in seen:
                    seen.add(to)
                    nodes.append(to)  # type: ignore[arg-type]
    return nodes


def notes(node: Any) -> dict[Any, Any]:
    """A dict that lives as long as `node`."""
    metadata: dict[Any, Any] = node.metadata
    return metadata


def leaf_of(node: Node) -> Tensor | None:
    """The leaf tensor whose gradient `node` accumulates, if it is such a node."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None  # type: ignore[attr-defined]


def leaves_among(nodes: Iterable[Node]) -> list[Tensor]:
    return [leaf for node in nodes if (leaf := leaf_of(node)) is not None]
