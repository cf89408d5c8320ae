"""One call of the wrapper, and the interface of its stages."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from sidegrad._protocol import Objective
from sidegrad._routes.site import Run, Site
from sidegrad._step.injection import save_as_token
from sidegrad._step.term import Scope, Term
from sidegrad._torch.private import backward_id


class Stage:
    """One concern of a step. `before` and `after` go through the stages in order, `finish` back."""

    def observes(self) -> Sequence[str]:
        """Layers whose runs it needs to see, though they may have no objective or rule."""
        return ()

    def needs_eager(self, name: str) -> str | None:
        """Why no compiled graph can hold a run of this layer with its objective, if so."""
        return None

    def around(self) -> AbstractContextManager[Any] | None:
        """A context for the model's forward."""
        return None

    def before(self, step: "Step", run: Run) -> None:
        """A selected module is about to run. A stage may replace its arguments."""

    def after(self, step: "Step", run: Run, term: Term | None) -> None:
        """The module has run. A stage may replace its output."""

    def finish(self, step: "Step", output: Any) -> Any:
        """The model has returned `output`. Returns what takes its place."""
        return output


class Step:
    """Runs the selected modules while the model's forward lasts.

    A stage that evaluates a term itself takes it out of `terms`, and puts its weighted loss in
    `losses`. What is left at the end is for the stage that delivers the gradients.
    """

    def __init__(
        self,
        sites: Sequence[Site],
        objectives: Mapping[str, tuple[Objective, float]],  # with their weights; none is zero
        scope: Scope,
        stages: Sequence[Stage],
    ) -> None:
        self.objectives, self.scope, self.stages = objectives, scope, stages
        self.grad_enabled, self.backward_id = torch.is_grad_enabled(), backward_id()
        self.sites = {
            site.name: site
            for site in sites
            if site.name in objectives or (self.grad_enabled and site.changes_task_gradient)
        }
        self.observed = {name for stage in stages for name in stage.observes()}
        self.begun: set[str] = set()
        self.running: set[str] = set()
        self.terms: list[Term] = []
        self.losses: list[Tensor] = []

    def wants(self, site: Site) -> bool:
        # A forward that runs a backward of its own makes checkpoints recompute; that is no new run.
        selected = site.name in self.sites or site.name in self.observed
        return selected and backward_id() in (None, self.backward_id)

    def run(self, run: Run) -> Any:
        """Run a selected module, and return what the model goes on with."""
        self.enter(run)
        self.running.add(run.site.name)
        run.forward()
        self.running.discard(run.site.name)
        return self.leave(run)

    def enter(self, run: Run) -> None:
        run.use_rule()
        for stage in self.stages:
            stage.before(self, run)
        run.enter()

    def leave(self, run: Run) -> Any:
        site, term = run.site, None
        if self.grad_enabled and not torch.is_grad_enabled() and site.name in self.sites:
            raise RuntimeError(
                f"{site.label} ran without grad, so its {site.purpose} would be lost. If it is "
                "inside a checkpoint, pass use_reentrant=False. If it is under no_grad(), "
                f"{site.how_to_skip}."
            )
        self.begun.add(site.name)
        run.leave()
        if site.name in self.objectives:
            objective, weight = self.objectives[site.name]
            term = Term(site.name, site.label, objective, weight, self.scope)
            term.take(run.local, run.layer_input, run.unpack)
            self.terms.append(term)
        for stage in self.stages:
            stage.after(self, run, term)
        return run.output

    def finish(self, output: Any) -> Any:
        """Turn the model's output into the wrapper's."""
        for stage in self.stages[::-1]:
            output = stage.finish(self, output)
        return output

    def abandon(self) -> None:
        """After an error, whose traceback keeps the terms alive: no later step waits for them."""
        for term in self.terms:
            self.scope.turns.leave(term)


class Attendance(Stage):
    """Refuses a step in which a selected module did not run, or ran inside a new adapter."""

    def finish(self, step: Step, output: Any) -> Any:
        for name, site in step.sites.items():
            site.refuse_adapters()
            needed = name in step.objectives or site.rule is not None
            if needed and name not in step.begun and not site.may_skip:
                raise RuntimeError(
                    f"{site.label} has {site.attachment} but never ran in this call. If its parent "
                    "uses its weights directly, as MultiheadAttention does with out_proj, select "
                    "the parent. If the model was compiled, or the module replaced, do that in "
                    f"this order: edit, attach, compile. To skip it, {site.how_to_skip}; if "
                    "the model drops it at random, pass may_skip=True."
                )
        for term in step.terms:
            if term.waits_for is not None:
                raise RuntimeError(
                    f"{term.label} takes its target from {term.waits_for}, which never ran in "
                    "this call. Name a module that the model calls."
                )
        return output


def run_outside_step(run: Run) -> Any:
    """Run a module with no objective or stage, but save for backward what a step would.

    A checkpoint recomputes after the step has ended, and expects the same saved tensors.
    """
    run.enter()
    run.forward()
    run.leave()
    save_as_token(run.local, run.layer_input)
    return run.output
