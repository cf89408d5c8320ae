"""Evaluate objectives inside backward, which the docs call injection.

A placeholder is an empty tensor whose autograd node evaluates an objective, and returns its
gradient. That node runs right before the layer's own, so only one large objective's activations are
in memory at a time. Small objectives share a placeholder, and so one nested backward pass.
"""

import contextvars
import copy
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sidegrad._engine.decisions import Plan
from sidegrad._engine.log import Slot
from sidegrad._engine.scale import Factor, Multiplier, seeds
from sidegrad._engine.term import Term, Unpack, evaluate_and_check
from sidegrad._runs import ByRun
from sidegrad._torch import graph, private, trees
from sidegrad._torch.extra_passes import nested_grad

# With its own copy of the output, and layer_input.
WaitingInputs = tuple["Waiting", Tensor, Tensor | None]

_FIRST = 4  # the place of the first tensor among the arguments of `_Inject`
_SHARED = 2**21  # the most elements in the pooled outputs of terms that share a placeholder
# Any other objective may make activations many times its inputs, and so counts as that much more.
_GROWTH = 32


def can_wait(term: Term, plan: Plan, local: Tensor) -> bool:
    """Whether evaluating the objective in backward gives the same result as evaluating it now."""
    if not (plan.may_wait and plan.device in (None, local.device)):
        return False
    return term.formula is not None or not has_open_target(term)  # a formula reads labels


def has_open_target(term: Term) -> bool:
    if term.target is None or type(term.target) is Tensor:
        return term.target is not None and term.target.requires_grad
    return any(tensor.requires_grad for tensor in trees.tensors(term.target))


class Surroundings(NamedTuple):
    """On a GPU, backward runs on another thread, which has neither of these."""

    variables: contextvars.Context
    device: torch.device | None


def surroundings() -> Surroundings:
    return Surroundings(contextvars.copy_context(), private.default_device())


