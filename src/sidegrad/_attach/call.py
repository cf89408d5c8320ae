"""The record of one call through the wrapper."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidegrad._attach.diversion import Diversion
from sidegrad._attach.isolation import Closed, Isolation, Pending
from sidegrad._attach.log import CallLog
from sidegrad._attach.site import Run, Site
from sidegrad._autograd import trees
from sidegrad._autograd.compiling import uncompiled
from sidegrad._autograd.precision import carriers
from sidegrad._autograd.reentry import in_second_pass, unhooked
from sidegrad._routing import injection
from sidegrad._routing.circumstances import Circumstances
from sidegrad._routing.cutting import cut
from sidegrad._routing.injection import OTHER_WAY, Scale
from sidegrad._routing.objective import Term
from sidegrad._routing.turns import Turns
from sidegrad._text import describe
from sidegrad._torch_private import backward_id
from sidegrad.feedback import Direct


class Call:
    """Runs the selected modules while the model's forward lasts.

    What cannot wait for backward is evaluated after that forward, outside any checkpoint in the
    model. An objective thus never disturbs a recomputation or the model's random numbers. Only an
    isolated block evaluates its objectives at once.
    """

    def __init__(self, sites: list[Site], terms: dict[str, Term], log: CallLog) -> None:
        self.terms = terms  # by name; layers of weight zero are absent
        self.log = log
        self.grad_enabled = torch.is_grad_enabled()
        self.backward_id = backward_id()
        self.sites = {
            site.name: site
            for site in sites
            if site.name in terms or (self.grad_enabled and site.changes_task_gradient)
        }
        self.ran: set[str] = set()
        self.pending: list[Pending] = []
        self.diversion = Diversion()
        self.isolation: Isolation | None = None
        self.running: set[str] = set()
        self.idle: list[Tensor] = []  # parameters that DDP waits for, though their weight is zero

    def wants(self, site: Site) -> bool:
        # A forward that runs a backward of its own makes checkpoints recompute; that is no new run.
        return site.name in self.sites and backward_id() in (None, self.backward_id)

    def run(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run a selected module, and return what the model goes on with."""
        self._note_run(site)
        direct = site.rule if isinstance(site.rule, Direct) else None
        if direct is not None and site.is_stock:
            args = tuple(self._diverted(site, direct, value) for value in args)
            kwargs = {key: self._diverted(site, direct, value) for key, value in kwargs.items()}
        self.running.add(site.name)
        run = site.run(args, kwargs, partial(self.backward_weight, site, (args, kwargs)))
        self.running.discard(site.name)
        return self._end_run(site, run)

    def begin_loose(self, site: Site, args: tuple[Any, ...]) -> Callable[[Any], Any] | None:
        if site.name in self.running or not self.wants(site):
            return None
        entered = site.enter(args, {})

        def end(output: Any) -> Any:
            self._note_run(site)
            with unhooked():
                return self._end_run(site, site.leave(*entered, output, None))

        return end

    def _note_run(self, site: Site) -> None:
        if self.grad_enabled and not torch.is_grad_enabled():
            raise RuntimeError(
                f"{site.label} ran without grad, so its {site.purpose} would be lost. If it is "
                "inside a checkpoint, pass use_reentrant=False. If it is under no_grad(), "
                f"{site.how_to_skip}."
            )
        self.ran.add(site.name)

    def _end_run(self, site: Site, run: Run) -> Any:
        direct = site.rule if isinstance(site.rule, Direct) else None
        if run.local is not None:
            if site.name in self.terms:
                self.take(site, run, run.local)
            else:
                injection.save_as_inject(run.local, run.layer_input)
        output = run.output
        if site.reach == "isolated" and self.isolation is not None:
            self.diversion.refuse_cut(site)
            self.pending = self.isolation.close(site, output, self.pending)
            output = trees.map_tensors(cut, output)
        elif direct is not None and not site.is_stock:
            picked = site.picked(output)
            diverted = self.diversion.divert(site, direct, picked)
            output = trees.replaced(output, [picked], [diverted])
        return output

    def backward_weight(self, site: Site, arguments: Any, weight: Tensor) -> Tensor:
        sends_back = any(tensor.requires_grad for tensor in trees.tensors(arguments))
        return site.backward_weight(weight, sends_back)

    def take(self, site: Site, run: Run, local: Tensor, factor: float | Tensor = 1.0) -> None:
        """Have the objective check a run, and see to its evaluation."""
        self.terms[site.name].prepare(local)
        self.keep(site, run, local, factor)

    def keep(self, site: Site, run: Run, local: Tensor, factor: float | Tensor) -> None:
        """Keep a run for evaluation before backward."""
        term = self.terms[site.name]
        injection.save_as_inject(local, run.layer_input)
        self.pending.append(Pending(site.name, term, local, run.layer_input, factor))

    def finish(self, output: Any) -> Any:
        """Turn the model's output into the wrapper's."""
        for name, site in self.sites.items():
            site.refuse_adapters()
            if name not in self.ran and (name in self.terms or site.rule is not None):
                raise RuntimeError(
                    f"{site.label} has {site.attachment} but never ran in this call. If its parent "
                    "uses its weights directly, as MultiheadAttention does with out_proj, select "
                    "the parent. If the model was compiled, or the module replaced, do that in "
                    f"this order: edit, attach, compile. To skip it, {site.how_to_skip}."
                )
        if self.isolation is not None:
            self.isolation.check(output, self.pending)
        return self.diversion.connect(output)

    def tie_all(
        self, output: Any, tokens: list[Tensor], on_backward: Callable[[], None] | None
    ) -> Any:
        """Make a backward through any tensor in `output` run the tokens' nodes."""
        found = carriers(trees.tensors(output))
        if not found and self.terms:
            raise TypeError(
                f"Expected a floating-point tensor in the model's output to carry the gradient of "
                f"{next(iter(self.terms.values())).layer}, found {describe(output)}. {OTHER_WAY}"
            )
        return trees.replaced(output, found, [injection.tie(t, tokens, on_backward) for t in found])

    @property
    def closed(self) -> list[Closed]:
        return [] if self.isolation is None else self.isolation.closed

    def _diverted(self, site: Site, rule: Direct, value: Any) -> Any:
        return self.diversion.divert(site, rule, value) if isinstance(value, Tensor) else value


