"""The only stage of `net.predict`."""

from typing import Any

from sidegrad._routes.site import Run
from sidegrad._step.step import Stage, Step
from sidegrad._step.supply import Call, Sourcing
from sidegrad._step.term import Term


class Predictions(Stage):
    """Asks each objective as soon as its layer has run, so that no output is kept."""

    def __init__(self, sourcing: Sourcing, call: Call) -> None:
        self.sourcing, self.values = sourcing, sourcing.at_hand(call)
        self.found: dict[str | None, Any] = {}

    def after(self, step: Step, run: Run, term: Term | None) -> None:
        if term is not None:
            mask = self.sourcing.aim(term.name, self.values, None)[1].get("mask")
            self.found[term.name] = step.terms.pop().predict(mask)

    def finish(self, step: Step, output: Any) -> Any:
        return self.found | {None: output}
