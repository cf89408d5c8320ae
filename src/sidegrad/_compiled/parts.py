"""An eager step that calls compiled modules, for when the step cannot be one compiled graph."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sidegrad._compiled.frames import undivided, works_in_place
from sidegrad._compiled.overwriting import keep_overwritten_inputs
from sidegrad._compiled.tracing import follow_side_effects
from sidegrad._engine import term
from sidegrad._engine.call import Call
from sidegrad._engine.local_loss import Inputs, LocalLoss, term_of
from sidegrad._engine.run import Run
from sidegrad._engine.share import Share
from sidegrad._engine.step import Step
from sidegrad._engine.term import Term
from sidegrad._torch import private
from sidegrad._torch.compiling import Compiler, break_graph, traced_or_eager
from sidegrad._torch.extra_passes import unhooked
from sidegrad._torch.sizing import has_no_size

# A Run and not None, since a change of type would make torch recompile.
_NO_RUN = object.__new__(Run)


class StepInParts(Step):
    """Any eager call may meet a compiled part. `compiler` is what the wrapper was called under."""

    def __init__(self, compiler: Compiler, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.compiler = None if self.tracks else compiler  # the axes show only in an eager run
        self.left = _NO_RUN  # the latest run that a compiled part has left for `_collect`

    def run(self, run: Run, compiler: Compiler) -> Any:
        """In a compiled part, only the work on tensors: the rest reads the site's name."""
        if not is_dynamo_compiling():
            return Step.run(self, run, compiler)
        follow_side_effects()
        site = run.site
        if any(stage.needs_eager(site) for stage in self.stages):
            break_graph(f"{site.label} must run between graphs. Use fullgraph=False.")
        weight = self.weight_of(site)
        run.begin(weight if isinstance(weight, Share) else None, False)
        run.route_with(None)
        run.note(self.call)
        run.follow(self.left, keeps_local=weight is not None)
        self.left = run
        return run.release()

    def enter(self, run: Run) -> None:
        if self.left is not _NO_RUN:
            self._collect()
        Step.enter(self, run)

    def leave(self, run: Run) -> Any:
        if self.left is not _NO_RUN:
            self._collect()
        return Step.leave(self, run)

    def end_view(self, output: Any) -> Any:
        if self.left is not _NO_RUN:
            self._collect()
        return Step.end_view(self, output)

    def _collect(self) -> None:
        runs = []
        while self.left is not _NO_RUN:
            runs.append(self.left)
            self.left = self.left.before
        with unhooked():  # they ran before any checkpoint that is open now
            for run in runs[::-1]:
                run.follow(_NO_RUN, keeps_local=True)
                self._admit(run)

    def _route(self, run: Run, compiler: Compiler) -> None:
        site, frames = run.site, self.current.frames
        if compiler is None or works_in_place(site.module):
            run.route_with(None)
            run.note(self.call)
        elif private.saving_is_hooked():
            run.route_for_checkpoint(compiler, frames)
            run.note(self.call)
        else:
            with undivided():
                frames.call(compiler, site.kind, _whole_run, run, self.call, self._ready(run))

    def _evaluate(self, loss: LocalLoss, inputs: Inputs) -> Tensor:
        if self.compiler is None or self.log.repeated(loss.slot) is not None:
            return Step._evaluate(self, loss, inputs)
        value: Tensor = self.current.frames.call(self.compiler, loss.site.kind, _objective, *inputs)
        return value

    def _ready(self, run: Run) -> Term | None:
        """The term of a run that has yet to start, if the layer's graph can hold it too."""
        site, index = run.site, self.next_run(run.site)
        if self.weight_of(site) is None or site.joins(self.call):
            return None
        if self.call.missing(site.sources, index) is not None:
            return None
        if site.mask_is_optional and self.call.read(site.mask) is not None:
            return None  # the output's shape decides
        if site.sends_nothing:  # one graph would give zeros to what the loss does not reach
            return None
        if any(map(has_no_size, self.contents(site.objective)[1])):
            return None
        if self.is_stateful(site):  # buffers must be updated in the order in which the runs end
            waiting = any(
                self.is_stateful(each.site) and each.value is None for each in self.pending.values()
            )
            inner = set(site.module.modules()) - {site.module}
            if waiting or any(other.module in inner for other in self.sites):
                return None
        return term_of(site, self.call, self.current, None, None, index)


def _whole_run(run: Run, call: Call, ready: Term | None) -> None:
    """A module and its objective, as one graph."""
    run.route()
    run.note(call)
    # After a break, the graph would save its input, which the model may yet change in place.
    if ready is not None and run.local is not None and not run.was_eager:
        # An isolated block in float16 has to find its scale between the two.
        if run.site.reach == "isolated" and torch.float16 in (run.autocast, run.local.dtype):
            return
        run.evaluate(_objective, ready._replace(autocast=run.autocast))


@traced_or_eager
def _objective(found: Term, local: Tensor, layer_input: Tensor | None, unpack: Any) -> Tensor:
    term.prepare(found, local, layer_input, unpack)
    loss = term.evaluate(found, local, layer_input, unpack)
    keep_overwritten_inputs()
    if is_dynamo_compiling():
        follow_side_effects()
    return loss
