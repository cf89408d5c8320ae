"""Read an autograd graph."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

Edge = tuple[Node, int]  # a node and one of its slots, as in `next_functions`


def edge_of(tensor: Tensor) -> Edge:
    """Where the gradient of `tensor` enters the graph."""
    edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def input_edges(node: Any) -> list[GradientEdge | None]:
    """Where `node` sends gradients: one entry per tensor input, None if it needs no gradient."""
    return [None if to is None else GradientEdge(to, slot) for to, slot in node.next_functions]


def walk(roots: Iterable[Node | None], stop: Container[Node | None] = ()) -> Iterator[Node]:
    """Yield each node that `roots` lead to, without passing beyond the nodes in `stop`."""
    stack, seen = list(roots), set()
    while stack:
        node = stack.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        yield node
        if node not in stop:
            stack.extend(to for to, _ in node.next_functions)


def notes(node: Any) -> dict[Any, Any]:
    """A dict that lives as long as `node`."""
    metadata: dict[Any, Any] = node.metadata
    return metadata


def leaf_of(node: Node) -> Tensor | None:
    """The leaf tensor whose gradient `node` accumulates, if it is such a node."""
    leaf: Tensor | None = None if node.next_functions else getattr(node, "variable", None)
    return leaf