class ReturningCall(Call):
    """Returns the weighted sum of the local losses beside the output."""

    def finish(self, output: Any) -> Any:
        output = super().finish(output)
        weighted = [closed.carrier() for closed in self.closed]
        for run in self.pending:
            loss = run.term.loss(run.local, run.layer_input)
            self.log.slot(run.name)(loss.detach())
            weighted.append(loss * run.term.weight)
        if self.idle:
            weighted.append(injection.nothing_from(self.idle))
        # Where the task's loss will be, so that the two can be added.
        beside = [*carriers(trees.tensors(output)), *weighted, *trees.tensors(output)]
        device = beside[0].device if beside else None
        if not weighted:
            return output, torch.zeros((), device=device)
        return output, torch.stack([loss.to(device) for loss in weighted]).sum()


class InjectingCall(Call):
    """Ties every objective to the output, so that a `detach()` in the model cannot drop it."""

    def __init__(
        self,
        sites: list[Site],
        terms: dict[str, Term],
        log: CallLog,
        scale: Scale | None,
        turns: Turns,
    ) -> None:
        super().__init__(sites, terms, log)
        self.scale = scale
        self.injector = injection.Injector(Circumstances(), turns) if terms else None
        self.tokens: list[Tensor] = []
        self.guard = _BypassGuard()

    def take(self, site: Site, run: Run, local: Tensor, factor: float | Tensor = 1.0) -> None:
        term = self.terms[site.name]
        factor = injection.factor(term, local, self.scale)
        term.prepare(local)
        if self.isolation is None and injection.can_wait(
            term, local
        ):  # a later cut may claim this run
            slot = self.log.slot(site.name)
            assert self.injector is not None
            self.tokens.append(self.injector.token(term, local, run.layer_input, factor, slot))
        else:
            self.keep(site, run, local, factor)
        if run.picked is not None and run.picked.grad_fn is not None:
            run.picked.register_hook(partial(self.guard.check, site.label))

    def finish(self, output: Any) -> Any:
        output = super().finish(output)
        return self._tied(output) if self.terms or self.idle else output

    @uncompiled(OTHER_WAY)
    def _tied(self, output: Any) -> Any:
        tokens = list(self.tokens)
        for closed in self.closed:
            tokens.append(injection.trigger(closed.carrier(), closed.factor))
        for name, term, local, layer_input, scale in self.pending:
            assert self.injector is not None
            tokens.append(self.injector.token(term, local, layer_input, scale, self.log.slot(name)))
        if self.idle:
            tokens.append(injection.trigger(injection.nothing_from(self.idle), 1))
        self.guard.arm()
        return self.tie_all(output, tokens, self.guard.disarm)


class CompiledCall(ReturningCall):
    """Injects within one compiled graph, whose compiler decides what to put off until backward."""

    def __init__(
        self, sites: list[Site], terms: dict[str, Term], log: CallLog, scale: Scale | None
    ) -> None:
        super().__init__(sites, terms, log)
        self.scale = scale

    def take(self, site: Site, run: Run, local: Tensor, factor: float | Tensor = 1.0) -> None:
        super().take(site, run, local, injection.factor(self.terms[site.name], local, self.scale))

    def finish(self, output: Any) -> Any:
        output, loss = super().finish(output)
        if not self.terms and not self.idle:
            return output
        factor = self.pending[-1].factor if self.pending else 1
        return self.tie_all(output, [injection.trigger(loss, factor)], None)


class HeadCall(Call):
    """An objective's run of parts of the model. Their rules apply, and their objectives do not."""

    def __init__(self) -> None:
        self.terms = {}

    def wants(self, site: Site) -> bool:
        return site.rule is not None and torch.is_grad_enabled()

    def run(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(site.rule, Direct):
            raise RuntimeError(
                f"{site.label} takes Direct feedback, which lets no gradient pass, and also serves "
                "in a head. Give the head a layer of its own, or use another rule there."
            )
        run = site.run(args, kwargs, partial(self.backward_weight, site, (args, kwargs)))
        if run.local is not None:
            injection.save_as_inject(run.local, run.layer_input)
        return run.output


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
