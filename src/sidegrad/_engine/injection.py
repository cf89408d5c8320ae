"""Give each term a token, whose node sends the term's gradient in backward.

A token is made right after its layer has run, so autograd runs its node right before the layer's.
The node evaluates the term, and so one objective's workspace is alive at a time.
"""

import contextvars
import copy
import gc
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from sidegrad._engine.scale import Factor, seed
from sidegrad._engine.term import Term, Unpack, evaluate_and_check
from sidegrad._engine.ties import OTHER_WAY, trigger
from sidegrad._protocol import has_state
from sidegrad._torch import graph, private, trees
from sidegrad._torch.extra_passes import nested_grad
from sidegrad._torch.sizing import has_no_size

Contents = tuple[Sequence[nn.Module], Sequence[Tensor]]  # of an objective
Write = Callable[[Tensor], None]  # logs a loss


def can_wait(term: Term, contents: Contents, local: Tensor) -> bool:
    """Whether the objective does in backward just what it would do now."""
    parts, tensors = contents
    if "layer" in term.keywords:  # it may send a gradient straight to the weights
        return False
    if term.target is not None and any(t.requires_grad for t in trees.tensors(term.target)):
        return False
    if not parts:
        return not getattr(term.objective, "needs_forward", False)
    if any(has_no_size(tensor) or tensor.device != local.device for tensor in tensors):
        return False
    # Backward comes to the layers in reverse, and state must change in their order.
    return not any(has_state(part) or getattr(part, "needs_forward", False) for part in parts)


def token_of_loss(loss: Tensor, start: Tensor, layer: str, write: Write) -> Tensor:
    """The token of a term that has been evaluated. Only its gradient waits for backward."""
    if not loss.requires_grad:  # else there would be no node, and no logged loss
        loss = loss.detach().requires_grad_()
    return trigger(loss, start, partial(_arrive, layer, write, loss.detach()))


def save_as_token(local: Tensor, layer_input: Tensor | None) -> None:
    """Save what a token saves, and nothing more, for a checkpoint that counts saved tensors."""
    if private.saving_is_hooked():
        _inject(None, local, layer_input, local.new_empty(0, requires_grad=True))


def surroundings() -> tuple[contextvars.Context, torch.device | None]:
    """The caller's context variables and default device, which a backward's own thread lacks."""
    return contextvars.copy_context(), private.default_device()


