"""Keep a block's graph after its cut, for the later losses whose windows reach it.

The next block's input does not lead into this block's graph, because autograd raises on a freed
graph even if no gradient reaches it. It leads to one `_Opening` node. When a gradient arrives
there, that node runs a nested backward pass through each block of the window. After the block is
freed, it returns None. An opening leads to parameters and not to earlier openings, since autograd
would search such a chain to its end in every pass.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from sidegrad._isolation.blocks import OPENING, Block
from sidegrad._isolation.gradients import refuse_higher_order
from sidegrad._reach.merging import sum_of
from sidegrad._torch import graph
from sidegrad._torch.extra_passes import buffers_kept, extra_pass, nested_grad
from sidegrad._torch.private import after_backward, graph_is_retained

Grads = list[Tensor | None]
Ends = Mapping[graph.Edge, Tensor]


class Window:
    """Which blocks the running pass may enter. One step's blocks share it."""

    first = 0  # the number of the earliest
    passes = 0  # how many of our own are running; the seals let those through
    is_final = False  # whether forward has ended, so that the pass is the user's

    def within(self, ends: Ends) -> Ends:
        """`ends`, without the openings that the pass may not enter."""
        return {
            edge: end
            for edge, end in ends.items()
            if (kept := _opened_at(edge)) is None or (kept.ends and kept.number >= self.first)
        }

    def carry(self, ends: Ends, grads: Sequence[Tensor | None]) -> dict[graph.Edge, Any]:
        """Take the gradients at openings on through their blocks, each block once.

        Returns each other end that the pass comes to, with its gradient.
        """
        found: dict[graph.Edge, Any] = {}
        arrived: dict[KeptBlock, Grads] = {}
        while True:
            for (edge, end), grad in zip(ends.items(), grads, strict=True):
                if (kept := _opened_at(edge)) is None:
                    found[edge] = end, sum_of(found.get(edge, (end, None))[1], grad)
                else:
                    slots = arrived.setdefault(kept, [None] * len(kept.sources))
                    slot = edge[1] % len(slots)  # an alias or its twin
                    slots[slot] = sum_of(slots[slot], grad)
            if not arrived:
                return found
            latest = max(arrived, key=lambda kept: kept.number)
            ends, grads = latest.backward(arrived.pop(latest))


class KeptBlock:
    # For a block with its own optimizer: what takes its gradients, and returns the others.
    sink: Callable[..., Grads] | None = None
    step: Callable[[], None] | None = None

    def __init__(
        self,
        number: int,
        layer: str,
        window: Window,
        block: Block,
        outputs: list[Tensor],
        recomputable: nn.Module | None,
    ) -> None:
        self.number, self.layer, self.window = number, layer, window
        self.nodes, self.ends, self.outputs = list(block.nodes), dict(block.ends), outputs
        self.sources = [GradientEdge(*graph.edge_of(output)) for output in outputs]
        self.recomputable = recomputable

    def opened(
        self, first: int, taken: Container[int]
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Aliases of the outputs for the model, and second ones that keep their `grad_fn`.

        No window that enters here goes before the block `first`. The gradients of the ends whose
        ids are `taken` go to `sink`, and not through autograd.
        """
        self.taken, blocks, ends = taken, [self], {}
        for kept in blocks:
            for edge, end in kept.ends.items():
                if (earlier := _opened_at(edge)) is None and id(end) not in kept.taken:
                    ends[edge] = end
                elif earlier is not None and earlier.number >= first and earlier not in blocks:
                    blocks.append(earlier)
        values = [output.detach() for output in self.outputs]
        anchor = graph.anchor(values[0])
        aliases = _Opening.apply(self, values, list(ends), anchor, *ends.values())
        return aliases[: len(values)], aliases[len(values) :]

    def free(self) -> None:
        self.nodes, self.ends, self.outputs, self.sources = [], {}, [], []
        self.sink = self.step = None

    def backward(self, grads: Grads) -> tuple[Ends, Grads]:
        """The block's ends within the window, and what `grads` at its outputs send to them."""
        window, ends = self.window, self.window.within(self.ends)
        seeds = [(edge, g) for edge, g in zip(self.sources, grads, strict=True) if g is not None]
        found: Grads = [None] * len(ends)
        inner = [edge for edge in ends if edge[0].next_functions]
        undo = nullcontext() if self.recomputable is None else buffers_kept(self.recomputable)
        edges, tensors = [GradientEdge(*edge) for edge in ends], list(ends.values())
        window.passes += 1
        try:
            if seeds and ends:
                sources, incoming = zip(*seeds, strict=True)
                run = partial(
                    nested_grad, sources, edges, incoming, parameters=tensors, retain_graph=True
                )
                with undo:
                    found = list(extra_pass(self.nodes, inner, run, second=True))
        finally:
            window.passes -= 1
        if self.sink is not None:
            found = self.sink(tensors, found, scaled=window.is_final)
        if window.is_final:  # another opening may yet bring more
            after_backward(partial(self._end, graph_is_retained()))
        return ends, found

    def _end(self, is_retained: bool) -> None:
        if self.step is not None:
            self.step()
        if not is_retained:
            self.free()


def _opened_at(edge: graph.Edge) -> KeptBlock | None:
    return edge[0].block if type(edge[0]).__name__ == OPENING else None  # type: ignore[attr-defined]


class _Opening(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kept: KeptBlock, values: list[Tensor], edges: list[graph.Edge], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.block, ctx.edges, ctx.main_inputs = kept, edges, 0
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values * 2)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        kept, half = ctx.block, len(grads) // 2
        if kept.window.passes or not kept.ends or kept.number < kept.window.first:
            return (None,) * len(ctx.needs_input_grad)
        refuse_higher_order(kept.layer)
        found = kept.window.carry(*kept.backward(list(map(sum_of, grads[:half], grads[half:]))))
        return None, None, None, None, *[found.get(edge, (None, None))[1] for edge in ctx.edges]
