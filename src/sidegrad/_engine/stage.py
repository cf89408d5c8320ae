"""Stages: callbacks that add a feature to a step, such as isolation or the audit."""

from contextlib import AbstractContextManager
from typing import Any

from sidegrad._engine.local_loss import LocalLoss
from sidegrad._engine.run import Run
from sidegrad._engine.site import Site


class Stage:
    """`before` and `after` are called in the stages' order, and the other methods in reverse."""

    sees_all = False  # whether it also needs the runs of layers that would do nothing

    def needs_eager(self, site: Site) -> bool:
        """Whether it must see this site's runs from outside any compiled part of the model."""
        return True

    def around(self) -> AbstractContextManager[Any] | None:
        """A context for the model's forward."""
        return None

    def aside(self) -> AbstractContextManager[Any] | None:
        """A context within that one, for the engine's own work after a module has run."""
        return None

    def before(self, step: Any, run: Run) -> None:
        """A selected module is about to run. A stage may replace its arguments."""

    def after(self, step: Any, run: Run, loss: LocalLoss | None) -> None:
        """The module has run, and may have a pending `loss`. A stage may replace its output."""

    def end_view(self, step: Any, output: object) -> Any:
        """The model has returned `output` for one view. Returns what takes its place."""
        return output

    def finish(self, step: Any) -> None:
        """The model has run on all views."""
