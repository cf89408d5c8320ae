"""Differentiate a block during forward, and hand over the result in backward.

Differentiating it at once frees its graph. The gradients then wait in one node, through which the
user's backward takes them to the parameters, so that `zero_grad`, accumulation, hooks and DDP see
nothing unusual.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sidegrad._isolation.blocks import Block
from sidegrad._torch import graph
from sidegrad._torch.extra_passes import (
    REENTRANT,
    extra_pass,
    nested_grad,
    refuse_reentrant_checkpoint,
)
from sidegrad._torch.group_norm import GROUP_NORM, fix_group_norms
from sidegrad._torch.precision import at_least_float32
from sidegrad._torch.private import quick_apply

Grads = Sequence[Tensor | None]

_VANISHED = 2.0**-24  # the largest gradient that float16 may round to zero


class HalfObjective(NamedTuple):
    """One objective of a block in float16."""

    loss: Tensor
    border: GradientEdge | None  # its input
    weight: float | Tensor
    tensors: Sequence[Tensor]  # its own


def differentiate(
    layer: str,
    block: Block,
    ends: Mapping[graph.Edge, Tensor],
    loss: Tensor,
    half_objectives: Sequence[HalfObjective],
    keeps: bool,
) -> tuple[Grads, Tensor | None]:
    """The gradients of `loss` at `ends`, and any scale on them. Frees `block`, or `keeps` it.

    `half_objectives` is empty unless the block runs in float16.
    """
    if REENTRANT in block.kinds and (keeps or loss.requires_grad):
        refuse_reentrant_checkpoint(block.nodes, f"The isolated block of {layer}")
    if not (loss.requires_grad and ends):
        return [None] * len(ends), None
    if GROUP_NORM in block.kinds:
        fix_group_norms(block.nodes)
    edges, outside = [], []
    for edge in ends:
        edges.append(GradientEdge(*edge))
        if edge[0].next_functions:  # the pass may go on, to an earlier use of a parameter
            outside.append(edge)
    grad = partial(nested_grad, parameters=list(ends.values()), retain_graph=keeps or bool(outside))

    def run() -> tuple[Grads, Tensor | None]:
        scale = _scale_for_float16(grad, half_objectives, loss) if half_objectives else None
        return grad([loss], edges, [torch.ones_like(loss) if scale is None else scale]), scale

    return extra_pass(block.nodes if keeps else (), outside, run) if keeps or outside else run()


def carrier(
    layer: str, loss: Tensor, ends: list[Tensor], grads: Grads, scale: Tensor | None
) -> Tensor:
    """A copy of `loss` whose backward hands `grads` to `ends`, times its own gradient."""
    reached, kept = [], [scale]
    for end, grad in zip(ends, grads, strict=True):
        if grad is not None:
            reached.append(end)
            kept.append(grad)
    if not reached:  # the usual loop still calls backward
        return loss.detach().requires_grad_(loss.requires_grad)
    return _deliver(layer, kept, [loss], *reached)  # type: ignore[no-any-return]


def refuse_higher_order(layer: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{layer} is isolated, which does not support create_graph=True: its graph is freed "
            'during the forward pass. Use reach="layer" or "upstream", with '
            "return_local_loss=True."
        )


def _scale_for_float16(
    grad: Callable[..., Grads], half_objectives: Sequence[HalfObjective], like: Tensor
) -> Tensor:
    """A power of two for the loss, which keeps the block's gradients within float16's range.

    A GradScaler cannot help, since its factor may arrive only in backward. So a pass through the
    heads alone measures them. The gradient at their input is brought to a norm of 8. Then the
    elements of a map of 10^8 are still normal numbers, and a weight gradient has room for a sum
    over 10^7 positions. The heads' own gradients are kept below 2^12.
    """
    sizes = [like.new_zeros(())]
    for loss, border, weight, tensors in half_objectives:
        borders = [] if border is None else [border]
        wanted = [*borders, *(tensor for tensor in tensors if tensor.requires_grad)]
        if not (wanted and loss.requires_grad):
            continue
        heads = graph.walk([loss.grad_fn], {edge.node for edge in borders})
        run = partial(grad, [loss], wanted, [torch.ones_like(loss)], retain_graph=True)
        found = extra_pass(heads, [(e.node, e.output_nr) for e in borders], run, second=True)
        for i, each in enumerate(found):
            if each is not None and each.numel():
                each = at_least_float32(each.to_dense())
                size = each.norm() / 8 if i < len(borders) else each.abs().max() / 2**12
                sizes.append((size.where(size > 0, _VANISHED) * weight).abs().to(like))
    return (-torch.stack(sizes).max().log2().ceil()).nan_to_num(0, 0, 0).clamp(-60, 60).exp2()


class _Deliver(torch.autograd.Function):
    """`kept` is a scale or None, and then the scaled gradients.

    `loss` is in a list, so it is no input.
    """

    @staticmethod
    def forward(
        ctx: Any, layer: str, kept: list[Tensor], loss: list[Tensor], *ends: Tensor
    ) -> Tensor:
        ctx.layer = layer
        ctx.save_for_backward(*kept)
        ctx.set_materialize_grads(False)
        return loss[0].detach()

    @staticmethod
    def backward(ctx: Any, factor: Tensor | None) -> tuple[Tensor | None, ...]:
        if factor is None:
            return (None,) * len(ctx.needs_input_grad)
        refuse_higher_order(ctx.layer)
        scale, *grads = ctx.saved_tensors
        if scale is not None:
            factor, grads = factor / scale, list(map(at_least_float32, grads))
        return (
            None,
            None,
            None,
            *[g * (factor if factor.is_cpu else factor.to(g.device)) for g in grads],
        )


_deliver = quick_apply(_Deliver)
