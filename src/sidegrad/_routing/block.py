"""The route of any module: the local gradient reaches the module's parameters alone.

The module runs once, and its graph is left as it is, so the task's gradient is ordinary whatever
enters or leaves the module by side doors. The local gradient takes a nested pass through that same
graph, from the output to the parameters. BatchNorm statistics and dropout masks are therefore
shared by construction.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.nn.parameter import is_lazy

from sidegrad._autograd import graph, trees
from sidegrad._autograd.compiling import uncompiled
from sidegrad._autograd.group_norm import mend
from sidegrad._autograd.precision import can_have_gradient
from sidegrad._autograd.reentry import (
    extra_pass,
    nested_grad,
    refuse_reentrant_checkpoint,
    second_pass,
)
from sidegrad._routing.deferral import deferring
from sidegrad._text import add_context
from sidegrad._torch_private import base, copy_on_write, saving_is_hooked, transforms_active


def enter(arguments: Any) -> Tensor:
    """Record where the module's arguments come from, before it can change them in place."""
    inputs = [t for t in trees.tensors(arguments) if can_have_gradient(t)]
    # An in-place op on a view sends its gradient to the view's base.
    bases = [base(t) for t in inputs if base(t) is not t]
    entry: Tensor = _Entry.apply(*inputs, *bases) if inputs else torch.zeros(0)
    return entry


def leave(
    layer: str, parts: Sequence[nn.Module], model: nn.Module, entry: Tensor, output: Tensor
) -> Tensor:
    """A copy of `output` whose gradient goes to the parameters of `parts`, and not past `entry`.

    The first part is the module that ran.
    """
    _refuse_shards_inside(layer, parts[0])
    parameters = [p for part in parts for p in part.parameters() if not is_lazy(p)]
    if not any(p.requires_grad for p in parameters) and not transforms_active():
        return copy_on_write(output.detach())
    block = _Block(layer, model if saving_is_hooked() else parts[0], entry.grad_fn, entry)
    # Only torch.func needs the entry as an input, to show its node at every level. Elsewhere that
    # edge could lead around a cut inside the module.
    entry = entry if transforms_active() else entry.detach()
    local: Tensor = _Confine.apply(block, 1, entry, output, *parameters)[0]
    return local


@dataclass(frozen=True)
class _Block:
    layer: str
    recomputable: nn.Module  # holds all that a checkpoint may run again for the nested pass
    entry: Node | None
    owner: Tensor  # of that node, which torch 2.9 would otherwise free


class _Entry(torch.autograd.Function):
    """An empty tensor whose node lists the edges of its inputs. No gradient uses it."""

    @staticmethod
    def forward(*inputs: Tensor) -> Tensor:
        return torch.zeros(0)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Tensor) -> tuple[Tensor, None]:
        return _Entry.apply(*inputs), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return torch.zeros(0)


class _Confine(torch.autograd.Function):
    """Copy the sources, and let the copies' gradients reach the targets only.

    The tensor arguments are the entry, then the sources, then the targets. As inputs, the
    sources make the outer backward wait, so their graph is still whole for the nested pass.
    """

    @staticmethod
    def forward(block: _Block, sources: int, entry: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(copy_on_write(source) for source in tensors[:sources])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.block, sources, ctx.entry, *tensors = inputs
        ctx.targets = tensors[sources:]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        nothing = (None,) * (3 + len(grads))
        return *nothing, *_confined_grads(ctx, grads)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *inputs: Any) -> tuple[Any, Any]:
        sources = inputs[1]
        return _Confine.apply(*inputs), in_dims[3 : 3 + sources]

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise NotImplementedError(
            f"{ctx.block.layer}: forward-mode derivatives cannot pass a block. Use reverse mode "
            '(grad, jacrev) or reach="upstream", or select its conv and linear layers.'
        )


@uncompiled("A nested backward pass cannot be compiled.")
def _confined_grads(ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    entry, *edges = graph.input_edges(ctx)
    gate = entry.node if entry else ctx.block.entry
    cuts = [edge for edge in graph.input_edges(gate) if edge] if gate else []
    seeds = [(edge, g) for edge, g in zip(edges, grads, strict=False) if edge and g is not None]
    sources = [edge for edge, _ in seeds]
    targets = {i: edge for i, edge in enumerate(edges[len(grads) :]) if edge}
    outside = {cut.node for cut in cuts}
    inside = set(graph.walk((source.node for source in sources), stop=outside)) - outside
    refuse_reentrant_checkpoint(inside, ctx.block.layer)
    mend(inside)
    if not sources or not targets:
        return [None] * len(ctx.targets)

    create_graph = torch.is_grad_enabled()
    incoming = [g.clone() if create_graph else g for _, g in seeds]
    try:
        # The pass must not go on from the inputs to an earlier use of the parameters, nor from
        # one target to another that it was computed from.
        with (
            extra_pass(inside, [*cuts, *targets.values()]),
            second_pass(ctx.block.recomputable),
            deferring(inside, set() if create_graph else set(map(id, ctx.targets)), outside),
        ):
            results = nested_grad(
                sources,
                list(targets.values()),
                incoming,
                parameters=ctx.targets,
                retain_graph=True,
                create_graph=create_graph,
            )
    except RuntimeError as error:
        add_context(
            error,
            f"Raised in the local backward pass through {ctx.block.layer}, which must retain its "
            'graph. Select its conv and linear layers, or use reach="upstream".',
        )
        raise
    found = {i: result for i, result in zip(targets, results, strict=True) if result is not None}
    if create_graph and found:
        # The results depend on the module's input too, so they are confined in turn.
        tensors = (ctx.entry, *found.values(), *ctx.targets, *incoming)
        found = dict(zip(found, _Confine.apply(ctx.block, len(found), *tensors), strict=True))
    return [found.get(i) for i in range(len(ctx.targets))]


def _refuse_shards_inside(layer: str, module: nn.Module) -> None:
    """An inner FSDP unit has put its shards back by now, and those are not in the graph."""
    for name, inner in module.named_modules():
        if name and is_fsdp_unit(inner):
            raise RuntimeError(
                f'{layer} contains the FSDP unit "{name}", whose parameters its local gradient '
                "cannot reach. Shard the block as one unit, or select the inner module."
            )


def is_fsdp_unit(module: nn.Module) -> bool:
    kinds = {cls.__name__ for cls in type(module).__mro__}  # by name: FSDP may not be built
    return bool(kinds & {"FSDPModule", "FullyShardedDataParallel"})
