"""Evaluate an objective in backward, and send its gradient into the route.

In forward, `inject` returns an empty token. Its node is created right after the layer's, so
autograd runs it right before the layer's: one objective's workspace is alive at a time. `tie`
makes any backward through an output run the tokens' nodes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from sidegrad import _checks
from sidegrad._autograd import graph, trees
from sidegrad._autograd.compiling import uncompiled
from sidegrad._autograd.precision import autocast_dtype
from sidegrad._autograd.reentry import in_second_pass, nested_grad, unhooked
from sidegrad._protocol import needs_forward, state_of
from sidegrad._routing.objective import Term
from sidegrad._torch_private import refuse_fullgraph, saving_is_hooked, transforms_active, version

Scale = float | Tensor | torch.amp.GradScaler
Log = Callable[[Tensor], None]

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


def can_wait(term: Term) -> bool:
    """Whether all that the objective must give a gradient to is known before it runs."""
    unsized = any(is_lazy(tensor) for tensor in state_of(term.objective))
    trained_target = any(t.requires_grad for t in trees.tensors(term.target))
    return not (unsized or trained_target or needs_forward(term.objective))


def inject(
    term: Term, local: Tensor, layer_input: Tensor | None, scale: float | Tensor, log: Log | None
) -> Tensor:
    """Return the token of an objective that will run in backward."""
    heads = [t for t in state_of(term.objective) if t.requires_grad]
    job = _Job(term, scale, log, heads, _fingerprint(term.target, heads))
    return _token(job, local, layer_input, heads)


def inject_now(
    term: Term, local: Tensor, layer_input: Tensor | None, scale: float | Tensor, log: Log | None
) -> Tensor:
    """Return the token of an objective that cannot wait. Only its gradient waits for backward."""
    with unhooked():  # a checkpoint's recomputation may take the other path
        loss = term.loss(local, layer_input)
        done = replace(term, objective=lambda loss, _: loss, target=None)
        return inject(done, loss, None, scale, log)


def trigger(loss: Tensor, scale: float | Tensor) -> Tensor:
    """Return a token that sends `scale` to the scalar `loss`, once, however many ties it has."""
    token: Tensor = _Trigger.apply(loss, torch.ones_like(loss) * scale)
    return token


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


@dataclass(frozen=True)
class _Job:
    term: Term
    scale: float | Tensor
    log: Log | None
    heads: list[Tensor]
    fingerprint: list[Any]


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
    job: _Job | None, local: Tensor, layer_input: Tensor | None, heads: list[Tensor]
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
        if signal is None:
            return (None,) * len(ctx.needs_input_grad)
        h, *head_grads = _local_grads(ctx.job, ctx.needs_input_grad[1], *ctx.saved_tensors)
        return None, h, None, None, *head_grads


@uncompiled(OTHER_WAY)
def _local_grads(
    job: _Job, output_wanted: bool, local: Tensor, layer_input: Tensor | None
) -> tuple[Tensor | None, ...]:
    term = job.term
    if torch.is_grad_enabled():
        raise RuntimeError(f"{term.layer}: injection cannot serve create_graph=True. {OTHER_WAY}")
    if _fingerprint(term.target, job.heads) != job.fingerprint:
        raise RuntimeError(
            f"{term.layer}: the target or the objective's parameters changed in place between "
            "forward and backward. Pass a copy of the target, and step optimizers after backward."
        )
    with torch.enable_grad():
        leaf = local.detach().requires_grad_()
        loss = term.loss(tie(leaf, []), layer_input)  # an alias, so that in-place ops are legal
    _refuse_other_leaves(term, loss, [leaf, *job.heads])
    if job.log is not None:
        job.log(loss.detach())
    wanted = [leaf, *job.heads] if output_wanted else job.heads
    if isinstance(job.scale, Tensor):
        seed = torch.full_like(loss, term.weight).mul_(job.scale)
    else:
        seed = torch.full_like(loss, term.weight * job.scale)
    grads = nested_grad([loss], wanted, [seed], parameters=job.heads) if wanted else ()
    return grads if output_wanted else (None, *grads)


def _refuse_other_leaves(term: Term, loss: Tensor, known: list[Tensor]) -> None:
    ids = {id(tensor) for tensor in known}
    for node in graph.walk([loss.grad_fn]):
        leaf = graph.leaf_of(node)
        if leaf is not None and id(leaf) not in ids:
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
