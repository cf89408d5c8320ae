"""The work on tensors in a step. Where no one graph holds the step, each part gets its own."""

from typing import Any

import torch
from torch import Tensor

from sidegrad._engine import share, term
from sidegrad._engine.run import Run
from sidegrad._engine.sources import Call
from sidegrad._engine.term import Term
from sidegrad._torch.compiling import traced_or_eager
from sidegrad._torch.overwriting import keep_overwritten_inputs
from sidegrad._torch.precision import autocast_dtype


def note(run: Run, call: Call) -> None:
    """What follows a module's run at once, and in the same graph."""
    run.had_grad = torch.is_grad_enabled()
    if run.site.feeds:
        run.captured = [call.captured(source, run.output) for source in run.site.feeds]
    if run.local is not None:
        run.autocast = autocast_dtype(run.local)
        run.is_cut_off = not run.local.requires_grad and run.picked.requires_grad
        if run.share is not None:
            share.join(run)


def whole_run(run: Run, call: Call, ready: Term | None) -> None:
    """A module and its objective, as one graph."""
    run.route()
    note(run, call)
    # After a break, the graph would save its input, which the model may yet change in place.
    if ready is not None and run.local is not None and not run.was_eager:
        # An isolated block in float16 has to find its scale between the two.
        if run.site.reach == "isolated" and torch.float16 in (run.autocast, run.local.dtype):
            return
        local = run.for_objective().clone()  # it may work in place
        run.loss = objective(
            ready._replace(autocast=run.autocast), local, run.layer_input, run.unpack
        )


@traced_or_eager
def objective(found: Term, local: Tensor, layer_input: Tensor | None, unpack: Any) -> Tensor:
    term.prepare(found, local, layer_input, unpack)
    loss = term.evaluate(found, local, layer_input, unpack)
    keep_overwritten_inputs()
    return loss
