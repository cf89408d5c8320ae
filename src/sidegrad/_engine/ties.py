"""Make a backward through the model's output run other nodes too.

A token is an empty tensor that stands for such a node. The node acts when the token gets a
gradient, and does nothing when a backward merely passes by.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sidegrad._text import describe
from sidegrad._torch import trees
from sidegrad._torch.compiling import traced_or_eager
from sidegrad._torch.extra_passes import in_second_pass
from sidegrad._torch.precision import carriers
from sidegrad._torch.private import will_run

OTHER_WAY = "Call the net with return_local_loss=True and add the returned loss to yours."


def tie(output: Tensor, *tokens: Tensor) -> Tensor:
    """An alias of `output` whose backward also runs the tokens' nodes."""
    tied: Tensor = _Tie.apply(output, *tokens)
    return tied


def carriers_in(output: Any, layer: str | None) -> list[Tensor]:
    """The tensors of the model's output through which a backward may come for `layer`."""
    found = carriers(trees.tensors(output))
    if not found and layer is not None:
        raise TypeError(
            "Expected a floating-point tensor in the model's output to carry the gradient of "
            f"{layer}, found {describe(output)}. {OTHER_WAY}"
        )
    return found


def total(losses: list[Tensor], device: torch.device | None) -> Tensor:
    if not losses:
        return torch.zeros((), device=device)
    return torch.stack([x if x.device == device else x.to(device) for x in losses]).sum()


def trigger(loss: Tensor, seed: Tensor, first: Callable[[], None] | None = None) -> Tensor:
    """A token that calls `first`, and sends `seed` to the scalar `loss`."""
    token: Tensor = _Trigger.apply(loss, seed, first)
    return token


class Gate:
    """Bundles a step's tokens, and refuses a backward that reaches a layer but would miss them.

    It lives in the graph, so it holds no tensors.
    """

    def __init__(self) -> None:
        self.armed = False
        self.first: Callable[[], None] | None = None  # a check, before any gradient is sent
        self.node: Callable[[], Any] = lambda: None

    def watch(self, outputs: Sequence[Tensor] | None, local: Tensor, layer: str) -> None:
        """A compiled part keeps a layer's `outputs` inside, and has one node for all."""
        for output in outputs or (local,):
            if (node := output.grad_fn) is not None:
                slot = output.output_nr if outputs else None
                node.register_prehook(partial(self._check, layer, slot))

    def bundle(self, tokens: Sequence[Tensor]) -> Tensor:
        """One token for all, so that each of many outputs needs only one tie."""
        token: Tensor = _Bundle.apply(self, *tokens)
        if token.grad_fn is not None:
            self.armed, self.node = True, weakref.ref(token.grad_fn)
        return token

    @traced_or_eager
    def _check(self, layer: str, slot: int | None, grads: Sequence[Tensor | None]) -> None:
        if not self.armed or in_second_pass():
            return
        if all(grad is None for grad in (grads if slot is None else [grads[slot]])):
            return
        if (node := self.node()) is None or not will_run(node):  # as on another device's thread
            raise RuntimeError(
                f"A backward reached {layer} without passing through the net's output, so its "
                "local gradient would be lost. Does the loss use only features taken from a hook "
                f"or an attribute? {OTHER_WAY}"
            )


class _Bundle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Gate, *tokens: Tensor) -> Tensor:
        ctx.gate, ctx.tokens = gate, list(map(Tensor.detach, tokens))
        ctx.set_materialize_grads(False)
        return tokens[-1].new_empty(0)

    @staticmethod
    def backward(ctx: Any, signal: Tensor | None) -> tuple[Tensor | None, ...]:
        if signal is not None:
            if ctx.gate.first is not None:
                ctx.gate.first()
            ctx.gate.armed = False
            return None, *ctx.tokens
        if not in_second_pass():
            ctx.gate.node = lambda: None
        return (None,) * len(ctx.needs_input_grad)


class _Trigger(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, seed: Tensor, first: Callable[[], None] | None) -> Tensor:
        ctx.seed, ctx.first = seed, first  # not saved: a checkpoint does not recompute this
        ctx.set_materialize_grads(False)
        return loss.new_empty(0)

    @staticmethod
    def backward(ctx: Any, signal: Tensor | None) -> tuple[Tensor | None, None, None]:
        if signal is not None and ctx.first is not None:
            ctx.first()
        return None if signal is None else ctx.seed, None, None


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: Tensor, *tokens: Tensor) -> Tensor:
        ctx.main_inputs = 1  # a message follows the output, not the tokens
        ctx.tokens = [token.detach() for token in tokens]
        ctx.set_materialize_grads(False)
        if is_dynamo_compiling():  # which would rebuild an alias without this node
            return output.clone()
        return output.detach()  # no copy, and unlike a view it may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or (not is_dynamo_compiling() and in_second_pass()):
            return grad, *[None] * len(ctx.tokens)
        return grad, *ctx.tokens
