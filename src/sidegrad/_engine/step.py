"""One call of the wrapper."""

import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidegrad._engine import checks, early, injection, share, term
from sidegrad._engine.call import FIRST, Call, RunIndex
from sidegrad._engine.current import Current
from sidegrad._engine.decisions import Plan
from sidegrad._engine.local_loss import LocalLoss, Occasion
from sidegrad._engine.log import Log
from sidegrad._engine.plan import plan_of
from sidegrad._engine.run import Run
from sidegrad._engine.scale import (
    NO_SCALE,
    Multiplier,
    Scaling,
    Weighted,
    factor_of,
    losses_in,
    times,
)
from sidegrad._engine.share import Share, Weight
from sidegrad._engine.site import Site
from sidegrad._engine.stage import Stage
from sidegrad._engine.ties import Gate, carriers_in, tie, tie_losses, total
from sidegrad._loop.loop import Loop
from sidegrad._loop.report import BackwardReport
from sidegrad._reach.conv_linear import Wiring
from sidegrad._torch import graph, private, trees
from sidegrad._torch.extra_passes import in_second_pass, unhooked
from sidegrad._torch.precision import carriers

_COPYING = Wiring(copies=True)


class Options(NamedTuple):
    """What is fixed when a step begins."""

    current: Current
    has_grad: bool
    backward_id: int | None
    sees_all: bool  # whether a stage also needs the runs of layers that would do nothing
    cuts: bool  # whether a stage cuts the graph after each isolated layer
    injects: bool = False
    scale: Scaling = NO_SCALE
    loop: Loop | None = None
    weights: Mapping[str, Weight | None] | None = None  # in place of the sites' own
    skipped: Collection[str] = ()  # sites that act as if they were not selected
    evaluate: Callable[[LocalLoss], Tensor] | None = None  # in forward, under a compiler


class Findings:
    """What a step gathers for the checks at its end, and for those of the training loop."""

    def __init__(self, open_inputs: list[Tensor], exits: set[graph.Edge]) -> None:
        self.open_inputs, self.exits = open_inputs, exits  # the call's inputs that require grad
        self.count = 0  # of local losses
        self.leaking = ""  # a layer whose local gradient may go on to those inputs
        self.stacked = ""  # a layer whose objective has taken its single run for two views
        self.needs_backward = False  # whether a stage has left gradients for it to deliver
        self.running: set[str] = set()  # Sequentials that were called whole, and have not returned
        self.joints: list[tuple[str, share.Joint]] = []
        self.logits: list[tuple[Site, Any]] = []  # outputs that must not be the model's own
        self.returned: list[Tensor] = []


class Backlog:
    """The latest run that a compiled part of the model has made, and has left for its step."""

    def __init__(self, run: Run | None, before: "Backlog | None") -> None:
        self.run, self.before = run, before


# Not None, since a change of type would make torch compile those parts again.
_NO_BACKLOG = Backlog(None, None)