class Waiting:
    """A term that is evaluated in backward, with the settings that it had in forward.

    A user's own attributes and closures are not kept.
    """

    settings: Sequence[object] = ()
    stamps: Sequence[object] = ()  # of a target or a mask that is not one tensor

    def __init__(
        self,
        term: Term,
        plan: Plan,
        unpack: Unpack,
        weight: Factor,
        log: tuple[dict[Slot, Tensor], Slot],
        around: Surroundings,
    ) -> None:
        self.term, self.plan, self.unpack, self.weight = term, plan, unpack, weight
        self.log, self.around = log, around
        self.watched, target = plan.trained, term.target
        if type(target) is Tensor and not term.keywords and not target.is_inference():
            self.watched, self.size = [target, *plan.trained], target.numel()
        elif target is None and not term.keywords:
            self.size = 0
        else:
            self.stamps, self.size = _stamps(term), sum(map(Tensor.numel, trees.tensors(target)))
        self.versions = list(map(private.quick_version, self.watched))
        if term.formula is None:  # which has its settings within it
            self.settings = list(map(getattr, *plan.scheduled))
            if list in map(type, self.settings):
                self.settings = [copy.copy(v) if type(v) is list else v for v in self.settings]

    def evaluate(self, local: Tensor, layer_input: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """As `evaluate_and_check` would have in forward."""
        term, (variables, device) = self.term, self.around
        is_changed = list(map(private.quick_version, self.watched)) != self.versions
        if is_changed or (self.stamps and _stamps(term) != self.stamps):
            raise RuntimeError(
                f"{term.origin.label}: the target or the objective's parameters changed in "
                "place between forward and backward. Pass local_target=y.clone(), and call "
                "optimizer.step() after backward."
            )
        if term.formula is not None:
            return evaluate_and_check(term, local, None, None)
        if private.graph_is_retained():  # the objective may work in place
            local = private.copy_on_write(local)
            layer_input = None if layer_input is None else private.copy_on_write(layer_input)
        inputs = term, local, layer_input, self.unpack
        # By identity, since comparing tensors would wait for the device.
        if device is None and all(map(is_, map(getattr, *self.plan.scheduled), self.settings)):
            return variables.copy().run(evaluate_and_check, *inputs)
        with ExitStack() as undo:
            if device is not None:
                undo.enter_context(torch.device(device))
            for part, name, value in zip(*self.plan.scheduled, self.settings, strict=True):
                if not _is_same(present := getattr(part, name), value):
                    undo.callback(setattr, part, name, present)
                    setattr(part, name, value)
            return variables.copy().run(evaluate_and_check, *inputs)


def placeholders_for(terms: Sequence[WaitingInputs], multiplier: Multiplier) -> list[Tensor]:
    """Placeholders for `terms`, which come in the order of their runs."""
    groups: list[list[WaitingInputs]] = []
    room, device = 0, None
    for kept in terms:
        waiting, local, layer_input = kept
        size = waiting.size + local.numel() + (0 if layer_input is None else layer_input.numel())
        if waiting.plan.shrink is None:
            size = _GROWTH * (size + waiting.plan.size)
        if size > room or local.device != device:
            groups.append([])
            room, device = _SHARED, local.device
        groups[-1].append(kept)
        room -= size
    return [_placeholder(group, multiplier) for group in groups]


def _placeholder(group: Sequence[WaitingInputs], multiplier: Multiplier) -> Tensor:
    terms, outputs, inputs = zip(*group, strict=True)
    heads = [head for waiting in terms for head in waiting.plan.trained]
    heads = trees.distinct(heads) if len(terms) > 1 else heads
    # If no input requires grad, autograd makes no node, and the loss would not be logged.
    trains = heads or outputs[-1].requires_grad
    anchor = () if trains else (graph.anchor(outputs[0]),)
    placeholder: Tensor = _inject(terms, multiplier, heads, inputs, *outputs, *heads, *anchor)[0]
    private.run_next_to(placeholder.grad_fn, outputs[-1].grad_fn)
    return placeholder


def save_as_placeholder(local: Tensor, layer_input: Tensor | None) -> None:
    """Save the same tensors as a placeholder would.

    A checkpoint requires that its recomputation saves as many tensors as its forward did.
    """
    if private.saving_is_hooked():
        anchor = graph.anchor(local)
        _inject((), None, (), (layer_input,), private.copy_on_write(local), anchor)


class _Inject(torch.autograd.Function):
    """Its tensors are the outputs, and then the heads, whose gradients DDP needs from autograd."""

    @staticmethod
    def forward(
        ctx: Any, terms: object, multiplier: object, heads: object, inputs: Any, *tensors: Any
    ) -> Any:
        """The placeholder; and where there are no heads, aliases that the objectives start from."""
        ctx.terms, ctx.multiplier, ctx.heads = terms, multiplier, heads
        aliases = list(map(Tensor.detach, tensors[: len(inputs)]))
        ctx.save_for_backward(*aliases, *inputs)
        ctx.set_materialize_grads(False)
        return tensors[0].new_empty((0,)), *(() if heads else aliases)

    @staticmethod
    def backward(ctx: Any, signal: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if signal is not None:
            values, strangers = _send(ctx, grads)
            if strangers:
                _refuse_survivors(strangers)
            for (losses, slot), value in values:
                losses[slot] = value
        return tuple(grads)


_inject = private.quick_apply(_Inject)


def _send(node: Any, grads: list[Tensor | None]) -> tuple[list[Any], list[Any]]:
    """Fill in `grads`. Returns the losses to log, and the other leaves of their graphs, weakly."""
    terms, heads, saved, needs = node.terms, node.heads, node.saved_tensors, node.needs_input_grad
    wanted: dict[int, Any] = dict(enumerate(heads, _FIRST + len(terms))) if heads else {}
    roots, losses, values, strangers = [], [], [], []
    private.set_grad_enabled(True)
    try:
        for i in range(len(terms) - 1, -1, -1):
            waiting, local, leaf = terms[i], saved[i], None
            if not needs[_FIRST + i]:
                local = local.detach()
            elif not heads:
                wanted[_FIRST + i] = GradientEdge(node, 1 + i)
            else:  # a pass for the heads' gradients would otherwise re-enter this node
                local = wanted[_FIRST + i] = leaf = local.detach().requires_grad_()
                if waiting.term.formula is None:  # the objective may work in place
                    local = private.writable_alias(leaf)
            loss, leaves = waiting.evaluate(local, saved[len(terms) + i])
            layer = waiting.term.origin.label
            values.append((waiting.log, loss.detach()))
            if loss.requires_grad:
                roots.append(loss)
                losses.append((loss, waiting.weight, layer))
            if leaves:
                known = {id(leaf), *map(id, waiting.plan.trained)}
                strangers += [(layer, weakref.ref(t)) for t in leaves if id(t) not in known]
    finally:
        private.set_grad_enabled(False)
    if wanted and roots:
        starts = seeds(losses, node.multiplier.value)
        found = nested_grad(roots, (*wanted.values(),), starts, parameters=heads)
        for i, grad in zip(wanted, found, strict=True):
            grads[i] = grad
    return values, strangers


def _is_same(present: object, value: object) -> bool:
    if isinstance(present, list) and isinstance(value, list) and len(present) == len(value):
        return all(map(is_, present, value))
    return present is value


def _stamps(term: Term) -> list[object]:
    """Something that changes when the target or the mask does."""
    inputs = trees.leaves(term.target)
    for value in term.keywords.values():
        inputs += value if isinstance(value, ByRun) else [value]
    return list(map(_stamp, inputs))


def _stamp(leaf: object) -> object:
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
