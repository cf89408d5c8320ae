"""Evaluate an objective in backward, and send its gradient into the route.

In forward, `inject` returns an empty token. Its node is created right after the layer's, so
autograd runs it right before the layer's: one objective's workspace is alive at a time. `tie`
makes any backward through an output run the tokens' nodes.
"""

import gc
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sidegrad import _checks
from sidegrad._autograd import graph, trees
from sidegrad._autograd.compiling import uncompiled
from sidegrad._autograd.precision import autocast_dtype
from sidegrad._autograd.reentry import in_second_pass, nested_grad, unhooked
from sidegrad._protocol import has_state, needs_forward
from sidegrad._routing.circumstances import Circumstances, Settings, settings_of
from sidegrad._routing.objective import Term
from sidegrad._routing.turns import Turns
from sidegrad._torch_private import (
    copy_on_write,
    graph_is_retained,
    refuse_fullgraph,
    saving_is_hooked,
    transforms_active,
    version,
)

Scale = float | Tensor | torch.amp.GradScaler
Log = Callable[[Tensor], None]
Result = tuple[
    Tensor, Sequence[Tensor | None]
]  # a loss; the gradients for the output and the heads

OTHER_WAY = "Call the net with return_local_loss=True and add the returned loss to yours."


def checked_scale(scale: Scale | None) -> Scale | None:
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"local_scale must be a scalar, found shape {tuple(scale.shape)}.")
        return scale.detach().reshape(()).clone()  # its owner may update it before backward
    if scale is None or isinstance(scale, torch.amp.GradScaler):
        return scale
    return _checks.finite(scale, "local_scale")


def factor(term: Term, local: Tensor, scale: Scale | None) -> float | Tensor:
    """What multiplies the gradient besides its weight. Refuses where injecting would be wrong."""
    if transforms_active():
        raise RuntimeError(f"{term.layer}: torch.func cannot see injected gradients. {OTHER_WAY}")
    if isinstance(scale, torch.amp.GradScaler):
        refuse_fullgraph(
            f"{term.layer}: torch cannot compile a GradScaler. Pass its factor, as in "
            "local_scale=scaler.scale(torch.ones((), device=device))."
        )
        return scale.scale(torch.ones((), device=local.device))
    if scale is None and autocast_dtype(local) == torch.float16:
        raise RuntimeError(
            f"{term.layer}: expected a local_scale under float16 autocast, found none. A "
            "GradScaler would unscale the local gradient without having scaled it. Pass "
            "local_scale=scaler, or local_scale=1.0 if you do not scale the loss."
        )
    return 1.0 if scale is None else scale


def can_wait(term: Term, local: Tensor) -> bool:
    """Whether all that the objective must give a gradient to is known, and in place, by now."""
    doubtful = any(is_lazy(t) or t.device != local.device for t in term.tensors())
    trained_target = any(t.requires_grad for t in trees.tensors(term.target))
    return not (doubtful or trained_target or needs_forward(term.objective))


@dataclass(frozen=True)
class Injector:
    """Makes the tokens of one call."""

    circumstances: Circumstances
    turns: Turns

    def token(
        self,
        term: Term,
        local: Tensor,
        layer_input: Tensor | None,
        scale: float | Tensor,
        log: Log | None,
    ) -> Tensor:
        """The token of an objective. If it cannot wait, only its gradient waits for backward."""
        if not can_wait(term, local):
            with unhooked():  # a checkpoint's recomputation may take the other path
                done = Term(term.layer, lambda loss, _: loss, None, term.weight)
                return self.token(done, term.loss(local, layer_input), None, scale, log)
        heads, parts = [t for t in term.tensors() if t.requires_grad], term.parts()
        stateful = [part for part in parts if has_state(part)]
        fingerprint = _fingerprint(term.target, heads)
        job = _Job(self, term, scale, log, heads, fingerprint, settings_of(parts), stateful)
        token = _token(job, local, layer_input, heads)
        self.turns.join(token.grad_fn, stateful)
        return token


def trigger(loss: Tensor, scale: float | Tensor) -> Tensor:
    """Return a token that sends `scale` to the scalar `loss`, once, however many ties it has."""
    token: Tensor = _Trigger.apply(loss, _seed(loss, 1, scale))
    return token


def nothing_from(parameters: Sequence[Tensor]) -> Tensor:
    """Zero, with a gradient of zero for each of `parameters`, whatever their values."""
    zeros = [p[None][:0].sum().real.to(parameters[0].device, torch.float32) for p in parameters]
    return torch.stack(zeros).sum()


def save_as_inject(local: Tensor, layer_input: Tensor | None) -> None:
    """Save what `inject` saves, and nothing more, for a checkpoint that counts saved tensors."""
    if saving_is_hooked():
        _token(None, local, layer_input, [])


def tie(
    output: Tensor, tokens: Sequence[Tensor], on_backward: Callable[[], None] | None = None
) -> Tensor:
    """An alias of `output` whose backward also runs the tokens' nodes."""
    tied: Tensor = _Tie.apply(on_backward, output, *tokens)
    return tied


@dataclass
class _Job:
    injector: Injector
    term: Term
    scale: float | Tensor
    log: Log | None
    heads: list[Tensor]
    fingerprint: list[Any]
    settings: Settings
    stateful: list[nn.Module]
    result: Result | None = None  # of an objective with state, which must run only once

    @property
    def is_stale(self) -> bool:
        return _fingerprint(self.term.target, self.heads) != self.fingerprint