class Step:
    """Runs the selected modules while the model's forward lasts, and then delivers their gradients.

    The local losses stay in `pending` until the model has returned. Each then gets a placeholder,
    which evaluates it in backward, or is evaluated at once. At that point it can affect neither a
    checkpoint nor the model's random numbers.
    """

    is_traced = False

    def __init__(
        self,
        sites: Sequence[Site],
        calls: Sequence[Call],  # one for each view
        log: Log,
        stages: Sequence[Stage],
        options: Options,
    ) -> None:
        self.calls, self.call = calls, calls[0]  # the latter is the view that the model runs on
        self.log, self.stages, self.options = log, stages, options
        self.sites: list[Site] = []  # those that act
        self.tracks = self.is_traced  # whether an objective does not know its axes yet
        for site in sites:
            if site.name not in options.skipped:
                self._add(site)
        for call in calls:
            call.tracks = self.tracks
        if self.tracks and options.evaluate is not None:  # the axes show only in an eager run
            self.options = options._replace(evaluate=None)
        self.plans: dict[str, Plan] = {}
        self.runs: list[dict[str, int]] = []  # how often each layer has run, for each view
        self.totals: dict[str, int] = {}
        self.pending: dict[int, LocalLoss] = {}  # by their numbers
        self.losses: list[Tensor] = []  # weighted; a stage adds those that it takes
        self.gate = Gate(is_late=options.scale.model_loss is not None)
        self.left = _NO_BACKLOG
        inputs = [tensor for call in calls for tensor in call.open_inputs()]
        self.findings = Findings(inputs, set() if self.is_traced else graph.edges_into(inputs))

    def _add(self, site: Site) -> None:
        is_weighted = self.weight_of(site) is not None
        if is_weighted or (self.options.has_grad and site.changes_task_gradient):
            self.sites.append(site)
        if is_weighted and site.sources:
            self.call.want(site.sources, site.label)
            checks.check_swaps(site, self.calls)
        if not self.tracks and (untracked := site.state.untracked):
            is_predicted = self.options.sees_all and "predict" in untracked
            self.tracks = is_predicted or (is_weighted and "loss" in untracked)

    # While the model runs.

    def begin_view(self, call: Call) -> None:
        self.call = call
        self.runs.append({})

    def next_run(self, site: Site) -> RunIndex:
        return RunIndex(self.runs[-1].get(site.name, 0), self.totals.get(site.name, 0))

    def weight_of(self, site: Site) -> Weight | None:
        """None if the site has no objective in this step."""
        weights = self.options.weights
        return (
            site.state.weight if weights is None or site.reach is None else weights.get(site.name)
        )

    def plan_of(self, site: Site) -> Plan:
        plan = self.plans.get(site.name)
        if plan is None or plan.snapshot is None:
            plan = self.plans[site.name] = plan_of(site, self.options.current.rules)
        return plan

    def wants(self, site: Site) -> bool:
        options = self.options
        if options.skipped and site.name in options.skipped:
            return len(site.feeds) > 0
        is_wanted = (
            self.weight_of(site) is not None
            or (options.has_grad and site.changes_task_gradient)
            or (options.sees_all and site.is_attached)
            or len(site.feeds) > 0
        )
        # A forward that runs a backward of its own makes checkpoints recompute; that is no new run.
        return is_wanted and private.backward_id() in (None, options.backward_id)

    def run(self, site: Site, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
        """Run a selected module, and return what the model goes on with."""
        run, weight = Run(site, args, kwargs), self.weight_of(site)
        if self.stages or self.is_traced or self.left is not _NO_BACKLOG:
            self.enter(run)
        if is_sequence := site.place.may_run_in_pieces:
            self.findings.running.add(site.name)
        run.call_module(None if weight is None else self._wiring(run, weight), self.tracks)
        if is_sequence:
            self.findings.running.discard(site.name)
        for stage in self.stages:
            if (aside := stage.aside()) is not None:
                with aside:
                    run.note(self.call, weight)
                    return self.leave(run, weight)
        run.note(self.call, weight)
        return self.leave(run, weight)

    def _wiring(self, run: Run, weight: Weight) -> Wiring | None:
        """Have a conv or linear layer copy or pool its output within its own Function."""
        site, route = run.site, run.route
        if route.stock is None:
            return None
        plan = self.plan_of(site)
        if plan.pooling is None:
            return _COPYING if route.splits and plan.shrink is None else None
        is_batch = len(run.args) == 1 and type(run.args[0]) is Tensor and run.args[0].ndim == 4
        if not (is_batch and route.op is not None and route.op.rank == 2):
            return None
        if self.tracks or self.stages or type(weight) is Share:
            return None
        _, mask, is_optional = site.inputs
        if mask is not None and not (is_optional and self.call.read(mask) is None):
            return None
        # A checkpoint would recompute the plain conv; a returned loss may be used in any way.
        if not route.splits and (not self.options.injects or private.saving_is_hooked()):
            return None
        return plan.pooling

    def enter(self, run: Run) -> None:
        if self.left is not _NO_BACKLOG:
            self._admit_backlog()
        for stage in self.stages:
            stage.before(self, run)

    def leave(self, run: Run, weight: Weight | None, value: Tensor | None = None) -> Any:
        if self.left is not _NO_BACKLOG:
            self._admit_backlog()
        loss = self._admit(run, weight, value)
        for stage in self.stages:
            stage.after(self, run, loss)
        if self.tracks and loss is not None and run.site.needs.logit_heads:
            for output in map(private.base, trees.tensors(run.output)):
                held = output if self.is_traced else weakref.ref(output)
                self.findings.logits.append((run.site, held))
        return run.release()

    def _admit_backlog(self) -> None:
        runs = []
        while self.left.run is not None and self.left.before is not None:
            runs.append(self.left.run)
            self.left = self.left.before
        with unhooked():  # they ran before any checkpoint that is open now
            for run in runs[::-1]:
                self._admit(run, self.weight_of(run.site), None)

    def _admit(self, run: Run, weight: Weight | None, value: Tensor | None) -> LocalLoss | None:
        """Take note of a run that has ended, and give its loss a place in `pending`."""
        site, options, findings = run.site, self.options, self.findings
        name, runs, totals = site.name, self.runs[-1], self.totals
        if options.has_grad and not run.had_grad and site in self.sites:
            checks.refuse_no_grad(site)
        index = self.next_run(site) if name in totals else FIRST
        runs[name], totals[name] = index[0] + 1, index[1] + 1
        if site.feeds:
            self.call.receive(site.feeds, run.captured)
        if weight is None or run.local is None:
            self._pass_over(run)
            return None
        if isinstance(weight, Share):
            checks.refuse_share_of_layer(site)
        if not run.local.requires_grad:
            checks.refuse_useless(run, self.call, options.injects)
        findings.count = number = findings.count + 1
        if options.injects and (number == 1 or run.autocast == torch.float16):
            self.gate.multiplier.value = factor_of(options.scale, site.label, run.autocast)
        if run.joint is not None:
            findings.joints.append((site.label, run.joint))
            self.log.balances[name] = run.joint.balance, self.gate.multiplier
        occasion = Occasion(self.call, index, (number, name), options.current, run.autocast)
        factor = 1.0 if isinstance(weight, Share) else weight
        plan = self.plans[name] if run.is_pooled else self.plan_of(site)
        loss = self.pending[number] = LocalLoss(run, plan, factor, occasion)
        if value is not None:
            loss.take_value(value)
        may_leak = findings.open_inputs and options.injects and not options.scale.has_number
        if may_leak and not findings.leaking and site.reach != "layer" and self._leaks(loss):
            findings.leaking = site.label
        self._keep(loss, run)
        return loss

    def _leaks(self, loss: LocalLoss) -> bool:
        """Whether the graph of this loss leads to an input of the call."""
        return graph.reaches(loss.local, self.findings.exits)

    def _pass_over(self, run: Run) -> None:
        save_as_in_a_step(run, self.options.current)

    def _keep(self, loss: LocalLoss, run: Run) -> None:
        site, is_hooked = run.site, private.saving_is_hooked()
        injects = self.options.injects and site.reach != "isolated"
        if injects:
            self.gate.watch(run.sources, run.local, site.label)  # type: ignore[arg-type]
        if self.stages:
            loss.note_time()
        is_alone = site.reach == "isolated" and len(self.pending) == 1
        is_due = is_alone and self.options.cuts and not (loss.joins or site.sources or self.tracks)
        loss.keep(run, is_hooked or bool(self.stages), is_due)
        if not is_hooked or loss.plan.shrink is not None:
            return
        # With a placeholder now, the checkpoint around this run frees the saved output.
        kept = (
            self._waiting(loss, injection.surroundings()) if injects and loss.is_prepared else None
        )
        if kept is None:
            injection.save_as_placeholder(loss.local, loss.layer_input)
        else:
            (placeholder,) = injection.placeholders_for([kept], self.gate.multiplier)
            loss.hand_over(placeholder, keeps_output=self.options.cuts)

    # When the model has returned.

    def end_view(self, output: Any) -> Any:
        if self.left is not _NO_BACKLOG:
            self._admit_backlog()
        self.call.complete()
        if self.findings.logits:
            self.findings.returned += [private.base(t) for t in trees.tensors(output)]
        for stage in self.stages[::-1]:
            output = stage.end_view(self, output)
        return output

    def finish(self, output: Any) -> Any:
        """Turn the model's output, or those of all views, into the wrapper's."""
        findings, injects = self.findings, self.options.injects
        checks.refuse_unfit_targets(self)
        for stage in self.stages[::-1]:
            stage.finish(self)
        findings.stacked = checks.check_sites(self) or findings.stacked
        share.refuse_changed(findings.joints)
        with unhooked():  # a checkpoint's recomputation need not repeat this
            self.join(list(self.pending.values()))
            placeholders, losses = self._wait_or_evaluate() if injects else self._evaluate_all()
        checks.refuse_new_logits(findings.logits, findings.returned)
        if self.tracks:
            self._end_tracking()
        if not injects:
            return output, self._returned(output)
        if not (placeholders or losses or self.losses):
            return output
        layer = next((s.label for s in self.sites if self.weight_of(s) is not None), "")
        if (model_loss := self.options.scale.model_loss) is None or not findings.count:
            found = carriers_in(output, layer if findings.count else None)
        else:
            found = losses_in([output] if self.call.view is None else output, model_loss, layer)
        report = self._report(layer)
        if (loop := self.options.loop) is not None:
            if not self.is_traced:
                loop.check_trainer(report)
            if report.is_awaited:
                loop.await_backward(report)
        return trees.replaced(output, found, self._tied(found, placeholders, losses, report))

    def _report(self, layer: str = "") -> BackwardReport:
        findings = self.findings
        factor, has_number, has_scaler, model_loss, _ = self.options.scale
        is_open = len(findings.open_inputs) > 0
        if not (self.options.injects and findings.count):
            return BackwardReport(layer, has_open_input=is_open, stacked=findings.stacked)
        is_off = factor is not None and not isinstance(factor, Tensor) and factor == 0
        has_gradient = (len(self.pending) > 0 or findings.needs_backward) and not is_off
        # A loss of the model that no backward reaches gets the factor zero, and so nothing is lost.
        is_awaited = has_gradient and model_loss is None and not self.log.is_repeat
        about = is_open, findings.leaking, findings.stacked, is_awaited
        return BackwardReport(layer, has_number, has_scaler, *about)

    def _evaluate_all(self) -> tuple[list[Tensor], list[Weighted]]:
        self.losses += [self.weighted(loss) for loss in self.pending.values()]
        return [], []

    def _wait_or_evaluate(self) -> tuple[list[Tensor], list[Weighted]]:
        """The pending losses' placeholders, and the values of those that have none."""
        placeholders, waiting, losses = [], [], []
        around, multiplier = injection.surroundings(), self.gate.multiplier
        for loss in self.pending.values():
            is_open = loss.placeholder is None and loss.value is None
            if is_open and (kept := self._waiting(loss, around)) is not None:
                waiting.append(kept)
            elif (
                is_open
                and not (self.options.evaluate or self.log.earlier)
                and early.is_worth_it(loss, multiplier)
            ):
                losses += early.differentiate(loss, self.value, multiplier)
            elif loss.placeholder is None:
                losses.append((self.value(loss), loss.weight, loss.site.label))
            if loss.placeholder is not None:
                placeholders.append(loss.placeholder)
        return placeholders + injection.placeholders_for(waiting, multiplier), losses

    def _waiting(
        self, loss: LocalLoss, around: injection.Surroundings
    ) -> injection.WaitingInputs | None:
        """The loss's term, if it is right to evaluate that in backward."""
        found = loss.planned()
        if self.tracks and loss.site.state.untracked and not loss.site.is_settled():
            return None
        if self.options.evaluate is not None or not injection.can_wait(
            found, loss.plan, loss.local
        ):
            return None
        log = self.log.losses, loss.occasion.slot
        waiting = injection.Waiting(found, loss.plan, loss.unpack, loss.weight, log, around)
        return waiting, loss.local, loss.layer_input

    def _end_tracking(self) -> None:
        for site in self.sites:
            if self.weight_of(site) is not None:
                site.state.note_call(has_run=site.name in self.totals)

    def _returned(self, output: object) -> Tensor:
        """The sum of the losses, on the device where the task's loss will be."""
        beside = [*carriers(trees.tensors(output)), *self.losses, *trees.tensors(output)]
        loss = total(self.losses, beside[0].device if beside else None)
        is_watched = self.options.loop is not None and loss.requires_grad
        return self._reporting(loss) if is_watched and not private.transforms_active() else loss

    def _reporting(self, loss: Tensor) -> Tensor:
        assert self.options.loop is not None
        loss.register_hook(partial(_report_returned, self.options.loop, self._report(), self.gate))
        return loss

    def _tied(
        self,
        outputs: list[Tensor],
        placeholders: list[Tensor],
        losses: list[Weighted],
        report: BackwardReport,
    ) -> Sequence[Tensor]:
        """Aliases of `outputs`, whose backward also runs `placeholders` and starts the losses."""
        gate, pending = self.gate, self.pending.values()
        if self.options.loop is not None:
            gate.first.append(partial(_report_injected, self.options.loop, report, gate.multiplier))
        known = {e.occasion.slot: e.value.detach() for e in pending if e.value is not None}
        gate.first.append(partial(self.log.arrive, known))
        injecting = next((each.site.label for each in pending), None)
        losses += [(loss, 1.0, report.layer) for loss in self.losses]
        placeholder = gate.bundle(injecting, placeholders, losses)
        if gate.multiplier.is_late and self.findings.count:
            return tie_losses(outputs, placeholder, gate.multiplier)
        return [tie(tensor, placeholder) for tensor in outputs]

    # Evaluating in forward, which stages do too. Call these under `unhooked`.

    def join(self, losses: list[LocalLoss]) -> list[LocalLoss]:
        """These pending losses, with one for each objective that joins the runs of its layer."""
        joining: dict[str, list[LocalLoss]] = {}
        for loss in losses:
            if loss.joins:
                joining.setdefault(loss.site.name, []).append(loss)
        for name, runs in joining.items():
            last = runs[-1]
            if len(runs) < self.totals[name]:
                raise RuntimeError(
                    f"The objective of {last.site.label} computes one loss over all runs of the "
                    "layer, but these are in different isolated blocks. Select a module that runs "
                    "in one block."
                )
            if len(runs) == 1 and last.plan.traits.splits_single_run:
                self.findings.stacked = last.site.label
            last.join(runs)
            self.drop(runs[:-1])
        return [loss for loss in losses if not loss.joins] if joining else losses

    def take(self, losses: Collection[LocalLoss]) -> None:
        """Hand these pending losses over to the calling stage.

        Earlier objectives with buffers are evaluated first, so that those change in forward order.
        """
        if len(self.pending) > len(losses) and any(each.plan.has_state for each in losses):
            for loss in self.pending.values():
                is_due = not loss.joins and loss.is_ready() and loss.plan.has_state
                if is_due or loss in losses:
                    self.value(loss)
        self.drop(losses)

    def drop(self, losses: Iterable[LocalLoss]) -> None:
        for loss in list(losses):
            del self.pending[loss.occasion.slot[0]]

    def value(self, loss: LocalLoss) -> Tensor:
        """The unweighted loss, which is evaluated once."""
        return self.log.noted(loss.occasion.slot, loss.evaluate(self._evaluate))

    def weighted(self, loss: LocalLoss) -> Tensor:
        """The same times its weight, and logged."""
        value = self.value(loss)
        self.log.add(loss.occasion.slot, value.detach())
        return times(value, loss.weight, loss.site.label)

    def _evaluate(self, loss: LocalLoss) -> Tensor:
        if self.log.earlier and (repeated := self.log.repeated(loss.occasion.slot)) is not None:
            return repeated
        if self.options.evaluate is not None:
            return self.options.evaluate(loss)
        return term.evaluate_and_check(loss.planned(), loss.local, loss.layer_input, loss.unpack)[0]


def save_as_in_a_step(run: Run, current: Current) -> None:
    """In a checkpoint, a run with no loss must save as many tensors as one with a loss."""
    is_saved = run.local is not None and private.saving_is_hooked()
    if is_saved and plan_of(run.site, current.rules).shrink is None:
        injection.save_as_placeholder(run.for_objective(), run.layer_input)


def _report_injected(loop: Loop, report: BackwardReport, multiplier: Multiplier) -> None:
    loop.in_backward(report, multiplier.value)


def _report_returned(loop: Loop, report: BackwardReport, gate: Gate, grad: Tensor | None) -> None:
    if grad is not None and not in_second_pass():
        loop.in_backward(report)
        for action in gate.first:
            action()
