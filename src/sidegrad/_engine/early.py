"""Differentiate an objective with state as soon as it is evaluated, in forward.

It cannot wait for backward, which would update its buffers in reverse order. This way only its
gradients are kept, and not its activations.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import Node

from sidegrad._engine.injection import has_open_target
from sidegrad._engine.local_loss import LocalLoss
from sidegrad._engine.scale import Multiplier, Weighted, seeds, times
from sidegrad._torch import graph, private
from sidegrad._torch.extra_passes import extra_pass, nested_grad, refuse_reentrant_checkpoint
from sidegrad._torch.precision import autocast_off

_LARGE = 2**15  # elements of an output; for fewer, a pass of its own is not worth its time


def is_worth_it(loss: LocalLoss, multiplier: Multiplier) -> bool:
    plan, objective = loss.plan, loss.site.objective
    if not plan.has_state or plan.needs_forward or has_open_target(loss.prepared()):
        return False
    if multiplier.is_late and torch.float16 in (loss.local.dtype, loss.occasion.autocast):
        return False  # without the scaler's factor, its gradients could vanish
    if dist.is_available() and dist.is_initialized():
        # Its backward may hold a collective, so ranks must agree whatever their batches' sizes.
        return isinstance(objective, torch.nn.Module) and not private.holds_fsdp_unit(objective)
    return bool(loss.local.numel() >= _LARGE)


def differentiate(
    loss: LocalLoss, evaluate: Callable[[LocalLoss], Tensor], multiplier: Multiplier
) -> list[Weighted]:
    """Give `loss` a placeholder that holds its gradients. Returns what is left to start."""
    local, layer, start = loss.local, loss.site.label, private.next_node_number()
    leaf = local.detach().requires_grad_(local.requires_grad)
    loss.start_from(private.writable_alias(leaf) if leaf.requires_grad else leaf)
    value = evaluate(loss)
    weighted = [(value, loss.weight, layer)]
    if not value.requires_grad:
        return weighted
    nodes, is_closed = _nodes_since(value, start)
    refuse_reentrant_checkpoint(nodes, f"The objective of {layer}")
    # It may also use a tensor of the model's graph. Backward must then come through it for that.
    leaves = graph.leaves_among(nodes) if is_closed else [leaf] * leaf.requires_grad
    if not leaves:
        return weighted

    def run() -> tuple[Tensor | None, ...]:
        starts = seeds(weighted, multiplier.value)
        return nested_grad([value], leaves, starts, parameters=leaves, retain_graph=not is_closed)

    with autocast_off(local):
        grads = run() if is_closed else extra_pass(nodes, (), run, second=True)
    ends = [local if each is leaf else each for each in leaves]
    placeholder: Tensor = _hold(multiplier, layer, grads, *ends)
    private.run_next_to(placeholder.grad_fn, local.grad_fn)
    loss.hand_over(placeholder)
    return [] if is_closed else weighted


def _nodes_since(value: Tensor, start: int) -> tuple[list[Node], bool]:
    """The nodes of `value` from the number `start` on, and whether it has no older one."""
    nodes, is_closed = [graph.edge_of(value)[0]], True
    seen: set[Node | None] = {None, *nodes}
    for node in nodes:
        for to, _ in node.next_functions:
            if to is not None and to not in seen:
                seen.add(to)
                if private.node_number(to) >= start:  # as any leaf's is
                    nodes.append(to)
                else:
                    is_closed = False
    return nodes, is_closed


class _Hold(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, multiplier: Multiplier, layer: str, grads: Any, *ends: Tensor) -> Tensor:
        ctx.multiplier, ctx.layer = multiplier, layer
        ctx.save_for_backward(*grads)
        ctx.set_materialize_grads(False)
        return ends[0].new_empty((0,))

    @staticmethod
    def backward(ctx: Any, signal: Tensor | None) -> tuple[Tensor | None, ...]:
        if signal is None:
            return (None,) * len(ctx.needs_input_grad)
        grads = ctx.saved_tensors
        if ctx.multiplier.is_late:
            grads = [
                None if g is None else times(g, ctx.multiplier.value, ctx.layer) for g in grads
            ]
        elif private.graph_is_retained():  # a fused kernel may write over the gradient that it gets
            grads = [None if grad is None else grad.clone() for grad in grads]
        return None, None, None, *grads


_hold = private.quick_apply(_Hold)
