"""The route of any module: the local gradient reaches the module's parameters alone.

The module runs once, so the task's gradient is unchanged, also for tensors that the module reads or
writes through attributes and hooks. The local gradient takes a nested pass through that same graph,
from the output to the parameters. BatchNorm statistics and dropout masks are therefore shared by
construction.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node

from sidegrad._reach.intercepting import lifted_by
from sidegrad._reach.merging import Merging, sum_of
from sidegrad._text import add_context
from sidegrad._torch import graph, private, trees
from sidegrad._torch.compiling import COMPILED, allow_repeats
from sidegrad._torch.cutting import twin
from sidegrad._torch.extra_passes import (
    buffers_kept,
    extra_pass,
    nested_grad,
    refuse_reentrant_checkpoint,
)
from sidegrad._torch.graph import Edge
from sidegrad._torch.group_norm import fix_group_norms
from sidegrad._torch.precision import can_have_gradient
from sidegrad._torch.sizing import has_no_size

# The edges of a module's arguments. Under torch.func and the compiler, a tensor that has them.
Entry = list[Edge] | Tensor


class Confinement(NamedTuple):
    layer: str
    recomputable: nn.Module | None  # holds the buffers that a checkpoint may update once more
    edges: list[Edge]


def enter(arguments: object) -> Entry:
    """Record where the module's arguments come from, before it can change them in place."""
    # An in-place op on a view sends its gradient to the view's base.
    inputs = [t for tensor in trees.tensors(arguments) for t in (tensor, private.base(tensor))]
    if private.transforms_active() and (inputs := [t for t in inputs if can_have_gradient(t)]):
        return MarkEntry.apply(*inputs)  # type: ignore[no-any-return]
    return [graph.edge_of(t) for t in inputs if t.requires_grad]


def leave(site: Any, parts: Sequence[nn.Module], entry: Entry, output: Tensor) -> Tensor:
    """An alias of `output` whose gradient goes to the parameters of `parts`, and not past `entry`.

    The first part is the module that ran. `site` has its `label` and its `model`.
    """
    modules, parameters, buffers = private.contents(*parts)
    if any(
        map(private.is_fsdp_unit, modules[1:])
    ):  # FSDP has restored its shards, which are in no graph
        name = next(
            name for name, m in parts[0].named_modules() if name and private.is_fsdp_unit(m)
        )
        raise RuntimeError(
            f'{site.label} contains the FSDP unit "{name}", whose parameters its local gradient '
            "cannot reach. Shard the selected module as one unit, or select the inner one."
        )
    parameters = [p for p in parameters if not has_no_size(p)]
    if not any(p.requires_grad for p in parameters) and not private.transforms_active():
        return twin(output.detach())
    return confined(site, parts[0], bool(buffers), entry, output, parameters)


def confined(
    site: Any,
    ran: nn.Module,
    has_buffers: bool,
    entry: Any,
    output: Tensor,
    parameters: list[Tensor],
) -> Tensor:
    recomputable = site.model if private.in_foreign_checkpoint() else ran if has_buffers else None
    edges, marker = ([], entry) if isinstance(entry, Tensor) else (entry, None)
    module = Confinement(site.label, recomputable, edges)
    confine = Confine.apply if private.transforms_active() else _confine
    local: Tensor = confine(module, 1, marker, private.unwrapped(output), *parameters)[0]
    return local


class MarkEntry(torch.autograd.Function):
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
    def vmap(info: object, in_dims: object, *inputs: Tensor) -> tuple[Tensor, None]:
        return MarkEntry.apply(*inputs), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return torch.zeros(0)


