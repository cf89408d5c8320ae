"""Find the blocks in a step's graph, and seal them: a later gradient into one then raises."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from sidegrad._engine.ties import tie
from sidegrad._torch import graph, trees
from sidegrad._torch.compiling import COMPILED, allow_repeats
from sidegrad._torch.cutting import DEAD_END
from sidegrad._torch.graph import Edge, edge_of
from sidegrad._torch.private import base

OPENING = "_OpeningBackward"  # the class name of the node that stands for a kept block
_SPENT = "sidegrad.cut"  # in a node's metadata: the layer whose block it was


@dataclass
class Block:
    """The part of a graph that some tensors come from, within one call."""

    nodes: set[Node] = field(default_factory=set)
    ends: dict[Edge, Tensor] = field(default_factory=dict)  # leaves, arguments, kept blocks
    kinds: set[str] = field(default_factory=set)  # the class names of its nodes
    behind: str | None = None  # a layer whose cut it goes around

    def include(self, other: "Block") -> None:
        self.nodes |= other.nodes
        self.ends |= other.ends
        self.kinds |= other.kinds

    def refuse_bypass(self, reader: str) -> None:
        """Raise if this block, which `reader` is made from, reaches behind an earlier cut."""
        if self.behind is not None:
            raise _bypass(self.behind, reader)


class Cuts:
    """Finds blocks in the graph of one step."""

    def __init__(self, arguments: Any, target: Any) -> None:
        self.arguments = _edges_into(arguments)
        self.borders = _edges_into(target) | self.arguments
        self.spent_arguments: dict[Edge, str] = {}
        # The nodes of kept blocks, each with a tensor for each of its slots.
        self.openings: dict[Node | None, Sequence[Tensor]] = {}

    def trace(self, tensors: Iterable[Tensor], block: Block | None = None) -> Block:
        """The block behind `tensors`. If one is given, it grows."""
        block = Block() if block is None else block
        stack: list[Any] = [edge_of(tensor) for tensor in tensors if tensor.requires_grad]
        dead_ends = False
        while stack:
            node, _ = edge = stack.pop()
            kind = type(node).__name__
            if edge in self.borders or kind == "AccumulateGrad":
                block.ends[edge] = node.variable if kind == "AccumulateGrad" else self.borders[edge]
                block.behind = block.behind or self.spent_arguments.get(edge)
            elif node in self.openings:
                block.ends[edge] = self.openings[node][edge[1] % len(self.openings[node])]
            elif kind in (DEAD_END, OPENING):
                dead_ends = True
            elif node is not None and node not in block.nodes:
                if kind != "ToCopyBackward0" or not _is_cached_cast(node):
                    block.nodes.add(node)
                    block.kinds.add(kind)
                    if kind == COMPILED:
                        allow_repeats(node)
                    block.behind = block.behind or node.metadata.get(_SPENT)
                stack += node.next_functions
        if dead_ends:
            block.nodes &= _leading_to(block.ends, block.nodes)
        return block

    def claim(self, block: Block, layer: str) -> None:
        """Note that the arguments which `block` reads lie behind `layer`'s cut."""
        for edge in block.ends.keys() & self.arguments.keys():
            self.spent_arguments[edge] = layer

    def meets(self, tensor: Tensor | None, block: Block) -> bool:
        """Whether `tensor` comes from a node of `block`, or from an argument that it reads."""
        stack, seen = [] if tensor is None else [(tensor.grad_fn, tensor.output_nr)], set()
        while stack:
            node, _ = edge = stack.pop()
            if node in block.nodes or (edge in self.arguments and edge in block.ends):
                return True
            is_end = edge in self.borders or type(node).__name__ == OPENING
            if node is not None and node not in seen and not is_end:
                seen.add(node)
                stack.extend(node.next_functions)
        return False


def cut_behind(node: Node) -> str | None:
    """The layer whose sealed block has `node`, if any."""
    return graph.notes(node).get(_SPENT)


def mark(nodes: Iterable[Node], layer: str) -> None:
    """Note that `nodes` lie behind that layer's cut."""
    for node in nodes:
        graph.notes(node)[_SPENT] = layer


def seal(nodes: Iterable[Node], layer: str, window: Any) -> None:
    """Make any later gradient that enters `nodes` an error, unless it comes through the cut."""
    guard = partial(_refuse_gradient, layer, window)
    for node in nodes:
        node.register_prehook(guard)


def _edges_into(tree: object) -> dict[Edge, Tensor]:
    """Where gradients leave the call, with tensors that keep that place through in-place ops."""
    found = [t for tensor in trees.tensors(tree) for t in (tensor, base(tensor)) if t.requires_grad]
    return {edge_of(t): t if t.is_leaf else tie(t) for t in found}


def _leading_to(ends: Container[Edge], nodes: Iterable[Node]) -> set[Node]:
    """Those of `nodes` that lead to `ends`. The rest lead only to a cut's placeholder node."""
    users: defaultdict[Any, list[Node]] = defaultdict(list)
    for node in nodes:
        for edge in node.next_functions:
            is_end = edge in ends or (edge[0] is not None and _is_cached_cast(edge[0]))
            users[None if is_end else edge[0] or node].append(node)
    found, stack = set(), users[None]
    while stack:
        if (node := stack.pop()) not in found:
            found.add(node)
            stack.extend(users[node])
    return found


def _is_cached_cast(node: Node) -> bool:
    """Autocast casts a parameter once for all its uses, so blocks may share that node."""
    if type(node).__name__ != "ToCopyBackward0":
        return False
    source = node.next_functions[0][0]
    return source is not None and graph.leaf_of(source) is not None


def _bypass(layer: str, reader: str) -> RuntimeError:
    return RuntimeError(
        f"A skip connection bypasses the cut after {layer}: {reader} uses a tensor from before "
        "that cut, so its gradient would leak into the isolated block. Isolate the module that "
        "contains the whole skip connection, or detach that tensor. "
        'reach=sg.Isolated(skips="detach") does that for you, except in custom autograd Functions.'
    )


def _refuse_gradient(layer: str, window: Any, grads: tuple[Tensor | None, ...]) -> None:
    if not window.passes and any(grad is not None for grad in grads):
        raise _bypass(layer, "a loss")
