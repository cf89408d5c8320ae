"""The small stages that the wrapper itself adds to a step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sidegrad._engine import term
from sidegrad._engine.run import Run
from sidegrad._engine.site import Site
from sidegrad._engine.stage import Stage
from sidegrad._engine.step import Step
from sidegrad._isolation.plan import Plan
from sidegrad._protocol import state_of
from sidegrad._torch import trees
from sidegrad._torch.private import copy_on_write
from sidegrad._torch.sizing import has_no_size


class Predictions(Stage):
    """Asks each objective as soon as its layer has run, so that no output is kept."""

    sees_all = True

    def __init__(self) -> None:
        self.found: dict[str | None, Any] = {}

    def after(self, step: Step, run: Run) -> None:
        if run.local is not None and hasattr(run.site.objective, "predict"):
            local = copy_on_write(run.for_objective())  # a head may work in place
            found = step.term_of(run.site, run.autocast, local)
            self.found[run.site.name] = term.predict(found, local, run.unpack)
        run.site.untracked.discard("predict")


class Sizing(Stage):
    """Has only those terms evaluated whose checks have left a head unsized."""

    def finish(self, step: Step, output: Any) -> Any:
        sized = {
            run
            for run in step.pending
            if run.term is not None
            and run.site.is_settled()
            and not any(map(has_no_size, state_of(run.site.objective)))
        }
        step.pending = [run for run in step.pending if run not in sized]
        return output


class Idle(Stage):
    """Gives zeros to what the objectives of weight zero, and skipped layers, would train.

    DDP waits for every gradient. Elsewhere they stay None, or weight decay would move them.
    """

    def __init__(self, sites: Sequence[Site], plan: Plan) -> None:
        self.sites, self.plan = sites, plan

    def needs_eager(self, site: Site) -> bool:
        return False

    def finish(self, step: Step, output: Any) -> Any:
        found: list[Tensor] = []
        for site in self.sites:
            skipped = site.may_skip and site.name not in step.ran
            if skipped or (site.reach is not None and site.weight is None):
                dense = [m for m in site.module.modules() if getattr(m, "sparse", None) is not True]
                found += [p for module in dense for p in module.parameters(recurse=False)]
                found += [*self.plan.parameters.get(site.name, ()), *state_of(site.objective)]
                found += [p for rule in site.inner_rules for p in rule.parameters()]
        if found := trees.distinct([p for p in found if p.requires_grad]):
            zeros = [p[None][:0].sum().real.to(found[0].device, torch.float32) for p in found]
            step.losses.append(torch.stack(zeros).sum())
        return output
