"""Evaluate a term in backward, and send its gradient into the route.

A term's token is made right after its layer has run, so autograd runs its node right before the
layer's. One objective's workspace is therefore alive at a time.
"""

import gc
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sidegrad._protocol import needs_forward
from sidegrad._step.circumstances import Circumstances, settings_of
from sidegrad._step.scale import seed
from sidegrad._step.term import Term
from sidegrad._step.ties import OTHER_WAY, trigger
from sidegrad._torch import graph, private, trees
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.extra_passes import buffers_kept, in_a_backward, nested_grad, unhooked
from sidegrad._torch.sizing import has_no_size

Grads = Sequence[Tensor | None]  # for the output, and then for the heads


def can_wait(term: Term) -> bool:
    """Whether all that the objective must give a gradient to is known, and in place, by now."""
    assert term.local is not None
    for tensor in term.tensors:
        if has_no_size(tensor) or tensor.device != term.local.device:
            return False
    if term.target is not None and any(t.requires_grad for t in trees.tensors(term.target)):
        return False
    return not (term.parts and needs_forward(term.parts))


def token_of(term: Term, factor: float | Tensor, circumstances: Circumstances) -> Tensor:
    """The token of a term that waits for backward."""
    assert term.local is not None
    job = _Job(term, factor, circumstances)
    token = _token(job, term.local, term.layer_input, job.heads)
    if term.stateful:
        term.hurry = partial(_hurry, weakref.ref(token.grad_fn), private.saving_is_hooked())
    return token


def note_inputs(token: Any) -> None:
    """Take a waiting term's target, as it is now, for the one that must not change."""
    token.grad_fn.job.fingerprint = token.grad_fn.job.read_inputs()


def token_in_forward(term: Term, factor: float | Tensor) -> Tensor:
    """The token of a term that is evaluated now. Only its gradient waits for backward."""
    with unhooked():  # a checkpoint's recomputation may take the other path
        loss = term.loss()
    term.local = term.layer_input = term.value = None
    if not loss.requires_grad:  # else there would be no node, and no logged loss
        loss = loss.detach().requires_grad_()
    return trigger(loss, seed(loss, term.weight, factor), partial(_arrive, term, loss.detach()))


def save_as_token(local: Tensor | None, layer_input: Tensor | None) -> None:
    """Save what a token saves, and nothing more, for a checkpoint that counts saved tensors."""
    if local is not None and private.saving_is_hooked():
        _token(None, local, layer_input, [])


class _Job:
    """What a term's node needs in backward."""

    result: tuple[Tensor, Grads] | None = None  # of an objective with state, which runs only once

    def __init__(self, term: Term, factor: float | Tensor, circumstances: Circumstances) -> None:
        self.term, self.factor, self.circumstances = term, factor, circumstances
        self.heads = [tensor for tensor in term.tensors if tensor.requires_grad]
        self.settings, self.fingerprint = settings_of(term.parts), self.read_inputs()

    def read_inputs(self) -> list[Any]:
        """Something that changes when the objective's other inputs do."""
        term = self.term
        if term.target is None and not self.heads and not term.keywords:
            return []
        inputs = (*trees.leaves(term.target), *term.keywords.values(), *self.heads)
        return [_stamp(leaf) for leaf in inputs]

    def grads(self, node: Any) -> Grads:
        term = self.term
        _refuse_higher_order(term)
        if self.read_inputs() != self.fingerprint:
            raise RuntimeError(
                f"{term.label}: the target or the objective's parameters changed in place between "
                "forward and backward. Pass a copy of the target, and step optimizers after "
                "backward."
            )
        loss, grads = self._in_turn(node) if term.stateful else self.evaluated(node)
        term.log(loss)
        return grads

    def _in_turn(self, node: Any) -> tuple[Tensor, Grads]:
        turns = self.term.scope.turns
        with turns.lock:
            turns.take(self.term)
            loss, grads = self.result or self.evaluated(node)
            if not private.graph_is_retained():
                self.result = None
                return loss, grads
            self.result = loss, grads
            return loss, [None if grad is None else grad.clone() for grad in grads]

    def evaluated(self, node: Any) -> tuple[Tensor, Grads]:
        term, (local, layer_input) = self.term, node.saved_tensors
        leaf = local.detach()
        if private.graph_is_retained():  # the objective may work in place
            leaf = private.copy_on_write(leaf)
            layer_input = None if layer_input is None else private.copy_on_write(layer_input)
        before = torch.is_grad_enabled()
        private.set_grad_enabled(True)
        try:
            alias = private.writable_alias(leaf.requires_grad_())
            wanted = [GradientEdge(*graph.edge_of(alias))] if node.needs_input_grad[1] else []
            loss, leaves = self.circumstances.run(self.settings, term.evaluate, alias, layer_input)
        finally:
            private.set_grad_enabled(before)
        known = {id(leaf), *map(id, self.heads)} if leaves else ()
        strangers = [weakref.ref(tensor) for tensor in leaves if id(tensor) not in known]
        start = seed(loss, term.weight, self.factor)
        grads: Grads = ()
        if wanted or self.heads:
            grads = nested_grad([loss], [*wanted, *self.heads], [start], parameters=self.heads)
        loss = loss.detach()
        del alias, leaves
        if strangers:
            _refuse_survivors(term, strangers)
        return loss, grads if wanted else (None, *grads)


