"""The isolated route: differentiate a block during forward, and hand over the result in backward.

A block is the graph between a cut and the cuts before it. Differentiating it at once frees that
graph. The gradients then wait in one node, through which the user's backward takes them to the
parameters, so that `zero_grad`, accumulation, hooks and DDP see nothing unusual.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from sidegrad._autograd import graph, trees
from sidegrad._autograd.graph import Edge, edge_of
from sidegrad._autograd.group_norm import mend
from sidegrad._autograd.precision import at_least_float32
from sidegrad._autograd.reentry import extra_pass, nested_grad, refuse_reentrant_checkpoint
from sidegrad._routing.cutting import is_cut
from sidegrad._routing.deferral import sum_of
from sidegrad._routing.injection import tie
from sidegrad._torch_private import base

_SPENT = "sidegrad.cut"  # in a node's metadata: the layer whose block it was


@dataclass
class Block:
    """The part of a graph that some tensors come from, within one call."""

    nodes: set[Node] = field(default_factory=set)
    ends: dict[Edge, Tensor] = field(default_factory=dict)  # leaves, and the call's arguments


@dataclass(frozen=True)
class Gradients:
    """A block's finished gradients, which are `scale` times too large."""

    layer: str
    ends: list[Tensor]
    grads: list[Tensor]
    scale: Tensor | None

    def carrier(self, value: Tensor) -> Tensor:
        """A copy of the scalar `value`. Its gradient times these goes to the block's ends."""
        carrier: Tensor = _Deliver.apply(self, value.detach(), *self.ends)
        return carrier


class Cuts:
    """Finds and differentiates blocks in the graph of one call."""

    def __init__(self, arguments: Any, target: Any) -> None:
        self.arguments = _edges_into(arguments)
        self.borders = _edges_into(target) | self.arguments
        self.spent_arguments: dict[Edge, str] = {}

    def trace(self, tensors: Iterable[Tensor], block: Block | None = None) -> Block:
        """The block behind `tensors`. If one is given, it grows."""
        block = Block() if block is None else block
        stack = [edge_of(tensor) for tensor in tensors if tensor.requires_grad]
        dead_ends = False
        while stack:
            node, _ = edge = stack.pop()
            end = self.borders.get(edge, graph.leaf_of(node))
            if end is not None:
                block.ends[edge] = end
            elif is_cut(node):
                dead_ends = True
            elif node not in block.nodes:
                if not _is_cached_cast(node):
                    block.nodes.add(node)
                stack.extend((to, slot) for to, slot in node.next_functions if to is not None)
        if dead_ends:
            block.nodes &= _leading_to(block.ends, block.nodes)
        return block

    def refuse_bypass(self, block: Block, reader: str) -> None:
        """Raise if `block`, which `reader` is made from, reaches behind an earlier cut."""
        arguments = (self.spent_arguments.get(edge) for edge in block.ends)
        for layer in (*(graph.notes(node).get(_SPENT) for node in block.nodes), *arguments):
            if layer is not None:
                raise _bypass(layer, reader)

    def claim(self, block: Block, layer: str) -> None:
        """Note that the arguments which `block` reads lie behind `layer`'s cut."""
        self.spent_arguments |= {edge: layer for edge in block.ends if edge in self.arguments}

    def differentiate(
        self, layer: str, block: Block, loss: Tensor, half_outputs: Sequence[GradientEdge]
    ) -> Gradients:
        """Take the gradient of `loss`, which lies in `block`, and free the block's graph.

        `half_outputs` are the objectives' inputs, if the block works in float16.
        """
        refuse_reentrant_checkpoint(block.nodes, f"The isolated block of {layer}")
        mend(block.nodes)
        edges, ends = [GradientEdge(*edge) for edge in block.ends], list(block.ends.values())
        # The pass may run on beyond an argument, on its way to a parameter that is used there too.
        outside = [edge for edge in edges if edge.node.next_functions]
        grad = partial(nested_grad, parameters=ends, retain_graph=bool(outside))
        scale = None
        with extra_pass((), outside):
            if half_outputs:
                grads, scale = _scaled_for_float16(grad, loss, half_outputs, edges)
            else:
                grads = grad([loss], edges, [torch.ones_like(loss)])
        reached = [(end, grad) for end, grad in zip(ends, grads, strict=True) if grad is not None]
        return Gradients(layer, [end for end, _ in reached], [grad for _, grad in reached], scale)


