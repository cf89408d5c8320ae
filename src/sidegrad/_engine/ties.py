"""Make a backward through the model's output run other nodes too.

A placeholder is an empty tensor whose `grad_fn` is such a node. The node does its work only if the
placeholder gets a gradient that is not None.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidegrad._engine.scale import Multiplier, Weighted, mean_of, seeds
from sidegrad._text import RETURN_IT, describe
from sidegrad._torch import graph, trees
from sidegrad._torch.compiling import traced_or_eager
from sidegrad._torch.extra_passes import in_second_pass
from sidegrad._torch.precision import carriers
from sidegrad._torch.private import quick_apply, will_run


def tie(output: Tensor, *placeholders: Tensor) -> Tensor:
    """An alias of `output` whose backward also runs the placeholders' nodes."""
    tied: Tensor = _Tie.apply(output, *placeholders)
    return tied


def tie_losses(
    losses: list[Tensor], placeholder: Tensor, multiplier: Multiplier
) -> Sequence[Tensor]:
    """The same for the model's own losses, whose gradient also sets `multiplier`."""
    tied: Sequence[Tensor] = _TieLosses.apply(multiplier, placeholder, *losses)
    return tied


def carriers_in(output: object, layer: str | None) -> list[Tensor]:
    """The tensors of the model's output through which a backward may come for `layer`."""
    found = carriers(trees.tensors(output))
    if not found and layer is not None:
        raise TypeError(
            "Expected a floating-point tensor in the model's output to carry the gradient of "
            f"{layer}, found {describe(output)}. {RETURN_IT}"
        )
    return found


def total(losses: list[Tensor], device: torch.device | None) -> Tensor:
    if not losses:
        return torch.zeros((), device=device)
    return torch.stack([x if x.device == device else x.to(device) for x in losses]).sum()


class Gate:
    """Bundles a step's placeholders, and refuses a backward that reaches a layer but would miss
    them.

    It lives in the graph, so it holds no activation.
    """

    def __init__(self, is_late: bool = False) -> None:
        self.armed, self.multiplier = False, Multiplier(is_late)
        self.first: list[Callable[[], None]] = []  # run before any gradient is sent
        self.node: Callable[[], object] = lambda: None

    def watch(self, outputs: Sequence[Tensor] | None, local: Tensor, layer: str) -> None:
        """A compiled part keeps a layer's `outputs` inside, and has one node for all."""
        for output in outputs or (local,):
            # Our own Function, which calls these faster than hooks.
            if hasattr(node := output.grad_fn, "watchers"):
                node.watchers += (partial(self._check, layer, 0),)  # type: ignore[union-attr]
            elif node is not None:
                slot = output.output_nr if outputs else None
                node.register_prehook(partial(self._check, layer, slot))

    def bundle(
        self,
        layer: str | None,
        placeholders: Sequence[Tensor],
        losses: Sequence[Weighted],
    ) -> Tensor:
        """One placeholder that runs `placeholders` and starts `losses`, so that each output needs
        one tie.

        `layer` is one that injects, or None if there are only isolated blocks.
        """
        scalars = [loss for loss, _, _ in losses]
        starts = [(loss.detach(), weight, name) for loss, weight, name in losses]
        # If no input requires grad, autograd makes no node, and the loss would not be logged.
        anchor = [] if placeholders or layer is None else [graph.anchor(scalars[0])]
        placeholder: Tensor = _bundle(self, layer, starts, *scalars, *placeholders, *anchor)
        if placeholder.grad_fn is not None:
            self.armed, self.node = True, weakref.ref(placeholder.grad_fn)
        return placeholder

    @traced_or_eager
    def _check(self, layer: str, slot: int | None, grads: Sequence[Tensor | None]) -> None:
        if not self.armed or in_second_pass():
            return
        if all(grad is None for grad in (grads if slot is None else [grads[slot]])):
            return
        if (node := self.node()) is None or not will_run(node):  # as on another device's thread
            if self.multiplier.is_late:
                raise RuntimeError(
                    f"A backward reached {layer} without passing through the loss that its "
                    "ModelLoss picks, so its local gradient would be lost. Pick the loss that "
                    "you train on."
                )
            raise RuntimeError(
                f"A backward reached {layer} without passing through the net's output, so its "
                "local gradient would be lost. This happens if the loss uses only features from a "
                f"hook or an attribute. {RETURN_IT}"
            )


class _Bundle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Gate, layer: str | None, losses: Any, *tensors: Tensor) -> Tensor:
        ctx.gate, ctx.layer, ctx.losses = gate, layer, losses
        ctx.placeholders = list(map(Tensor.detach, tensors[len(losses) :]))
        ctx.set_materialize_grads(False)
        return tensors[-1].new_empty((0,))

    @staticmethod
    def backward(ctx: Any, signal: Tensor | None) -> tuple[Tensor | None, ...]:
        gate = ctx.gate
        if signal is None:
            if not in_second_pass():
                gate.node = lambda: None
            return (None,) * len(ctx.needs_input_grad)
        if torch.is_grad_enabled() and ctx.layer is not None:
            raise RuntimeError(
                f"{ctx.layer}: local gradients that are added in backward do not support "
                f"create_graph=True. {RETURN_IT}"
            )
        for action in gate.first:
            action()
        gate.armed = False
        return None, None, None, *seeds(ctx.losses, gate.multiplier.value), *ctx.placeholders


_bundle = quick_apply(_Bundle)


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *placeholders: Tensor) -> Tensor:
        ctx.main_inputs = 1  # a message follows the output, not the placeholders
        ctx.placeholders = [placeholder.detach() for placeholder in placeholders]
        ctx.set_materialize_grads(False)
        return output.detach()  # no copy, and unlike a view it may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or in_second_pass():
            return grad, *[None] * len(ctx.placeholders)
        return grad, *ctx.placeholders


class _TieLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, multiplier: Multiplier, placeholder: Tensor, *losses: Tensor) -> Any:
        ctx.multiplier, ctx.placeholder = multiplier, placeholder.detach()
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, losses))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        reached = [grad.detach() for grad in grads if grad is not None]
        if not reached or in_second_pass():
            return None, None, *grads
        ctx.multiplier.value = mean_of(reached)
        return None, ctx.placeholder, *grads
