"""The small stages that the wrapper itself adds to a step."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._engine import term
from sidegrad._engine.call import RunIndex
from sidegrad._engine.local_loss import LocalLoss, Occasion, term_of
from sidegrad._engine.run import Run
from sidegrad._engine.site import Site
from sidegrad._engine.stage import Stage
from sidegrad._engine.step import Step
from sidegrad._isolation.partition import Partition
from sidegrad._protocol import predictors_of, state_of, traits_of
from sidegrad._text import label
from sidegrad._torch import trees
from sidegrad._torch.private import copy_on_write, is_batch_norm
from sidegrad._torch.sizing import has_no_size


class Predictions(Stage):
    """Asks each objective as soon as its layer has run, so that no output is kept."""

    sees_all = True

    def __init__(self) -> None:
        self.found: dict[str | None, Any] = {}
        self.views: list[dict[str | None, Any]] = []

    def end_view(self, step: Step, output: Any) -> Any:
        self.views.append(self.found | {None: output})
        self.found = {}
        return output

    def after(self, step: Step, run: Run, loss: LocalLoss | None) -> None:
        if run.local is not None and predictors_of(run.site.objective):
            local = copy_on_write(run.for_objective())  # a head may work in place
            index = RunIndex(*(count - 1 for count in step.next_run(run.site)))
            output = local if run.unpack is None else run.unpack(local)
            occasion = Occasion(step.call, index, (0, ""), step.options.current, run.autocast)
            found = term_of(run.site, traits_of(run.site.objective), occasion, output)
            each = term.predict(found, local, run.unpack)
            self.found[run.site.name] = next(iter(each.values()))
            if len(each) > 1:
                self.found |= {f"{run.site.name or 'model'}/{i}": v for i, v in each.items()}
        run.site.state.untracked.discard("predict")


class Statistics(Predictions):
    """Runs the heads for `torch.optim.swa_utils.update_bn`, which has reset their BatchNorms."""

    def __init__(self, norms: Mapping[str, list[Any]]) -> None:
        super().__init__()
        self.norms = norms

    @staticmethod
    def averaging(objectives: Mapping[str, object]) -> dict[str, list[Any]]:
        """By layer, the BatchNorms with `momentum=None`, which `update_bn` sets."""
        found: dict[str, list[Any]] = {}
        for name, objective in objectives.items():
            if isinstance(objective, nn.Module):
                for part in objective.modules():
                    if is_batch_norm(part) and part.momentum is None and part.track_running_stats:
                        found.setdefault(name, []).append(part)
        return found

    def after(self, step: Step, run: Run, loss: LocalLoss | None) -> None:
        if (norms := self.norms.get(run.site.name)) is not None:
            super().after(step, run, loss)
            if any(norm.training and not norm.num_batches_tracked for norm in norms):
                raise RuntimeError(
                    f"The objective of {label(run.site.name)} has a BatchNorm but no method "
                    "predict that runs it, so update_bn cannot compute its statistics. Call "
                    "update_bn(loader, averaged.module.model), on the model alone."
                )


class Sizing(Stage):
    """Evaluates only the objectives whose heads `prepare_local` has not initialized."""

    def finish(self, step: Step) -> None:
        step.drop(
            loss
            for loss in step.pending.values()
            if loss.is_prepared
            and loss.site.is_settled()
            and not any(map(has_no_size, state_of(loss.site.objective)))
        )


class Idle(Stage):
    """Gives zeros to what skipped layers, and objectives that send nothing, would train.

    DDP waits for every gradient. Elsewhere they stay None, or weight decay would move them.
    """

    def __init__(self, sites: Sequence[Site], partition: Partition) -> None:
        self.sites, self.partition = sites, partition

    def needs_eager(self, site: Site) -> bool:
        return False

    def finish(self, step: Step) -> None:
        found: list[Tensor] = []
        for site in self.sites:
            skipped = site.place.may_skip and site.name not in step.totals
            if skipped or site.is_idle():
                dense = [m for m in site.module.modules() if getattr(m, "sparse", None) is not True]
                found += [p for module in dense for p in module.parameters(recurse=False)]
                found += [*self.partition.parameters.get(site.name, ()), *state_of(site.objective)]
                found += [p for rule in site.place.inner_rules for p in rule.parameters()]
        if found := trees.distinct([p for p in found if p.requires_grad]):
            zeros = [p[None][:0].sum().real.to(found[0].device, torch.float32) for p in found]
            step.losses.append(torch.stack(zeros).sum())
