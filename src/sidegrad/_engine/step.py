"""One eager call of the wrapper. `traced.py` and `parts.py` have what the compiler adds."""

import weakref
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._engine import checks, injection, share, term
from sidegrad._engine.call import Call, RunIndex
from sidegrad._engine.current import Current
from sidegrad._engine.local_loss import Inputs, LocalLoss
from sidegrad._engine.log import Log
from sidegrad._engine.run import Run
from sidegrad._engine.scale import NO_SCALE, Factor, Scaling, Weighted, factor_of, times
from sidegrad._engine.share import Share
from sidegrad._engine.site import Site
from sidegrad._engine.stage import Stage
from sidegrad._engine.ties import Gate, carriers_in, tie, total
from sidegrad._loop.loop import Loop
from sidegrad._loop.report import BackwardReport
from sidegrad._protocol import has_state
from sidegrad._torch import graph, private, trees
from sidegrad._torch.compiling import Compiler
from sidegrad._torch.extra_passes import in_second_pass, unhooked
from sidegrad._torch.precision import carriers


class Step:
    """Runs the selected modules while the model's forward lasts, and then delivers their gradients.

    The local losses stay in `pending` until the model has returned. Each then gets a placeholder,
    which evaluates it in backward, or is evaluated at once. At that point it can affect neither a
    checkpoint nor the model's random numbers.
    """

    is_traced = False
    compiler: Compiler = None

    def __init__(
        self,
        sites: Sequence[Site],
        calls: Sequence[Call],  # one for each view
        log: Log,
        current: Current,
        rules: Mapping[nn.Module, nn.Module],
        stages: Sequence[Stage],
        *,
        weights: Mapping[str, Any] | None = None,  # in place of the sites' own
        injects: bool = False,
        scale: Scaling = NO_SCALE,
        loop: Loop | None = None,
        skipped: Collection[str] = (),  # sites that act as if they were not selected
    ) -> None:
        self.calls, self.call = calls, calls[0]  # the latter is the view that the model runs on
        self.log, self.rules, self.stages = log, rules, stages
        self.weights, self.injects, self.scale, self.loop = weights, injects, scale, loop
        self.current, self.backward_id = current, private.backward_id()
        self.grad_enabled, self.skipped = torch.is_grad_enabled(), skipped
        sites = [site for site in sites if site.name not in skipped] if skipped else sites
        self.sees_all = any(stage.sees_all for stage in stages)
        self.sites = [site for site in sites if self._acts(site)]
        self.has_cuts = any(site.reach == "isolated" for site in self.sites)
        for site in self.sites:
            if site.sources and self.weight_of(site) is not None:
                self.call.want(site.sources, site.label)
        self.tracks = self._must_track(sites)
        for call in calls:
            call.tracks = self.tracks
        self.ran: set[str] = set()
        self.running: set[str] = set()
        self.runs: list[dict[str, int]] = []  # how often each layer has run, for each view
        self.totals: dict[str, int] = {}
        self.count = 0  # of local losses
        self.pending: dict[int, LocalLoss] = {}  # by their numbers
        self.losses: list[Tensor] = []  # weighted; a stage adds those that it takes
        self.joints: list[Any] = []
        self.gate = Gate()
        self.factor: Factor = 1.0  # on injected gradients
        self.leaking = ""  # a layer whose local gradient may go on to the call's inputs
        self.open_inputs = [tensor for call in calls for tensor in call.open_inputs()]
        self.exits = set() if self.is_traced else graph.edges_into(self.open_inputs)
        self.returned: list[Tensor] = []
        self.needs_backward = False  # whether a stage has left gradients for it to deliver
        self.logits: list[tuple[Site, Any]] = []  # outputs that must not be the model's own
        self.stacked = ""  # a layer whose objective has taken its single run for two views

    # While the model runs.

    def begin_view(self, call: Call) -> None:
        self.call = call
        self.runs.append({})

    def next_run(self, site: Site) -> RunIndex:
        return RunIndex(self.runs[-1].get(site.name, 0), self.totals.get(site.name, 0))

    def weight_of(self, site: Site) -> Any:
        """None if the site has no objective in this step."""
        if self.weights is None or not site.is_attached:
            return site.weight
        return self.weights.get(site.name)

    def wants(self, site: Site) -> bool:
        # A forward that runs a backward of its own makes checkpoints recompute; that is no new run.
        if self.skipped and site.name in self.skipped:
            return len(site.feeds) > 0
        selected = self._acts(site) or (self.sees_all and site.is_attached) or len(site.feeds) > 0
        return selected and private.backward_id() in (None, self.backward_id)

    def run(self, run: Run, compiler: Compiler) -> Any:
        """Run a selected module, and return what the model goes on with."""
        self.enter(run)
        self.running.add(run.site.name)
        self._route(run, compiler)
        self.running.discard(run.site.name)
        return self.leave(run)

    def enter(self, run: Run) -> None:
        weight = self.weight_of(run.site)
        run.begin(weight if type(weight) is Share else None, self.tracks)
        for stage in self.stages:
            stage.before(self, run)

    def _route(self, run: Run, compiler: Compiler) -> None:
        run.route_with(None)
        run.note(self.call)

    def leave(self, run: Run) -> Any:
        loss = self._admit(run)
        for stage in self.stages:
            stage.after(self, run, loss)
        if self.tracks and loss is not None and run.site.logit_heads:
            outputs = map(private.base, trees.tensors(run.output))
            self.logits += [(run.site, t if self.is_traced else weakref.ref(t)) for t in outputs]
        return run.release()

    def _admit(self, run: Run) -> LocalLoss | None:
        """Take note of a run that has ended, and give its loss a place in `pending`."""
        site, weight = run.site, self.weight_of(run.site)
        if self.grad_enabled and not run.had_grad and site in self.sites:
            checks.refuse_no_grad(site)
        self.ran.add(site.name)
        index = self.next_run(site)
        self.runs[-1][site.name], self.totals[site.name] = index[0] + 1, index[1] + 1
        if site.feeds:
            self.call.receive(site.feeds, run.captured)
        if weight is None or run.local is None:
            self._pass_over(run)
            return None
        checks.refuse_useless(run, self.call, self.injects)
        self.count += 1
        if self.injects and (self.count == 1 or run.autocast == torch.float16):
            self.factor = factor_of(self.scale, site.label, run.autocast)
        if run.joint is not None:
            self.joints.append((site.label, run.joint))
            self.log.balances[site.name] = run.joint.balance, self.factor
        weight = 1.0 if run.share is not None else weight
        loss = LocalLoss(run, (self.count, site.name), weight, self.call, index, self.current)
        may_leak = self.open_inputs and self.injects and not self.scale.has_number
        if may_leak and not self.leaking and site.reach != "layer" and self._leaks(loss):
            self.leaking = site.label
        self.pending[self.count] = loss
        self._keep(loss, run)
        return loss

    def _leaks(self, loss: LocalLoss) -> bool:
        """Whether the graph of this loss leads to an input of the call."""
        return graph.reaches(loss.local, self.exits)

    def _pass_over(self, run: Run) -> None:
        run.save_as_placeholder()

    def _keep(self, loss: LocalLoss, run: Run) -> None:
        site, is_hooked = run.site, private.saving_is_hooked()
        injects = self.injects and site.reach != "isolated"
        if injects:
            self.gate.watch(run.sources, run.local, site.label)  # type: ignore[arg-type]
        loss.keep(run, prepares=is_hooked or bool(self.stages))
        if not is_hooked or run.shrinks:
            return
        if injects and loss.is_prepared and (kept := self._waiting(loss)) is not None:
            # An isolated block may still need it.
            loss.wait_now(kept, self.factor, drops=not self.has_cuts)
        else:
            injection.save_as_placeholder(loss.local, loss.layer_input)

    # When the model has returned.

    def end_view(self, output: Any) -> Any:
        self.call.complete()
        self.returned += [private.base(t) for t in trees.tensors(output)] if self.logits else []
        for stage in self.stages[::-1]:
            output = stage.end_view(self, output)
        return output

    def finish(self, output: Any) -> Any:
        """Turn the model's output, or those of all views, into the wrapper's."""
        checks.refuse_unfit_targets(self)
        for stage in self.stages[::-1]:
            stage.finish(self)
        checks.refuse_absent(self)
        self._note_stacked_views()
        share.refuse_changed(self.joints)
        with unhooked():  # a checkpoint's recomputation need not repeat this
            self.join(list(self.pending.values()))
            placeholders, losses = (
                self._wait_or_evaluate() if self.injects else self._evaluate_all()
            )
        checks.refuse_new_logits(self.logits, self.returned)
        self._end_tracking()
        if not self.injects:
            return output, self._returned(output)
        if not (placeholders or losses or self.losses):
            return output
        layer = next((s.label for s in self.sites if self.weight_of(s) is not None), "")
        found = carriers_in(output, layer if self.count else None)
        report = self._plain_report()._replace(layer=layer)
        if self.count:
            factor = self.scale.factor
            is_off = factor is not None and not isinstance(factor, Tensor) and factor == 0
            is_awaited = bool(self.pending or self.needs_backward) and not is_off
            report = report._replace(
                has_number=self.scale.has_number,
                has_scaler=self.scale.has_scaler,
                leaking=self.leaking,
                is_awaited=is_awaited and not self.log.is_repeat,
            )
        if self.loop is not None and not self.is_traced:
            self.loop.check_trainer(report)
        if self.loop is not None and report.is_awaited:
            self.loop.await_backward(report)
        return trees.replaced(output, found, self._tied(found, placeholders, losses, report))

    def _plain_report(self) -> BackwardReport:
        return BackwardReport(has_open_input=bool(self.open_inputs), stacked=self.stacked)

    def _note_stacked_views(self) -> None:
        """An objective within one of the user's sees only one run, and halves that."""
        for site in self.sites:
            if site.hides_views and self.weight_of(site) is not None:
                checks.refuse_hidden_views(site, self.totals.get(site.name, 0))
                self.stacked = site.label

    def _evaluate_all(self) -> tuple[list[Tensor], list[Weighted]]:
        self.losses += [self.weighted(loss) for loss in self.pending.values()]
        return [], []

    def _wait_or_evaluate(self) -> tuple[list[Tensor], list[Weighted]]:
        """The placeholders of the pending losses that can wait for backward, and the others'
        values.
        """
        placeholders, waiting, losses = [], [], []
        for loss in self.pending.values():
            if loss.placeholder is not None:
                placeholders.append(loss.placeholder)
            elif loss.value is None and (kept := self._waiting(loss)) is not None:
                waiting.append(kept)
            else:
                losses.append((self.value(loss), loss.weight, loss.site.label))
        return placeholders + injection.placeholders_for(waiting, self.factor), losses

    def _waiting(self, loss: LocalLoss) -> injection.WaitingInputs | None:
        """The loss's term, if it is right to evaluate that in backward."""
        found, contents = loss.prepared(), self.contents(loss.site.objective)
        if self.tracks and loss.site.untracked and not loss.site.is_settled():
            return None
        if self.compiler is not None or not injection.can_wait(found, contents, loss.local):
            return None
        write = partial(self.log.losses.__setitem__, loss.slot)
        waiting = injection.Waiting(found, contents, loss.unpack, loss.weight, write)
        return waiting, loss.local, loss.layer_input

    def _end_tracking(self) -> None:
        for site in self.sites if self.tracks else ():
            if self.weight_of(site) is not None:
                site.note_call(has_run=site.name in self.ran)

    def _returned(self, output: Any) -> Tensor:
        """The sum of the losses, on the device where the task's loss will be."""
        beside = [*carriers(trees.tensors(output)), *self.losses, *trees.tensors(output)]
        loss = total(self.losses, beside[0].device if beside else None)
        is_watched = self.loop is not None and loss.requires_grad
        return self._reporting(loss) if is_watched and not private.transforms_active() else loss

    def _reporting(self, loss: Tensor) -> Tensor:
        loss.register_hook(partial(_report, self.loop, self._plain_report(), self.gate))
        return loss

    def _tied(
        self,
        outputs: list[Tensor],
        placeholders: list[Tensor],
        losses: list[Weighted],
        report: BackwardReport,
    ) -> Sequence[Tensor]:
        """Aliases of `outputs`, whose backward also runs `placeholders` and starts the losses."""
        if self.loop is not None:
            self.gate.first.append(partial(self.loop.in_backward, report, self.factor))
        known = {
            each.slot: each.value.detach()
            for each in self.pending.values()
            if each.value is not None
        }
        self.gate.first.append(partial(self.log.arrive, known))
        injecting = next((each.site.label for each in self.pending.values()), None)
        losses += [(loss, 1.0, report.layer) for loss in self.losses]
        placeholder = self.gate.bundle(injecting, placeholders, losses, self.factor)
        return [tie(tensor, placeholder) for tensor in outputs]

    # Evaluating in forward, which stages do too. Call these under `unhooked`.

    def join(self, losses: list[LocalLoss]) -> list[LocalLoss]:
        """These pending losses, with one for each objective that joins the runs of its layer."""
        joining: dict[str, list[LocalLoss]] = {}
        for loss in losses:
            if loss.joins:
                joining.setdefault(loss.site.name, []).append(loss)
        for name, runs in joining.items():
            site = runs[-1].site
            if len(runs) < self.totals[name]:
                raise RuntimeError(
                    f"The objective of {site.label} computes one loss over all runs of the layer, "
                    "but these are in different isolated blocks. Select a module that runs in one "
                    "block."
                )
            if len(runs) == 1 and getattr(site.objective, "splits_single_run", False):
                self.stacked = site.label
            runs[-1].join(runs)
            self.drop(runs[:-1])
        return [loss for loss in losses if not loss.joins] if joining else losses

    def take(self, losses: Collection[LocalLoss]) -> None:
        """Hand these pending losses over to the calling stage.

        Earlier objectives with buffers are evaluated first, so that buffers change in forward
        order.
        """
        if len(self.pending) > len(losses) and any(self.is_stateful(each.site) for each in losses):
            for loss in self.pending.values():
                is_due = not loss.joins and loss.is_ready() and self.is_stateful(loss.site)
                if is_due or loss in losses:
                    self.value(loss)
        self.drop(losses)

    def drop(self, losses: Iterable[LocalLoss]) -> None:
        for loss in list(losses):
            del self.pending[loss.slot[0]]

    def value(self, loss: LocalLoss) -> Tensor:
        """The unweighted loss, which is evaluated once."""
        return self.log.noted(loss.slot, loss.evaluated(self._evaluate))

    def weighted(self, loss: LocalLoss) -> Tensor:
        """The same times its weight, and logged."""
        value = self.value(loss)
        self.log.add(loss.slot, value.detach())
        return times(value, loss.weight, loss.site.label)

    def _evaluate(self, loss: LocalLoss, inputs: Inputs) -> Tensor:
        repeated = self.log.repeated(loss.slot)
        return term.evaluate_and_check(*inputs)[0] if repeated is None else repeated

    def contents(self, objective: Any) -> injection.Contents:
        """The modules and tensors of an objective, with those of any rules in it."""
        if not isinstance(objective, nn.Module):
            return (), ()
        modules, parameters, buffers = private.contents(objective)
        if self.rules and (rules := [self.rules[each] for each in modules if each in self.rules]):
            modules, parameters, buffers = private.contents(objective, *rules)
        return modules, parameters + buffers

    def is_stateful(self, site: Site) -> bool:
        return any(map(has_state, self.contents(site.objective)[0]))

    def _acts(self, site: Site) -> bool:
        changes = self.grad_enabled and site.changes_task_gradient
        return changes or self.weight_of(site) is not None

    def _must_track(self, sites: Sequence[Site]) -> bool:
        """Whether an objective does not know its batch and channel axes yet."""
        return any(
            (self.sees_all and "predict" in site.untracked)
            or ("loss" in site.untracked and self.weight_of(site) is not None)
            for site in sites
            if site.untracked
        )


def _report(loop: Any, report: BackwardReport, gate: Gate, grad: Tensor | None) -> None:
    if grad is not None and not in_second_pass():
        loop.in_backward(report)
        for action in gate.first:
            action()