def _token(
    job: _Job | None, local: Tensor, layer_input: Tensor | None, heads: list[Tensor]
) -> Tensor:
    # With nothing to train there would be no node, and then no logged loss and no saved tensors.
    anchor = None if local.requires_grad or heads else local.new_empty(0, requires_grad=True)
    token: Tensor = _inject(job, local, layer_input, anchor, *heads)
    return token


class _Inject(torch.autograd.Function):
    """The heads are inputs, so their gradients travel through autograd, as DDP requires."""

    @staticmethod
    def forward(ctx: Any, job: _Job, local: Tensor, layer_input: Tensor | None, *_: Any) -> Tensor:
        ctx.job = job
        ctx.save_for_backward(local, layer_input)
        ctx.set_materialize_grads(False)
        return local.new_empty(0)

    @staticmethod
    def backward(ctx: Any, signal: Tensor | None) -> tuple[Tensor | None, ...]:
        if signal is None:
            if ctx.job is not None and not private.graph_is_retained():
                ctx.job.term.scope.turns.leave(ctx.job.term)
            return (None,) * len(ctx.needs_input_grad)
        h, *head_grads = (_Job.grads if private.compiler_is_off() else _uncompiled_grads)(
            ctx.job, ctx
        )
        return None, h, None, None, *head_grads


_inject, _uncompiled_grads = private.quick_apply(_Inject), uncompiled(OTHER_WAY)(_Job.grads)


def _hurry(reference: weakref.ref[Any], checkpointed: bool) -> None:
    """Evaluate a waiting term ahead of its node, and keep the result for that."""
    node = reference()
    if node is None or node.job.read_inputs() != node.job.fingerprint:  # its backward refuses
        return
    model = node.job.term.scope.model
    with buffers_kept(model) if checkpointed and model is not None else nullcontext():
        node.job.result = in_a_backward(partial(node.job.evaluated, node))


def _arrive(term: Term, loss: Tensor) -> None:
    _refuse_higher_order(term)
    term.log(loss)


def _refuse_higher_order(term: Term) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"{term.label}: injection cannot serve create_graph=True. {OTHER_WAY}")


def _stamp(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return id(leaf), private.version(leaf)
    if isinstance(leaf, (np.ndarray, np.generic)):
        return hash(leaf.tobytes())
    return repr(leaf) if isinstance(leaf, (int, float, str)) else None


def _refuse_survivors(term: Term, leaves: list[weakref.ref[Tensor]]) -> None:
    """A leaf that went with the objective's graph was its own, and nobody misses its gradient."""
    if any(ref() is not None for ref in leaves):
        gc.collect()
    for ref in leaves:
        if (leaf := ref()) is not None:
            raise RuntimeError(
                f"{term.label}: the objective uses a trainable tensor of shape {tuple(leaf.shape)} "
                "that is not its own parameter, so injection would drop its gradient. Make the "
                "objective an nn.Module that holds it, detach it, or use return_local_loss=True."
            )
