"""One call of the wrapper."""

import threading
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from sidegrad._engine import checks, injection, parts, share, term
from sidegrad._engine.current import Current
from sidegrad._engine.log import Log, losses_of_checkpoint
from sidegrad._engine.loop import Delivered, Loop
from sidegrad._engine.run import Run
from sidegrad._engine.scale import Factor, Scale, Weighted, factor_of, seeds, snapshot, times
from sidegrad._engine.share import Share
from sidegrad._engine.site import Site
from sidegrad._engine.sources import Call
from sidegrad._engine.stage import Stage
from sidegrad._engine.term import Term
from sidegrad._engine.ties import Gate, carriers_in, tie, total
from sidegrad._protocol import has_state
from sidegrad._torch import private, trees
from sidegrad._torch.compiling import (
    Compiler,
    break_graph,
    undivided,
    works_in_place,
)
from sidegrad._torch.extra_passes import unhooked
from sidegrad._torch.overwriting import keep_overwritten_inputs
from sidegrad._torch.precision import carriers
from sidegrad._torch.sizing import has_no_size

_NO_RUN = object.__new__(Run)  # of one type with what follows it, or torch would compile again


class Step:
    """Runs the selected modules while the model's forward lasts, and then delivers their gradients.

    The runs stay in `pending` until the model has returned. Each then gets a token that evaluates
    its term in backward, or is evaluated, where it disturbs neither a checkpoint nor its draws.
    """

    def __init__(
        self,
        sites: Sequence[Site],
        call: Call,
        log: Log,
        current: Current,
        rules: Mapping[nn.Module, nn.Module],
        stages: Sequence[Stage],
        compiler: Compiler,  # that the wrapper was called under, if the step is not traced
        *,
        weights: Mapping[str, Any] | None = None,  # in place of the sites' own
        injects: bool = False,
        scale: Scale | None = None,
        portions: Mapping[str, Any] | None = None,
        loop: Loop | None = None,
        skipped: Collection[str] = (),  # sites that act as if they were not selected
    ) -> None:
        self.call, self.log, self.rules, self.stages = call, log, rules, stages
        self.weights, self.injects, self.scale, self.portions = weights, injects, scale, portions
        self.current, self.frames, self.compiler = current, current.frames, compiler
        self.is_traced, self.backward_id = is_dynamo_compiling(), private.backward_id()
        self.grad_enabled, self.skipped = torch.is_grad_enabled(), skipped
        sites = [site for site in sites if site.name not in skipped] if skipped else sites
        self.sees_all = any(stage.sees_all for stage in stages)
        self.sites = [site for site in sites if self._acts(site)]
        self.has_cuts = any(site.reach == "isolated" for site in self.sites)
        for site in self.sites:
            if site.sources and self.weight_of(site) is not None:
                call.want(site.sources, site.label)
        self.ran: set[str] = set()
        self.running: set[str] = set()
        self.left = _NO_RUN  # the latest run that a compiled part has left for `_collect`
        self.count = 0
        self.pending: list[Run] = []
        self.losses: list[Tensor] = []  # weighted; a stage adds those of the runs that it takes
        self.joints: list[Any] = []
        self.gate, self.loop = Gate(), loop
        self.notes = None
        self.earlier: dict[Any, Tensor] = {}
        if not self.is_traced and private.saving_is_hooked():
            self.notes, self.earlier = losses_of_checkpoint(current)
        self.tracks = call.tracks = self.is_traced or any(
            (self.sees_all and "predict" in site.untracked)
            or ("loss" in site.untracked and self.weight_of(site) is not None)
            for site in sites
            if site.untracked
        )
        self.surroundings = None if self.is_traced or not injects else injection.surroundings()
        self.factor: Factor = 1.0  # on injected gradients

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
        site = run.site
        if is_dynamo_compiling() and not self.is_traced:
            return self._run_in_compiled_part(run)
        self.enter(run)
        self.running.add(site.name)
        if compiler is None or works_in_place(site.module):
            run.route_with(None)
            parts.note(run, self.call)
        elif private.saving_is_hooked():
            run.route_for_checkpoint(compiler, self.frames)
            parts.note(run, self.call)
        else:
            with undivided():
                self.frames.call(
                    compiler, site.kind, parts.whole_run, run, self.call, self._ready(run)
                )
        self.running.discard(site.name)
        return self._leave(run)

    def enter(self, run: Run) -> None:
        if not self.is_traced and self.left is not _NO_RUN:
            self._collect()
        if type(weight := self.weight_of(run.site)) is Share:
            run.share = weight
        run.tracks = self.tracks
        for stage in self.stages:
            stage.before(self, run)

    def leave(self, run: Run, output: Any) -> Any:
        """End a run whose module the model has called part by part."""
        run.output = output
        run.leave()
        parts.note(run, self.call)
        return self._leave(run)

    def finish(self, output: Any) -> Any:
        """Turn the model's output into the wrapper's."""
        if not self.is_traced:
            self._collect()
        for stage in self.stages[::-1]:
            output = stage.finish(self, output)
        checks.refuse_absent(self)
        share.refuse_changed(self.joints)
        tokens: list[Tensor] = []
        losses: list[Weighted] = []
        with unhooked():  # a checkpoint's recomputation need not repeat this
            if self.injects and not self.is_traced:
                tokens, losses = self._wait_or_evaluate()
            else:
                self.losses += [self.weighted_loss(run) for run in self.pending]
        keep_overwritten_inputs()
        for site in self.sites if self.tracks and not self.is_traced else ():
            if site.name in self.ran and self.weight_of(site) is not None:
                site.untracked.clear()
        if self.injects:
            return self._tied(output, tokens, losses) if tokens or losses or self.losses else output
        # Where the task's loss will be, so that the two can be added.
        beside = [*carriers(trees.tensors(output)), *self.losses, *trees.tensors(output)]
        loss = total(self.losses, beside[0].device if beside else None)
        if self.is_traced and self.loop and self.loop.has_heads and loss.requires_grad:
            (loss,) = Delivered.apply("", self.loop.handle, None, None, loss)
        return output, loss

    def _tied(self, output: Any, tokens: list[Tensor], losses: list[Weighted]) -> Any:
        """`output`, with a backward that also runs `tokens` and starts the losses."""
        layer = next((s.label for s in self.sites if self.weight_of(s) is not None), "")
        unscaled = layer if self.loop and self.scale is None and self.count else ""
        found = carriers_in(output, layer if self.count else None)
        if self.is_traced:
            loss = total(self.losses, self.losses[-1].device)
            handle = self.loop.handle if self.loop and (unscaled or self.loop.has_heads) else None
            (start,) = seeds([(loss, 1.0, layer)], self.factor)
            delivered = Delivered.apply(unscaled, handle, start, loss, *found)
            return trees.replaced(output, found, delivered)
        if self.loop and unscaled:
            self.gate.first.append(partial(self.loop.scale.check, layer, threading.get_ident()))
        known = {run.slot: run.loss.detach() for run in self.pending if run.loss is not None}
        self.gate.first.append(partial(self.log.arrive, known))
        injecting = self.pending[0].site.label if self.pending else None
        losses += [(loss, 1.0, layer) for loss in self.losses]
        token = self.gate.bundle(injecting, tokens, losses, self.factor)
        return trees.replaced(output, found, [tie(tensor, token) for tensor in found])

    def take(self, runs: Collection[Run]) -> None:
        """Leave these pending runs to the calling stage. State still changes in their order."""
        if any(map(self._is_stateful, runs)):
            for run in self.pending:
                is_ready = self.call.missing(run.site.sources) is None
                if run in runs or (is_ready and self._is_stateful(run)):
                    self.loss(run)
        self.pending = [run for run in self.pending if run not in runs]

    def loss(self, run: Run) -> Tensor:
        """The unweighted loss of a pending run, evaluated once, now. Call it under `unhooked`."""
        if run.loss is None:
            assert run.local is not None
            inputs = self._prepared(run), run.local, run.layer_input, run.unpack
            if self.is_traced:
                run.loss = term.evaluate(*inputs)
            elif self.earlier and run.slot in self.earlier:
                run.loss = self.earlier[run.slot].clone().requires_grad_()
            elif self.compiler is None:
                run.loss = term.evaluate_and_check(*inputs)[0]
            else:
                run.loss = self.frames.call(self.compiler, run.site.kind, parts.objective, *inputs)
            if self.notes is not None:
                self.notes[run.slot] = run.loss.detach()
        assert run.loss is not None
        return run.loss

    def weighted_loss(self, run: Run) -> Tensor:
        """The same times its weight, and logged."""
        loss = self.loss(run)
        self.log.write(run.slot, loss.detach())
        return times(loss, run.weight, run.site.label)

    def term_of(self, site: Site, autocast: torch.dtype | None, local: Tensor | None) -> Term:
        call, objective = self.call, site.objective
        assert objective is not None
        keywords = {} if site.mask is None else checks.mask_for(site, call.read(site.mask), local)
        if site.wants_layer:
            keywords = {**keywords, "layer": site.module}
        portion = None if self.portions is None else self.portions.get(site.name)
        target = call.read(site.target)
        return Term(site, objective, target, keywords, autocast, self.current, portion)

    def contents(self, objective: Any) -> injection.Contents:
        """The modules and tensors of an objective, with those of any rules in it."""
        if not isinstance(objective, nn.Module):
            return (), ()
        modules, parameters, buffers = private.contents(objective)
        if self.rules and (rules := [self.rules[each] for each in modules if each in self.rules]):
            modules, parameters, buffers = private.contents(objective, *rules)
        return modules, parameters + buffers

    def _acts(self, site: Site) -> bool:
        if self.weights is None and site.weight is not None:
            return True
        changes = self.grad_enabled and site.changes_task_gradient
        return changes or self.weight_of(site) is not None

    def _run_in_compiled_part(self, run: Run) -> Any:
        """Only the work on tensors. The rest reads the site's name, and waits for `_collect`."""
        site = run.site
        if any(stage.needs_eager(site) for stage in self.stages):
            break_graph(f"{site.label} must run between graphs. Use fullgraph=False.")
        weight = self.weight_of(site)
        run.share = weight if isinstance(weight, Share) else None
        run.route_with(None)
        parts.note(run, self.call)
        run.local = None if weight is None else run.local
        run.before, self.left = self.left, run
        return run.release()

    def _collect(self) -> None:
        runs = []
        while self.left is not _NO_RUN:
            runs.append(self.left)
            self.left = self.left.before
        with unhooked():  # they ran before any checkpoint that is open now
            for run in runs[::-1]:
                run.before = _NO_RUN
                self._admit(run)

    def _leave(self, run: Run) -> Any:
        if not self.is_traced and self.left is not _NO_RUN:
            self._collect()
        self._admit(run)
        for stage in self.stages:
            stage.after(self, run)
        return run.release()

    def _admit(self, run: Run) -> None:
        """Take note of a run that has ended, and give it a place in `pending`."""
        site, weight = run.site, self.weight_of(run.site)
        if self.grad_enabled and not run.had_grad and site in self.sites:
            raise RuntimeError(
                f"{site.label} ran without grad, so its {site.purpose} would be lost. If it is "
                "inside a checkpoint, pass use_reentrant=False. If it is under no_grad(), "
                f"{site.how_to_skip}."
            )
        self.ran.add(site.name)
        if site.feeds:
            self.call.receive(site.feeds, run.captured)
        if weight is None or run.local is None:
            if not self.is_traced:
                run.save_as_token()
            return
        self.count += 1
        run.slot = self.count, site.name
        run.weight = (
            1.0 if run.share is not None else weight if type(weight) is float else snapshot(weight)
        )
        if self.injects and (self.count == 1 or run.autocast == torch.float16):
            self.factor = factor_of(self.scale, site.label, run.autocast)
        if run.share is not None and site.wants_layer:
            raise ValueError(
                f"{site.label} has a Share, which scales the gradient at its output, but its "
                "objective takes `layer` and so may reach the weights directly. Give it a number."
            )
        if run.joint is not None:
            self.joints.append((site.label, run.joint))
            self.log.balances[site.name] = run.joint.balance, self.factor
        if not run.local.requires_grad and run.had_grad:
            checks.refuse_idle(run, self.call)
        whole, run.local = run.local, run.for_objective()
        self.pending.append(run)
        if not self.is_traced:
            self._keep(run, whole)

    def _keep(self, run: Run, whole: Tensor) -> None:
        """Keep what the objective needs of the output `whole`, where no in-place op reaches it."""
        site, is_hooked = run.site, private.saving_is_hooked()
        injects = self.injects and site.reach != "isolated"
        if injects:
            self.gate.watch(run.sources, whole, site.label)
        if site.sources or self.call.local_target is not None:
            given = trees.tensors(self.call.read(site.target))
            given += () if site.mask is None else trees.tensors(self.call.read(site.mask))
            run.versions = [(tensor, private.version(tensor)) for tensor in given]
        is_urgent = run.shrinks or is_hooked or self.stages
        if is_urgent and run.loss is None and self.call.missing(site.sources) is None:
            found = self._prepared(run)
            if run.shrinks and run.unpack is None:
                with unhooked():
                    run.term, run.local = term.shrink(found, run.local)  # type: ignore[arg-type]
                run.is_copy = not private.is_alias(whole, run.local)
        assert run.local is not None
        if not run.is_copy:
            run.local = private.copy_on_write(run.local)
        if not is_hooked or run.shrinks:
            return
        if injects and run.term is not None and (kept := self._waiting(run)) is not None:
            (run.token,) = injection.tokens_of([kept], self.factor)  # the checkpoint takes the copy
            if not self.has_cuts:  # else a later cut may take the run into its block
                run.local = run.layer_input = None
        else:
            injection.save_as_token(run.local, run.layer_input)

    def _prepared(self, run: Run) -> Term:
        if run.term is None:
            site = run.site
            if site.sources and (source := self.call.missing(site.sources)) is not None:
                raise RuntimeError(
                    f"{site.label} takes its target from {source}, which runs later, but an "
                    "isolated block is differentiated at its cut. Take the target from an earlier "
                    "layer or a teacher, or use no cut there."
                )
            run.term = self.term_of(site, run.autocast, run.local)
            if self.is_traced or hasattr(site.objective, "prepare_local"):
                term.prepare(run.term, run.local, run.layer_input, run.unpack)  # type: ignore[arg-type]
        return run.term

    def _waiting(self, run: Run) -> injection.Kept | None:
        """The run's term, if it is right to evaluate that in backward."""
        assert run.local is not None
        found, contents = self._prepared(run), self.contents(run.site.objective)
        if self.tracks and run.site.untracked and not run.site.is_settled():
            return None
        if self.compiler is not None or not injection.can_wait(found, contents, run.local):
            return None
        write = partial(self.log.losses.__setitem__, run.slot)
        waiting = injection.Waiting(
            found, contents, run.unpack, run.weight, write, self.surroundings
        )
        return waiting, run.local, run.layer_input

    def _wait_or_evaluate(self) -> tuple[list[Tensor], list[Weighted]]:
        """The tokens of the pending runs that can wait, and the losses of the others."""
        tokens, waiting, losses = [], [], []
        for run in self.pending:
            if run.token is not None:
                tokens.append(run.token)
            elif run.loss is None and (kept := self._waiting(run)) is not None:
                waiting.append(kept)
            else:
                losses.append((self.loss(run), run.weight, run.site.label))
        return tokens + injection.tokens_of(waiting, self.factor), losses

    def _ready(self, run: Run) -> Term | None:
        """The term of a run that has yet to start, if the layer's graph can hold it too."""
        site = run.site
        if self.weight_of(site) is None or self.call.missing(site.sources) is not None:
            return None
        if site.mask_is_optional and self.call.read(site.mask) is not None:
            return None  # the output's shape decides
        if any(map(has_no_size, self.contents(site.objective)[1])):
            return None
        if self._is_stateful(run):  # it must not overtake an earlier run, or one within its own
            waiting = any(self._is_stateful(other) and other.loss is None for other in self.pending)
            inner = set(site.module.modules()) - {site.module}
            if waiting or any(other.module in inner for other in self.sites):
                return None
        return self.term_of(site, None, None)

    def _is_stateful(self, run: Run) -> bool:
        return any(map(has_state, self.contents(run.site.objective)[0]))
