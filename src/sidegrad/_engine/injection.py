"""Evaluate objectives inside backward, which the docs call injection.

A placeholder is an empty tensor whose autograd node evaluates an objective, and returns its
gradient. That node runs right before the layer's own, so only one objective's activations are in
memory at a time. Small objectives share a placeholder, and so one nested backward pass.
"""

import contextvars
import copy
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from sidegrad._engine.scale import Factor, seeds
from sidegrad._engine.term import Term, Unpack, evaluate_and_check
from sidegrad._protocol import has_state
from sidegrad._runs import ByRun
from sidegrad._torch import graph, private, trees
from sidegrad._torch.extra_passes import nested_grad
from sidegrad._torch.sizing import has_no_size

Contents = tuple[Sequence[nn.Module], Sequence[Tensor]]  # of an objective
Write = Callable[[Tensor], None]  # logs a loss
# With its own copy of the output, and layer_input.
WaitingInputs = tuple["Waiting", Tensor, Tensor | None]

_FIRST = 4  # the place of the first tensor among the arguments of `_Inject`
# The most elements in the outputs, targets and heads of terms that share a placeholder.
_SHARED = 2**16


def can_wait(term: Term, contents: Contents, local: Tensor) -> bool:
    """Whether evaluating the objective in backward gives the same result as evaluating it now."""
    parts, tensors = contents
    if "layer" in term.keywords:  # it may send a gradient straight to the weights
        return False
    if term.target is not None and any(t.requires_grad for t in trees.tensors(term.target)):
        return False
    if not parts:
        return not getattr(term.objective, "needs_forward", False)
    if any(has_no_size(tensor) or tensor.device != local.device for tensor in tensors):
        return False
    # Backward visits the layers in reverse, but buffers must be updated in forward order.
    return not any(has_state(part) or getattr(part, "needs_forward", False) for part in parts)


def placeholders_for(terms: Sequence[WaitingInputs], factor: Factor) -> list[Tensor]:
    """Placeholders for `terms`, which come in the order of their runs."""
    groups: list[list[WaitingInputs]] = []
    room, device = 0, None
    for kept in terms:
        waiting, local, layer_input = kept
        size = waiting.size + local.numel() + (0 if layer_input is None else layer_input.numel())
        if size > room or local.device != device:
            groups.append([])
            room, device = _SHARED, local.device
        groups[-1].append(kept)
        room -= size
    return [_placeholder(group, factor) for group in groups]


def _placeholder(group: Sequence[WaitingInputs], factor: Factor) -> Tensor:
    terms, outputs, inputs = zip(*group, strict=True)
    heads = [head for waiting in terms for head in waiting.heads]
    heads = trees.distinct(heads) if len(terms) > 1 else heads
    # If no input requires grad, autograd makes no node, and the loss would not be logged.
    trains = heads or outputs[-1].requires_grad
    anchor = () if trains else (graph.anchor(outputs[0]),)
    placeholder: Tensor = _inject(terms, factor, heads, inputs, *outputs, *heads, *anchor)[0]
    private.run_next_to(placeholder.grad_fn, outputs[-1].grad_fn)
    return placeholder


def save_as_placeholder(local: Tensor, layer_input: Tensor | None) -> None:
    """Save the same tensors as a placeholder would.

    A checkpoint requires that its recomputation saves as many tensors as its forward did.
    """
    if private.saving_is_hooked():
        anchor = graph.anchor(local)
        _inject((), 1.0, (), (layer_input,), private.copy_on_write(local), anchor)