def _seed(loss: Tensor, weight: float, scale: float | Tensor) -> Tensor:
    if not isinstance(scale, Tensor):
        return torch.full_like(loss, weight * scale)
    return torch.full_like(loss, weight).mul_(scale if scale.is_cpu else scale.to(loss.device))


def _fingerprint(target: Any, heads: list[Tensor]) -> list[Any]:
    """Something that changes when the objective's other inputs do."""

    def stamp(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return id(leaf), version(leaf)
        if isinstance(leaf, np.ndarray | np.generic):
            return hash(leaf.tobytes())
        return repr(leaf) if isinstance(leaf, int | float | str) else None

    return [stamp(leaf) for leaf in (*trees.leaves(target), *heads)]


def _token(
    job: "_Job | None", local: Tensor, layer_input: Tensor | None, heads: list[Tensor]
) -> Tensor:
    # With nothing to train there would be no node, and then no logged loss and no saved tensors.
    anchor = None if local.requires_grad or heads else local.new_empty(0, requires_grad=True)
    token: Tensor = _Inject.apply(job, local, layer_input, anchor, *heads)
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
        job = ctx.job
        if signal is None:
            if job is not None and not graph_is_retained():
                job.injector.turns.leave(ctx, job.stateful)
            return (None,) * len(ctx.needs_input_grad)
        h, *head_grads = _local_grads(ctx)
        return None, h, None, None, *head_grads


@uncompiled(OTHER_WAY)
def _local_grads(node: Any) -> Sequence[Tensor | None]:
    job = node.job
    layer = job.term.layer
    if torch.is_grad_enabled():
        raise RuntimeError(f"{layer}: injection cannot serve create_graph=True. {OTHER_WAY}")
    if job.is_stale:
        raise RuntimeError(
            f"{layer}: the target or the objective's parameters changed in place between "
            "forward and backward. Pass a copy of the target, and step optimizers after backward."
        )
    loss, grads = _in_turn(node) if job.stateful else _evaluated(node)
    if job.log is not None:
        job.log(loss)
    return grads


def _in_turn(node: Any) -> Result:
    """Evaluate `node`'s objective once, and only after the earlier runs that share its state."""
    turns, waiting = node.job.injector.turns, [node]
    with turns.lock:
        while node.job.result is None:
            job = waiting[-1].job
            if (first := turns.first_before(waiting[-1], job.stateful)) is not None:
                waiting.append(first)
                continue
            turns.leave(current := waiting.pop(), job.stateful)
            if not job.is_stale:  # else its own backward refuses
                job.result = _evaluated(current)
        loss, grads = node.job.result
        if graph_is_retained():
            return loss, [None if grad is None else grad.clone() for grad in grads]
        node.job.result = None
        return loss, grads


def _evaluated(node: Any) -> Result:
    job, (local, layer_input) = node.job, node.saved_tensors
    term = job.term
    if graph_is_retained():  # the objective may work in place
        local = copy_on_write(local.detach())
        layer_input = None if layer_input is None else copy_on_write(layer_input)
    with torch.enable_grad():
        leaf = local.detach().requires_grad_()
        alias = tie(leaf, [])  # so that in-place ops are legal
        loss = job.injector.circumstances.run(job.settings, term.loss, alias, layer_input)
    strangers = _other_leaves(loss, [leaf, *job.heads])
    wanted = [leaf, *job.heads] if node.needs_input_grad[1] else job.heads
    seed = _seed(loss, term.weight, job.scale)
    grads = nested_grad([loss], wanted, [seed], parameters=job.heads) if wanted else ()
    loss = loss.detach()
    del alias
    _refuse_survivors(term, strangers)
    return loss, grads if node.needs_input_grad[1] else (None, *grads)


def _other_leaves(loss: Tensor, known: list[Tensor]) -> list[weakref.ref[Tensor]]:
    ids = {id(tensor) for tensor in known}
    leaves = map(graph.leaf_of, graph.walk([loss.grad_fn]))
    return [weakref.ref(leaf) for leaf in leaves if leaf is not None and id(leaf) not in ids]


def _refuse_survivors(term: Term, leaves: list[weakref.ref[Tensor]]) -> None:
    """A leaf that went with the objective's graph was its own, and nobody misses its gradient."""
    if any(ref() is not None for ref in leaves):
        gc.collect()
    for ref in leaves:
        if (leaf := ref()) is not None:
            raise RuntimeError(
                f"{term.layer}: the objective uses a trainable tensor of shape {tuple(leaf.shape)} "
                "that is not its own parameter, so injection would drop its gradient. Make the "
                "objective an nn.Module that holds it, detach it, or use return_local_loss=True."
            )


class _Trigger(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, seed: Tensor) -> Tensor:
        ctx.seed = seed  # not saved: a checkpoint's recomputation does not come here
        ctx.set_materialize_grads(False)
        return loss.new_empty(0)

    @staticmethod
    def backward(ctx: Any, signal: Tensor | None) -> tuple[Tensor | None, None]:
        return None if signal is None else ctx.seed, None


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, on_backward: Callable[[], None] | None, output: Tensor, *tokens: Tensor
    ) -> Tensor:
        ctx.main_inputs = 1  # a message follows the output, not the tokens
        ctx.on_backward, ctx.tokens = on_backward, [token.detach() for token in tokens]
        ctx.set_materialize_grads(False)
        return output.detach()  # no copy, and unlike a view it may be changed in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None or (not torch.compiler.is_compiling() and in_second_pass()):
            return None, grad, *[None] * len(ctx.tokens)
        if ctx.on_backward is not None:
            ctx.on_backward()
        return None, grad, *ctx.tokens
