"""The record of one call through the wrapper."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidegrad._attach.log import CallLog
from sidegrad._attach.site import Run, Site
from sidegrad._autograd import trees
from sidegrad._autograd.compiling import uncompiled
from sidegrad._autograd.precision import can_have_gradient
from sidegrad._routing import injection
from sidegrad._routing.errors import describe
from sidegrad._routing.injection import OTHER_WAY, Scale
from sidegrad._routing.objective import Term
from sidegrad._routing.reentry import in_second_pass
from sidegrad._torch_private import backward_id


class Call:
    """Takes the runs of the selected modules while the model's forward lasts.

    What cannot wait for backward is evaluated after that forward, outside any checkpoint in the
    model. An objective thus never disturbs a recomputation or the model's random numbers.
    """

    def __init__(self, terms: dict[str, Term], log: CallLog) -> None:
        self.terms = terms  # by name; layers of weight zero are absent
        self.log = log
        self.grad_enabled = torch.is_grad_enabled()
        self.backward_id = backward_id()
        self.ran: set[str] = set()

    def wants(self, site: Site) -> bool:
        # A forward that runs a backward of its own makes checkpoints recompute; that is no new run.
        return site.name in self.terms and backward_id() in (None, self.backward_id)

    def take(self, site: Site, run: Run) -> None:
        if self.grad_enabled and not torch.is_grad_enabled():
            raise RuntimeError(
                f"{site.label} ran without grad, so its local gradient would be lost. If it is "
                "inside a checkpoint, pass use_reentrant=False. If it is under no_grad(), set "
                f'net.weights["{site.name}"] = 0 or select another module.'
            )
        self.ran.add(site.name)
        self.terms[site.name].prepare(run.local)

    def finish(self, output: Any) -> Any:
        """Turn the model's output into the wrapper's."""
        for name, term in self.terms.items():
            if name not in self.ran:
                raise RuntimeError(
                    f"{term.layer} has an objective but never ran in this call. If its parent uses "
                    "its weights directly, as MultiheadAttention does with out_proj, select the "
                    "parent. If the model was compiled, or the module replaced, do that in this "
                    f'order: edit, attach, compile. To skip it, set net.weights["{name}"] = 0.'
                )
        return output


class ReturningCall(Call):
    """Returns the weighted sum of the local losses beside the output."""

    def __init__(self, terms: dict[str, Term], log: CallLog) -> None:
        super().__init__(terms, log)
        self.runs: list[tuple[str, Tensor, Tensor | None]] = []

    def take(self, site: Site, run: Run) -> None:
        super().take(site, run)
        injection.save_as_inject(run.local, run.layer_input)
        self.runs.append((site.name, run.local, run.layer_input))

    def finish(self, output: Any) -> tuple[Any, Tensor]:
        super().finish(output)
        weighted = []
        for name, local, layer_input in self.runs:
            loss = self.terms[name].loss(local, layer_input)
            self.log.slot(name)(loss.detach())
            weighted.append(loss * self.terms[name].weight)
        if not weighted:
            devices = [tensor.device for tensor in trees.tensors(output)]
            return output, torch.zeros((), device=devices[0] if devices else None)
        return output, torch.stack([loss.to(weighted[-1].device) for loss in weighted]).sum()


class InjectingCall(Call):
    """Ties every objective to the output, so that a `detach()` in the model cannot drop it."""

    def __init__(self, terms: dict[str, Term], log: CallLog, scale: Scale | None) -> None:
        super().__init__(terms, log)
        self.scale = scale
        self.tokens: list[Tensor] = []
        self.impatient: list[partial[Tensor]] = []
        self.guard = _BypassGuard()

    def take(self, site: Site, run: Run) -> None:
        term = self.terms[site.name]
        factor = injection.factor(term, run.local, self.scale)
        super().take(site, run)
        job = (term, run.local, run.layer_input, factor, self.log.slot(site.name))
        if injection.can_wait(term):
            self.tokens.append(injection.inject(*job))
        else:
            injection.save_as_inject(run.local, run.layer_input)
            self.impatient.append(partial(injection.inject_now, *job))
        if run.picked.grad_fn is not None:
            run.picked.register_hook(partial(self.guard.check, site.label))

    @uncompiled(OTHER_WAY)
    def finish(self, output: Any) -> Any:
        super().finish(output)
        tokens = [*self.tokens, *(inject() for inject in self.impatient)]
        if not tokens:
            return output
        carriers = _carriers(trees.tensors(output))
        if not carriers:
            raise TypeError(
                f"Expected a floating-point tensor in the model's output to carry the gradient of "
                f"{next(iter(self.terms.values())).layer}, found {describe(output)}. {OTHER_WAY}"
            )
        self.guard.arm()
        tie = partial(injection.tie, tokens=tokens, on_backward=self.guard.disarm)
        return trees.map_tensors(lambda t: tie(t) if id(t) in carriers else t, output)


def _carriers(outputs: Iterable[Tensor]) -> set[int]:
    """The outputs that a loss can start from: those with a graph, or else all that can get one."""
    inexact = [t for t in outputs if can_have_gradient(t)]
    return {id(t) for t in inexact if t.requires_grad} or {id(t) for t in inexact}


class _BypassGuard:
    """Catches a backward that reaches a layer but not the wrapper's output, and so injects nothing.

    It lives in the graph, so unlike `Call` it must hold no tensors.
    """

    armed = False

    def arm(self) -> None:
        self.armed = True

    def disarm(self) -> None:
        self.armed = False

    def check(self, layer: str, grad: Tensor | None) -> None:
        if self.armed and grad is not None and not in_second_pass():
            raise RuntimeError(
                f"A backward reached {layer} without passing through the net's output, so its "
                "local gradient would be lost. Does the loss use only features taken from a hook "
                f"or an attribute? {OTHER_WAY}"
            )
