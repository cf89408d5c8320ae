"""An eager step that calls compiled modules, for when the step cannot be one compiled graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sidegrad._compiled.frames import Frames, resumed, undivided, works_in_place
from sidegrad._compiled.overwriting import keep_overwritten_inputs
from sidegrad._compiled.tracing import follow_side_effects
from sidegrad._engine import term
from sidegrad._engine.call import Call, Compile
from sidegrad._engine.local_loss import LocalLoss, Occasion, term_of
from sidegrad._engine.run import Run
from sidegrad._engine.share import Weight
from sidegrad._engine.site import Site
from sidegrad._engine.step import Backlog, Step
from sidegrad._engine.term import Term
from sidegrad._torch import private
from sidegrad._torch.compiling import (
    Compiler,
    break_graph,
    entry_point,
    set_compiler,
    traced_or_eager,
)
from sidegrad._torch.sizing import has_no_size


def run_in_part(step: Step, site: Site, args: tuple[object, ...], kwargs: dict[str, Any]) -> Any:
    """While torch traces a part: only the work on tensors, since the rest reads the site's name."""
    follow_side_effects()
    if any(stage.needs_eager(site) for stage in step.stages):
        break_graph(f"{site.label} must run between graphs. Use fullgraph=False.")
    run, weight = Run(site, args, kwargs), step.weight_of(site)
    run.call_module()
    run.note(step.call, weight)
    if weight is None:
        run.drop_local()
    step.left = Backlog(run, step.left)
    return run.release()


def run_compiled(step: Step, run: Run, compiler: Compiler, frames: Frames) -> Any:
    """In an eager call under a compiler: one graph for the module, and its objective if it can."""
    site, weight, value = run.site, step.weight_of(run.site), None
    step.enter(run)
    if works_in_place(site.module) or private.saving_is_hooked():
        call_as_in_checkpoint(run, compiler, frames)
        run.note(step.call, weight)
    else:
        with undivided():
            inputs = run, step.call, weight, _ready(step, site)
            value = frames.call(compiler, site.kind, _whole_run, *inputs)
    return step.leave(run, weight, value)


def call_as_in_checkpoint(run: Run, compiler: Compiler, frames: Frames) -> None:
    """Run it as a checkpoint's recomputation will, which has no step and no feedback rule."""
    if run.site.rule is not None or works_in_place(run.site.module):
        run.call_module()
    else:
        with undivided():
            frames.call(compiler, run.site.kind, _module_alone, run, run.args, run.kwargs)


def evaluate(compile: Compile, loss: LocalLoss) -> Tensor:
    inputs = loss.prepared(), loss.local, loss.layer_input, loss.unpack
    value: Tensor = compile(loss.site.kind, _objective, *inputs)
    return value


def _ready(step: Step, site: Site) -> Term | None:
    """The term of a run that has yet to start, if the layer's graph can hold it too."""
    call, index = step.call, step.next_run(site)
    if step.weight_of(site) is None or site.joins(call.view is not None):
        return None
    if call.missing(site.sources, index) is not None:
        return None
    if site.inputs.mask_is_optional and call.read(site.inputs.mask) is not None:
        return None  # the output's shape decides
    if site.needs.sends_nothing:  # one graph would give zeros to what the loss does not reach
        return None
    plan = step.plan_of(site)
    if any(map(has_no_size, plan.tensors)):
        return None
    if plan.has_state:  # buffers must be updated in the order in which the runs end
        waits = any(each.plan.has_state and each.value is None for each in step.pending.values())
        inner = set(site.module.modules()) - {site.module}
        if waits or any(other.module in inner for other in step.sites):
            return None
    occasion = Occasion(call, index, (0, site.name), step.options.current, None)
    return term_of(site, plan.traits, occasion, None)


def _whole_run(run: Run, call: Call, weight: Weight | None, ready: Term | None) -> Tensor | None:
    was_traced = _call_module(run)
    run.note(call, weight)
    # After a break, the graph would save its input, which the model may yet change in place.
    if ready is None or run.local is None or not was_traced:
        return None
    # An isolated block in float16 has to find its scale between the two.
    if run.site.reach == "isolated" and torch.float16 in (run.autocast, run.local.dtype):
        return None
    local = run.for_objective().clone()  # the objective may work in place
    return _objective(ready._replace(autocast=run.autocast), local, run.layer_input, run.unpack)


def _module_alone(run: Run, *tensors_at_hand: object) -> None:
    _call_module(run)


@entry_point
def _call_module(run: Run) -> bool:
    """Returns whether it was traced. If no one graph can hold it, only the forward is compiled."""
    if is_dynamo_compiling():
        run.call_module()
        return True
    compiler = set_compiler(None)
    try:
        run.call_module(caller=partial(_call_under, compiler))
    finally:
        set_compiler(compiler)
    return False


def _call_under(compiler: Compiler, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    return resumed(compiler, forward, *args, **kwargs)


@traced_or_eager
def _objective(
    found: Term, local: Tensor, layer_input: Tensor | None, unpack: term.Unpack
) -> Tensor:
    term.prepare(found, local, layer_input, unpack)
    loss = term.evaluate(found, local, layer_input, unpack)
    keep_overwritten_inputs()
    if is_dynamo_compiling():
        follow_side_effects()
    return loss