class Waiting:
    """A term that is evaluated in backward, with the settings that it had in forward.

    A user's own attributes and closures are not kept.
    """

    heads: Sequence[Tensor] = ()
    settings: Sequence[tuple[nn.Module, str, Any]] = ()
    stamps: Sequence[Any] = ()
    size = 0  # of its target and its heads

    def __init__(
        self, term: Term, contents: Contents, unpack: Unpack, weight: Factor, write: Write
    ) -> None:
        self.term, self.unpack, self.weight, self.write = term, unpack, weight, write
        # On a GPU, backward runs on another thread, which has neither of these.
        self.variables, self.device = contextvars.copy_context(), private.default_device()
        if parts := contents[0]:
            self.heads = [tensor for tensor in contents[1] if tensor.requires_grad]
            self.settings = [
                (part, name, _copied(getattr(part, name)))
                for part in parts
                for name in ("training", *getattr(type(part), "scheduled", ()))
            ]
        if term.target is not None or parts or term.keywords:
            self.stamps = self._stamps()
            self.size = sum(map(Tensor.numel, (*trees.tensors(term.target), *contents[1])))

    def evaluate(self, local: Tensor, layer_input: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """As `evaluate_and_check` would have in forward."""
        if self.stamps and self._stamps() != self.stamps:
            raise RuntimeError(
                f"{self.term.origin.label}: the target or the objective's parameters changed in "
                "place between forward and backward. Pass local_target=y.clone(), and call "
                "optimizer.step() after backward."
            )
        if private.graph_is_retained():  # the objective may work in place
            local = private.copy_on_write(local)
            layer_input = None if layer_input is None else private.copy_on_write(layer_input)
        inputs = self.term, local, layer_input, self.unpack
        is_same = all(_same(getattr(part, name), value) for part, name, value in self.settings)
        if self.device is None and is_same:
            return self.variables.copy().run(evaluate_and_check, *inputs)
        return self._as_in_forward(*inputs)

    def _as_in_forward(self, *arguments: Any) -> tuple[Tensor, list[Tensor]]:
        with ExitStack() as undo:
            if self.device is not None:
                undo.enter_context(torch.device(self.device))
            for part, name, value in self.settings:
                if not _same(present := getattr(part, name), value):
                    undo.callback(setattr, part, name, present)
                    setattr(part, name, value)
            return self.variables.copy().run(evaluate_and_check, *arguments)

    def _stamps(self) -> list[Any]:
        """Something that changes when the objective's other inputs do."""
        term = self.term
        inputs = [term.target] if type(term.target) is Tensor else [*trees.leaves(term.target)]
        for each in term.keywords.values():
            inputs += _each_run(each)
        return [*map(_stamp, inputs), *map(private.version, self.heads)]


class _Inject(torch.autograd.Function):
    """Its tensors are the outputs, and then the heads, whose gradients DDP needs from autograd."""

    @staticmethod
    def forward(ctx: Any, terms: Any, factor: Any, heads: Any, inputs: Any, *tensors: Any) -> Any:
        """The placeholder, and the aliases that the objectives start from."""
        ctx.terms, ctx.factor, ctx.heads = terms, factor, heads
        aliases = list(map(Tensor.detach, tensors[: len(inputs)]))
        ctx.save_for_backward(*aliases, *inputs)
        ctx.set_materialize_grads(False)
        return tensors[0].new_empty((0,)), *aliases

    @staticmethod
    def backward(ctx: Any, signal: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if signal is not None:
            values, strangers = _send(ctx, grads)
            if strangers:
                _refuse_survivors(strangers)
            for write, value in values:
                write(value)
        return tuple(grads)


_inject = private.quick_apply(_Inject)


def _send(node: Any, grads: list[Tensor | None]) -> tuple[list[Any], list[Any]]:
    """Fill in `grads`. Returns the losses to log, and the other leaves of their graphs, weakly."""
    terms, heads, saved, needs = node.terms, node.heads, node.saved_tensors, node.needs_input_grad
    wanted: dict[int, Any] = dict(enumerate(heads, _FIRST + len(terms))) if heads else {}
    roots, losses, values, strangers = [], [], [], []
    for i in range(len(terms) - 1, -1, -1):
        waiting, local, leaf = terms[i], saved[i], None
        private.set_grad_enabled(True)
        try:
            if not needs[_FIRST + i]:
                local = local.detach()
            elif heads:  # a pass for the heads' gradients would otherwise re-enter this node
                local = private.writable_alias(leaf := local.detach().requires_grad_())
                wanted[_FIRST + i] = GradientEdge(*graph.edge_of(local))
            else:
                wanted[_FIRST + i] = GradientEdge(node, 1 + i)
            loss, leaves = waiting.evaluate(local, saved[len(terms) + i])
        finally:
            private.set_grad_enabled(False)
        layer = waiting.term.origin.label
        values.append((waiting.write, loss.detach()))
        if loss.requires_grad:
            roots.append(loss)
            losses.append((loss, waiting.weight, layer))
        if leaves:
            known = {id(leaf), *map(id, waiting.heads)}
            strangers += [(layer, weakref.ref(t)) for t in leaves if id(t) not in known]
    if wanted and roots:
        found = nested_grad(
            roots, (*wanted.values(),), seeds(losses, node.factor), parameters=heads
        )
        for i, grad in zip(wanted, found, strict=True):
            grads[i] = grad
    return values, strangers


def _each_run(value: Any) -> Sequence[Any]:
    return value if isinstance(value, ByRun) else (value,)


def _copied(value: Any) -> Any:
    return value if type(value) in (bool, float) else copy.copy(value)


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


def _refuse_survivors(leaves: list[tuple[str, weakref.ref[Tensor]]]) -> None:
    """Refuse a leaf that outlives the objective's graph, since its gradient would be lost.

    A leaf that was freed with that graph was a temporary of the objective.
    """
    for layer, ref in leaves:
        if (leaf := ref()) is not None:
            raise RuntimeError(
                f"{layer}: the objective uses a trainable tensor of shape {tuple(leaf.shape)} "
                "that is not its own parameter, so its gradient would be lost. Detach it, or make "
                "it a parameter of an objective that is an nn.Module. Or call net(..., "
                "return_local_loss=True), and add the returned loss to yours."
            )
