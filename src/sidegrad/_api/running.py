"""The part of the wrapper that puts a step together, and runs the model in it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sidegrad._api.mappings import ByLayer, Weight, Weights
from sidegrad._api.sequentials import LooseRuns, is_plain_sequential
from sidegrad._api.tap import HEAD, Current, Serving, Tap
from sidegrad._api.trainers import warn_of_accumulation
from sidegrad._api.trial import Sizing, trial
from sidegrad._isolation.plan import Plan
from sidegrad._isolation.stage import ISOLATION_IS_EAGER, Isolation
from sidegrad._protocol import Objective, state_of
from sidegrad._routes.site import Site
from sidegrad._step.balance import Share, Shares
from sidegrad._step.delivery import Injected, InjectedInOneGraph, Returned
from sidegrad._step.idle import Idle
from sidegrad._step.log import Latest, Log
from sidegrad._step.scale import Portioned, Scale, checked_scale
from sidegrad._step.step import Attendance, Stage, Step
from sidegrad._step.supply import Call, Sourcing, Supply
from sidegrad._step.term import Scope
from sidegrad._step.turns import Turns
from sidegrad._text import label
from sidegrad._torch import private
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.sizing import SIZE_FIRST


class Runner(nn.Module):
    def __init__(
        self,
        model: nn.Module,
        sites: list[Site],
        objectives: Mapping[str, Objective],
        weights: Weights,
        sourcing: Sourcing,
        plan: Plan,
    ) -> None:
        super().__init__()
        self.training = model.training
        self.model = model
        self.objectives = ByLayer("objective", objectives)
        rules = {site.name: site.rule for site in sites if site.rule is not None}
        self.feedback = ByLayer("feedback rule", rules)
        self._plan, self._is_rehearsed = plan, not plan.stepping()
        self._weights, self._sourcing = weights, sourcing
        self._sites = sites
        self._removed, self._may_skip = False, any(site.may_skip for site in sites)
        # In eval mode these run one fused kernel, and call no child unless a hook is registered.
        selected = {site.module for site in sites}
        self._fusing = [
            layer
            for layer in model.modules()
            if isinstance(layer, nn.TransformerEncoderLayer)
            and not selected.isdisjoint(list(layer.modules())[1:])
        ]
        self._rule_stages = list({r._stage: None for r in rules.values() if r._stage is not None})
        self._rules = {site.module: site.rule for site in sites if site.rule is not None}
        # A Sequential within nothing but Sequentials is always called whole.
        modules = dict(model.named_modules(remove_duplicate=False))
        self._loose = [
            site
            for site in sites
            if is_plain_sequential(site.module)
            and site.own_forward is None
            and not all(is_plain_sequential(modules[outer]) for outer in _around(site.name))
        ]
        self._install()

    def _forward(self, call: Call, scale: Scale | Portioned | None, returning: bool) -> Any:
        if isinstance(scale, Portioned):
            call.portions, scale = scale.portions, scale.scale
        scale = call.scale = checked_scale(scale)
        delivery: Stage = Returned()
        if not returning and not torch.is_grad_enabled():
            with Serving(self._current, None):
                return self.model(*call.args, **call.kwargs)
        if not returning:
            whole = private.compiling_whole()
            delivery = (
                InjectedInOneGraph(scale) if whole else Injected(scale, bool(self._plan.cuts))
            )
        stages: list[Stage] = [delivery]
        ddp = private.running_ddp() if torch.is_grad_enabled() and self._may_idle() else None
        if ddp is not None and not ddp.find_unused_parameters:
            stages.append(Idle(self._idle_parameters))
        weights = self._weights._active()
        if weights and scale is None and not returning and private.compiler_is_off():
            warn_of_accumulation()
        if self._plan.cuts and self.training and torch.is_grad_enabled() and not self._is_rehearsed:
            private.refuse_fullgraph(f"{label(next(iter(self._plan.cuts)))}: {ISOLATION_IS_EAGER}")
            self._initialize(call)  # any refusal then precedes all steps
        return self._train(call, weights, stages, self._latest)

    def _may_idle(self) -> bool:
        return self._may_skip or len(self._weights._active()) < len(self._weights)

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: Any) -> Call:
        return Call(args, kwargs, target, self._turns.lock)

    def _train(
        self,
        call: Call,
        weights: Mapping[str, Weight],
        given: Sequence[Stage],
        latest: Latest,
        rules: bool = True,
    ) -> Any:
        """A step with the objectives in `weights`. The first of the `given` stages delivers."""
        stages: list[Stage] = [Supply(self._sourcing, call, list(weights))]
        if shares := {name: w for name, w in weights.items() if isinstance(w, Share)}:
            stages.append(Shares(shares))
        stages += [given[0], Attendance(), *given[1:]]
        if torch.is_grad_enabled() and self._plan.cuts:
            private.refuse_fullgraph(f"{label(next(iter(self._plan.cuts)))}: {ISOLATION_IS_EAGER}")
            live = self.training if latest is self._latest else None
            isolation = Isolation(self, self._plan, call, live, call.scale)
            stages += [isolation]
        if torch.is_grad_enabled() and rules:
            stages += [stage() for stage in self._rule_stages]
        return self._step(call, weights, stages, latest)

    def _step(
        self, call: Call, weights: Mapping[str, Weight], stages: Sequence[Stage], latest: Latest
    ) -> Any:
        turns = self._turns if latest is self._latest else Turns()  # a trial waits for nobody
        scope = Scope(Log(latest), turns, self.model, self._rules, Serving(self._current, HEAD))
        held = self.objectives
        objectives = {n: (held[n], 1.0 if isinstance(w, Share) else w) for n, w in weights.items()}
        step = Step(self._sites, objectives, scope, stages)
        try:
            with self._hooked(step), Serving(self._current, step):
                output = self.model(*call.args, **call.kwargs)
            return step.finish(output)
        except BaseException:
            step.abandon()
            raise

    def _hooked(self, step: Step) -> AbstractContextManager[Any]:
        """The hooks that a step needs, to see layers that the model would run in its own way."""
        fusing = [layer for layer in self._fusing if not layer.training]
        loose = [] if torch.compiler.is_compiling() else self._loose
        contexts = [each for each in [stage.around() for stage in step.stages] if each is not None]
        if not (fusing or loose or contexts):
            return nullcontext()
        undo = ExitStack()
        for context in contexts:
            undo.enter_context(context)
        for layer in fusing:
            undo.enter_context(layer.register_forward_pre_hook(lambda *_: None))
        for site in reversed(loose):  # inner ones end first
            LooseRuns(site, step, undo)
        return undo

    def _idle_parameters(self, step: Step) -> list[Tensor]:
        """What the objectives of weight zero, and the layers that did not run, would train."""
        found: list[Tensor] = []
        for site in self._sites:
            skipped = site.may_skip and site.name not in step.begun
            if skipped or (site.reach is not None and site.name not in step.objectives):
                dense = [m for m in site.module.modules() if getattr(m, "sparse", None) is not True]
                found += [p for module in dense for p in module.parameters(recurse=False)]
                found += [
                    *self._plan.parameters.get(site.name, ()),
                    *state_of(self.objectives.get(site.name)),
                ]
                found += [p for rule in site.inner_rules for p in rule.parameters()]
        return found

    @uncompiled(SIZE_FIRST)
    def _initialize(self, call: Call, checking_all: bool = False) -> None:
        checking_all = checking_all or not self._is_rehearsed
        for evaluating in (False, True) if self._may_skip else (False,):  # eval drops no layer
            unsized = [n for n, o in self.objectives.items() if any(map(is_lazy, state_of(o)))]
            weights = dict.fromkeys(self.objectives if checking_all else unsized, 1.0)
            with trial(self, (call.args, call.kwargs), evaluating) as (args, kwargs):
                self._train(replace(call, args=args, kwargs=kwargs), weights, [Sizing()], Latest())
        if not self._is_rehearsed:
            self._plan.build_optimizers(self._plan.groups(self, self.objectives))
            self._is_rehearsed = True

    def _keep_only(self, modules: set[nn.Module]) -> None:
        """Forget the layers that are not among `modules`, which the model has dropped."""
        for site in (site for site in self._sites if site.module not in modules):
            for each in (self.objectives, self.feedback, self._weights):
                each._forget(site.name)
            for known in (self._plan.cuts, self._plan.parameters, self._plan.optimizers):
                known.pop(site.name, None)
            self._rules.pop(site.module, None)
        self._taps: list[Tap] = [tap for tap in self._taps if tap.site.module in modules]
        self._sites = [site for site in self._sites if site.module in modules]
        self._loose = [site for site in self._loose if site.module in modules]
        self._fusing = [layer for layer in self._fusing if layer in modules]

    def _install(self) -> None:
        self._current, self._latest, self._turns = Current(), Latest(), Turns()
        self._taps = [] if self._removed else [Tap(site, self._current) for site in self._sites]
        for tap in self._taps:
            tap.install()

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        rebuilt = ("_current", "_latest", "_taps")
        return {key: value for key, value in state.items() if key not in rebuilt}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._install()


def _around(name: str) -> list[str]:
    parts = name.split(".") if name else []
    return [".".join(parts[:depth]) for depth in range(len(parts))]
