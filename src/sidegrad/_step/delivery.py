"""The two ways to train, each as a stage of a step.

What does not wait for backward is evaluated after the model's forward, outside any checkpoint in
it. An objective thus never disturbs a recomputation or the model's random numbers.
"""

from typing import Any

import torch
from torch import Tensor

from sidegrad._routes.site import Run
from sidegrad._step import injection
from sidegrad._step.circumstances import Circumstances
from sidegrad._step.scale import Scale, factor_of, seed
from sidegrad._step.step import Stage, Step
from sidegrad._step.term import Term
from sidegrad._step.ties import OTHER_WAY, Gate, tie, trigger
from sidegrad._text import describe
from sidegrad._torch import trees
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.precision import carriers


class Returned(Stage):
    """Returns the weighted sum of the local losses beside the output."""

    def after(self, step: Step, run: Run, term: Term | None) -> None:
        injection.save_as_token(run.local, run.layer_input)

    def finish(self, step: Step, output: Any) -> Any:
        losses = [*step.losses, *(term.weighted_loss() for term in step.terms)]
        # Where the task's loss will be, so that the two can be added.
        beside = [*carriers(trees.tensors(output)), *losses, *trees.tensors(output)]
        return output, total(losses, beside[0].device if beside else None)


class Injected(Stage):
    """Ties every term to the output, so that a `detach()` in the model cannot drop it.

    With `holds`, terms keep their tensors until the end, since another stage may claim them.
    """

    def __init__(self, scale: Scale | None, holds: bool) -> None:
        self.scale, self.holds = scale, holds
        self.factor: float | Tensor = 1.0
        self.circumstances, self.gate = Circumstances(), Gate()
        self.tokens: dict[Term, Tensor] = {}

    def needs_eager(self, name: str) -> str | None:
        return OTHER_WAY

    def after(self, step: Step, run: Run, term: Term | None) -> None:
        if term is not None:
            self.factor = factor_of(self.scale, term.label, run.picked)
        if term is None or run.site.reach == "isolated":
            injection.save_as_token(run.local, run.layer_input)
            return
        for tensor in run.sources:
            self.gate.watch(tensor, term.label)
        if not injection.can_wait(term):
            injection.save_as_token(run.local, run.layer_input)
            return
        self.tokens[term] = injection.token_of(term, self.factor, self.circumstances)
        if not self.holds:
            term.local = term.layer_input = None

    @uncompiled(OTHER_WAY)
    def finish(self, step: Step, output: Any) -> Any:
        tokens = []
        for term in step.terms:
            if term.joint is not None:
                term.joint.factor = self.factor
            if term in self.tokens and term.value is None:
                tokens.append(self.tokens[term])
                if term.sources:  # one may have run since
                    injection.note_inputs(tokens[-1])
                term.local = term.layer_input = None
            else:
                tokens.append(injection.token_in_forward(term, self.factor))
        if step.losses:
            loss = total(step.losses, step.losses[-1].device)
            tokens.append(trigger(loss, seed(loss, 1, self.factor)))
        return _tied(step, output, self.gate.bundle(tokens)) if tokens else output


class InjectedInOneGraph(Returned):
    """Injects within one compiled graph, whose compiler decides what to put off until backward."""

    def __init__(self, scale: Scale | None) -> None:
        self.scale = scale
        self.factor: float | Tensor = 1.0

    def after(self, step: Step, run: Run, term: Term | None) -> None:
        if term is not None:
            self.factor = factor_of(self.scale, term.label, run.picked)

    def finish(self, step: Step, output: Any) -> Any:
        if not step.terms and not step.losses:
            return output
        output, loss = super().finish(step, output)
        return _tied(step, output, trigger(loss, seed(loss, 1, self.factor)))


def total(losses: list[Tensor], device: torch.device | None) -> Tensor:
    if not losses:
        return torch.zeros((), device=device)
    return torch.stack(
        [loss if loss.device == device else loss.to(device) for loss in losses]
    ).sum()


def _tied(step: Step, output: Any, token: Tensor) -> Any:
    """Make a backward through any tensor in `output` run the token's node."""
    found = carriers(trees.tensors(output))
    if not found and step.objectives:
        layer = step.sites[next(iter(step.objectives))].label
        raise TypeError(
            "Expected a floating-point tensor in the model's output to carry the gradient of "
            f"{layer}, found {describe(output)}. {OTHER_WAY}"
        )
    return trees.replaced(output, found, [tie(tensor, token) for tensor in found])