class Confine(torch.autograd.Function):
    """Alias the sources, and let the aliases' gradients reach the targets only.

    The arguments are the entry if it is a tensor, then the sources, then the targets. As
    inputs, the sources make the outer backward wait, so their graph is whole for the nested pass.
    """

    @staticmethod
    def forward(
        module: Confinement, count: int, entry: object, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        return tuple(map(twin, tensors[:count]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.module, count, ctx.entry, *tensors = inputs
        ctx.targets = tensors[count:]
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        nothing = (None,) * (3 + len(grads))
        return *nothing, *_confined_grads(ctx, grads)

    @staticmethod
    def vmap(info: object, in_dims: Any, *inputs: Any) -> tuple[Any, Any]:
        count = inputs[1]
        return Confine.apply(*inputs), in_dims[3 : 3 + count]

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> None:
        raise NotImplementedError(
            f'{ctx.module.layer}: reach="layer" supports forward-mode derivatives only on conv '
            'and linear layers. Use reverse mode (grad, jacrev) or reach="upstream", or select '
            "its conv and linear layers."
        )


def _confined_grads(ctx: Any, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
    module, edges = ctx.module, list(ctx.next_functions)
    entry = None if ctx.entry is None else edges.pop(0)[0]
    cuts = set(module.edges if entry is None else entry.next_functions)
    seeds = [(edge, g) for edge, g in zip(edges, grads, strict=False) if edge[0] and g is not None]
    targets = {edge: i for i, edge in enumerate(edges[len(grads) :]) if edge[0]}
    inside, ends, stops = _survey([edge for edge, _ in seeds], cuts, targets)
    refuse_reentrant_checkpoint(inside, module.layer)
    fix_group_norms(inside)
    found: list[Tensor | None] = [None] * len(ctx.targets)
    if not ends:
        return found

    create_graph = torch.is_grad_enabled()
    incoming = [g.clone() if create_graph else g for _, g in seeds]
    try:
        with (
            nullcontext() if module.recomputable is None else buffers_kept(module.recomputable),
            Merging(inside, set() if create_graph else set(map(id, ctx.targets)), cuts),
        ):
            run = partial(
                nested_grad,
                [GradientEdge(*edge) for edge, _ in seeds],
                [GradientEdge(*edge) for edge in ends],
                incoming,
                parameters=ctx.targets,
                retain_graph=True,
                create_graph=create_graph,
            )
            results = extra_pass(inside, stops, run, second=True)
    except RuntimeError as error:
        add_context(
            error,
            f"Raised in the local backward pass through {module.layer}, which must retain its "
            'graph. Select its conv and linear layers, or use reach="upstream".',
        )
        raise
    for i, result in zip(ends.values(), results, strict=True):
        found[i] = sum_of(found[i], result)
    if create_graph and (reached := [grad for grad in found if grad is not None]):
        # The results depend on the module's input too, so their gradients must also stop there.
        tensors = (ctx.entry, *reached, *ctx.targets, *incoming)
        confined = iter(Confine.apply(module, len(reached), *tensors))
        return [None if grad is None else next(confined) for grad in found]
    return found


_confine = private.quick_apply(Confine)


def _survey(
    sources: list[Edge], cuts: set[Edge], targets: dict[Edge, int]
) -> tuple[list[Node], dict[Edge, int], list[Edge]]:
    """The nodes of the pass; where it takes each target's gradient; and where it must stop.

    It must not go on from the inputs to an earlier use of the parameters, nor from one target to
    another that it was computed from.
    """
    inside: dict[Node, None] = {}
    direct: dict[Edge, int] = {}
    lifted: dict[Edge, Edge] = {}
    stops = set()
    stack: list[Any] = list(sources)
    while stack:
        node, _ = edge = stack.pop()
        if edge in targets:
            direct[edge] = targets[edge]
        if edge in targets or edge in cuts:
            stops.add(edge)
        elif node is not None and node not in inside:
            inside[node], following = None, node.next_functions
            if type(node).__name__ == COMPILED:
                allow_repeats(node)
            for slot in range(count := lifted_by(node)):
                lifted[node, slot] = following[slot]
            stack += following[count:]
    ends = {edge: targets[to] for edge, to in lifted.items() if to in targets and to not in direct}
    return list(inside), direct | ends, [edge for edge in stops if edge[0] is not None]