class Waiting:
    """A term that waits for backward, with what it would have found in forward.

    A user's own attributes and closures are not kept.
    """

    heads: Sequence[Tensor] = ()
    settings: Sequence[tuple[nn.Module, str, Any]] = ()
    stamps: Sequence[Any] = ()

    def __init__(
        self,
        term: Term,
        contents: Contents,
        unpack: Unpack,
        factors: Any,
        write: Write,
        around: Any,
    ) -> None:
        self.term, self.unpack, self.write = term, unpack, write
        self.factors: tuple[Factor, Factor] = factors
        self.variables, self.device = around
        if parts := contents[0]:
            self.heads = [tensor for tensor in contents[1] if tensor.requires_grad]
            self.settings = [
                (part, name, copy.copy(getattr(part, name)))
                for part in parts
                for name in ("training", *getattr(type(part), "scheduled", ()))
            ]
        if term.target is not None or self.heads or term.keywords:
            self.stamps = self._stamps()

    def token(self, local: Tensor, layer_input: Tensor | None) -> Tensor:
        # With nothing to train there would be no node, and then no logged loss.
        trains = local.requires_grad or self.heads
        anchor = None if trains else local.new_empty(0, requires_grad=True)
        return _inject(self, local, layer_input, anchor, *self.heads)[1]  # type: ignore[no-any-return]

    def grads(self, node: Any) -> Sequence[Tensor | None]:
        """For the output, and then for the heads."""
        term, heads, (local, layer_input) = self.term, self.heads, node.saved_tensors
        layer, sends = term.origin.label, node.needs_input_grad[1]
        if torch.is_grad_enabled():
            _refuse_higher_order(layer)
        if self.stamps and self._stamps() != self.stamps:
            raise RuntimeError(
                f"{layer}: the target or the objective's parameters changed in place between "
                "forward and backward. Pass a copy of the target, and step optimizers after "
                "backward."
            )
        leaf, edge = None, (node, 0)
        private.set_grad_enabled(True)
        try:
            if not sends:
                local = local.detach()
            elif heads:  # a pass that asks for them would go on through this node
                local = private.writable_alias(leaf := local.detach().requires_grad_())
                edge = graph.edge_of(local)
            if private.graph_is_retained():  # the objective may work in place
                local = private.copy_on_write(local)
                layer_input = None if layer_input is None else private.copy_on_write(layer_input)
            inputs = term, local, layer_input, self.unpack
            if self.device is None and not self.settings:
                loss, leaves = self.variables.copy().run(evaluate_and_check, *inputs)
            else:
                loss, leaves = self._as_in_forward(*inputs)
        finally:
            private.set_grad_enabled(False)
        wanted = (GradientEdge(*edge), *heads) if sends else heads
        if wanted and loss.requires_grad:
            grads = nested_grad(
                (loss,), wanted, (seed(loss, *self.factors, layer),), parameters=heads
            )
        else:
            grads = (None,) * len(wanted)
        loss = loss.detach()
        if leaves:
            known = {id(leaf), *map(id, heads)}
            strangers = [weakref.ref(tensor) for tensor in leaves if id(tensor) not in known]
            del leaves, local, inputs
            _refuse_survivors(layer, strangers)
        self.write(loss)
        return grads if sends else (None, *grads)

    def _as_in_forward(self, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
        with ExitStack() as undo:
            if self.device is not None:
                undo.enter_context(torch.device(self.device))
            for part, name, value in self.settings:
                if not _same(present := getattr(part, name), value):
                    undo.callback(setattr, part, name, present)
                    setattr(part, name, value)
            return self.variables.copy().run(evaluate_and_check, *arguments)  # type: ignore[no-any-return]

    def _stamps(self) -> list[Any]:
        """Something that changes when the objective's other inputs do."""
        term = self.term
        inputs = (*trees.leaves(term.target), *term.keywords.values(), *self.heads)
        return [_stamp(leaf) for leaf in inputs]


class _Inject(torch.autograd.Function):
    """The heads are inputs, so their gradients travel through autograd, as DDP requires."""

    @staticmethod
    def forward(ctx: Any, waiting: Waiting, local: Tensor, layer_input: Any, *_: Any) -> Any:
        """A copy that outlasts in-place ops, and the token. The objective starts from the copy."""
        ctx.waiting, kept = waiting, private.copy_on_write(local)
        ctx.save_for_backward(kept, layer_input)
        ctx.set_materialize_grads(False)
        return kept, local.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: None, signal: Tensor | None) -> tuple[Tensor | None, ...]:
        if signal is None:
            return (None,) * len(ctx.needs_input_grad)
        h, *head_grads = ctx.waiting.grads(ctx)
        return None, h, None, None, *head_grads


_inject = private.quick_apply(_Inject)


def _arrive(layer: str, write: Write, loss: Tensor) -> None:
    _refuse_higher_order(layer)
    write(loss)


def _refuse_higher_order(layer: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"{layer}: injection cannot serve create_graph=True. {OTHER_WAY}")


def _same(present: Any, value: Any) -> bool:
    """By identity, since comparing tensors would wait for the device."""
    if type(present) is type(value) is list and len(present) == len(value):
        return all(a is b for a, b in zip(present, value, strict=True))
    return present is value


def _stamp(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return id(leaf), private.version(leaf)
    if isinstance(leaf, (np.ndarray, np.generic)):
        return hash(leaf.tobytes())
    return repr(leaf) if isinstance(leaf, (int, float, str)) else None


def _refuse_survivors(layer: str, leaves: list[weakref.ref[Tensor]]) -> None:
    """A leaf that went with the objective's graph was its own, and nobody misses its gradient."""
    if any(ref() is not None for ref in leaves):
        gc.collect()
    for ref in leaves:
        if (leaf := ref()) is not None:
            raise RuntimeError(
                f"{layer}: the objective uses a trainable tensor of shape {tuple(leaf.shape)} "
                "that is not its own parameter, so injection would drop its gradient. Make the "
                "objective an nn.Module that holds it, detach it, or use return_local_loss=True."
            )