def seal(block: Block, layer: str) -> None:
    """Make any later gradient that enters `block` an error."""
    guard = partial(_refuse_gradient, layer)
    for node in block.nodes:
        graph.notes(node)[_SPENT] = layer
        node.register_prehook(guard)


def _scaled_for_float16(
    grad: Callable[..., Sequence[Tensor | None]],
    loss: Tensor,
    outputs: Sequence[GradientEdge],
    edges: Sequence[GradientEdge],
) -> tuple[Sequence[Tensor | None], Tensor]:
    """The gradients at `edges`, times a power of two that keeps them within float16's range.

    A GradScaler cannot help, since its factor may arrive only in backward. The gradient at
    `outputs` is brought to a norm of 8. Then the elements of a map of 10^8 are still normal
    numbers, and a weight gradient has room for a sum over 10^7 positions.
    """
    with extra_pass(graph.walk([loss.grad_fn], {edge.node for edge in outputs}), outputs):
        first = grad([loss], [*outputs, *edges], [torch.ones_like(loss)], retain_graph=True)
    seeds = {edge: h for edge, h in zip(outputs, first, strict=False) if h is not None}
    norm = torch.stack([loss.new_zeros(()), *(h.norm().to(loss) for h in seeds.values())]).norm()
    scale = (3 - norm.detach().log2().ceil()).nan_to_num(0, 0, 0).clamp(-60, 60).exp2()
    inner = grad(list(seeds), edges, [h * scale.to(h.device) for h in seeds.values()])
    grads = []
    for direct, through in zip(first[len(outputs) :], inner, strict=True):
        direct = None if direct is None else at_least_float32(direct) * scale.to(direct.device)
        grads.append(sum_of(direct, through))
    return grads, scale


def _edges_into(tree: Any) -> dict[Edge, Tensor]:
    """Where gradients leave the call, with tensors that keep that place through in-place ops."""
    found = [t for tensor in trees.tensors(tree) for t in (tensor, base(tensor)) if t.requires_grad]
    return {edge_of(t): t if t.is_leaf else tie(t, []) for t in found}


def _leading_to(ends: Container[Edge], nodes: Iterable[Node]) -> set[Node]:
    """Those of `nodes` that lead to `ends`. The rest exist only because a cut kept a graph."""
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
    if node.name() != "ToCopyBackward0":
        return False
    source = node.next_functions[0][0]
    return source is not None and graph.leaf_of(source) is not None


def _bypass(layer: str, reader: str) -> RuntimeError:
    return RuntimeError(
        f"A skip connection bypasses the cut after {layer}: {reader} uses a tensor from before "
        "that cut, so its gradient would leak into the isolated block. Isolate the module that "
        "contains the whole skip connection, or detach the tensor that takes it."
    )


def _refuse_gradient(layer: str, grads: tuple[Tensor | None, ...]) -> None:
    if any(grad is not None for grad in grads):
        raise _bypass(layer, "a loss")


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Gradients, value: Tensor, *ends: Tensor) -> Tensor:
        ctx.layer = gradients.layer
        ctx.save_for_backward(gradients.scale, *gradients.grads)
        ctx.set_materialize_grads(False)
        return value.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor | None) -> tuple[Tensor | None, ...]:
        if factor is None:
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"{ctx.layer} is isolated, and its graph was freed in forward, so it cannot serve "
                'create_graph=True. Use reach="layer" or "upstream", with return_local_loss=True.'
            )
        scale, *grads = ctx.saved_tensors
        factor = factor if scale is None else factor / scale
        return None, None, *(grad * factor.to(grad.device) for grad in grads)
