"""Keep a block's graph after its cut, for the later losses whose windows reach it.

The next block hangs on one node that stands for this one. While the block is kept, that node takes
a nested pass through it. Once the block is freed, the node lets nothing through, and holds nothing.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from sidegrad._isolation.blocks import Block
from sidegrad._isolation.gradients import refuse_higher_order
from sidegrad._reach.merging import sum_of
from sidegrad._torch import graph
from sidegrad._torch.extra_passes import ExtraPass, buffers_kept, nested_grad
from sidegrad._torch.private import graph_is_retained

Grads = list[Tensor | None]


class Window:
    """Which blocks the running pass may enter. One step's blocks share it."""

    first = 0  # the number of the earliest
    passes = 0  # how many of our own are running; the seals let those through
    is_final = False  # whether forward has ended, so that the pass is the user's


class KeptBlock:
    # Takes the gradients of a block with its own optimizer. The flag says that the task's are in.
    sink: Callable[[list[Tensor], Grads, bool], None] | None = None

    def __init__(
        self,
        number: int,
        layer: str,
        window: Window,
        block: Block,
        outputs: list[Tensor],
        recomputable: nn.Module | None,
    ) -> None:
        self.number, self.layer, self.window, self.recomputable = (
            number,
            layer,
            window,
            recomputable,
        )
        self.nodes, self.ends, self.outputs = list(block.nodes), dict(block.ends), outputs
        self.sources = [GradientEdge(*graph.edge_of(output)) for output in outputs]

    def opened(self, taken: Container[int]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Aliases of the outputs for the model, and twins that no in-place op can move.

        The gradients of the ends whose ids are `taken` go to `sink`, and not through autograd.
        """
        values, ends = [output.detach() for output in self.outputs], list(self.ends.values())
        self.passed_on = [i for i, end in enumerate(ends) if id(end) not in taken]
        self.anchor = values[0].new_empty(0, requires_grad=True)
        aliases = _Opening.apply(self, values, self.anchor, *(ends[i] for i in self.passed_on))
        return aliases[: len(values)], aliases[len(values) :]

    def wanted(self) -> dict[graph.Edge, Tensor]:
        """What a pass through this block asks for."""
        return self.ends | {graph.edge_of(self.anchor): self.anchor}

    def free(self) -> None:
        self.nodes, self.ends, self.outputs, self.sources, self.sink = [], {}, [], [], None

    def backward(self, grads: Grads) -> Grads | None:
        window, ends = self.window, list(self.ends.values())
        seeds = [(edge, g) for edge, g in zip(self.sources, grads, strict=False) if g is not None]
        if not ends or self.number < window.first:
            return None
        refuse_higher_order(self.layer)
        found: Grads = [None] * len(ends)
        again = not window.is_final or graph_is_retained()
        inner = [edge for edge in self.ends if edge[0].next_functions]
        undo = nullcontext() if self.recomputable is None else buffers_kept(self.recomputable)
        window.passes += 1
        try:
            with ExtraPass(self.nodes, inner, second=True), undo:
                if seeds:
                    sources, incoming = zip(*seeds, strict=True)
                    edges = [GradientEdge(*edge) for edge in self.ends]
                    found = list(
                        nested_grad(sources, edges, incoming, parameters=ends, retain_graph=True)
                    )
        finally:
            window.passes -= 1
        if self.sink is not None:
            self.sink(ends, found, window.is_final)
        if not again:
            self.free()
        return [found[i] for i in self.passed_on]


class _Opening(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kept: KeptBlock, values: list[Tensor], *ends: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.block, ctx.main_inputs = kept, 0
        ctx.set_materialize_grads(False)
        return tuple(value.detach() for value in values * 2)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        half = len(grads) // 2
        found = ctx.block.backward(list(map(sum_of, grads[:half], grads[half:])))
        return (None,) * len(ctx.needs_input_grad) if found is None else (None, None, None, *found)
