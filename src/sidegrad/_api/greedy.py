"""Train one isolated block, on the fixed features of those before it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from sidegrad._api.shortening import stop
from sidegrad._api.stages import Predictions
from sidegrad._engine.call import Call
from sidegrad._engine.current import Current, Serving
from sidegrad._engine.local_loss import LocalLoss
from sidegrad._engine.run import Run
from sidegrad._engine.site import Site
from sidegrad._engine.step import Step
from sidegrad._text import label
from sidegrad._torch.compiling import never_compiled
from sidegrad._torch.extra_passes import buffers_kept
from sidegrad._torch.trial import trial


class Greedy:
    """Which selected modules are in the block. One trial call shows that."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.start: str | None = None  # the cut at which the block starts
        self.skipped: set[str] | None = None

    def stage(
        self, model: nn.Module, sites: Sequence[Site], current: Current, call: Call
    ) -> "GreedyStage":
        if self.skipped is None:
            order = order_of_runs(model, sites, current, call)
            names = [site.name for site in order]
            earlier = order[: names.index(self.name)] if self.name in names else []
            cuts = [site.name for site in earlier if site.reach == "isolated"]
            for name in (self.name, *cuts[-1:]):
                if names.count(name) != 1:
                    raise RuntimeError(
                        f"train_only needs {label(name)} to be called once, found "
                        f"{names.count(name)} calls. Isolate a parent module that runs once."
                    )
            self.start = cuts[-1] if cuts else None
            inside = names[names.index(cuts[-1]) + 1 if cuts else 0 : len(earlier) + 1]
            self.skipped = {site.name for site in sites} - set(inside)
            for name in set(inside).intersection(names[: len(earlier) + 1 - len(inside)]):
                raise RuntimeError(
                    f"{label(name)} runs in the block of {label(self.name)} and before it, so "
                    "train_only cannot tell its runs apart. Select a parent module that runs in "
                    "only one block."
                )
        return GreedyStage(model, self.start, self.name)


class GreedyStage(Predictions):
    def __init__(self, model: nn.Module, start: str | None, name: str) -> None:
        super().__init__()
        self.model, self.start, self.name = model, start, name

    @contextmanager
    def around(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.enter_context(never_compiled())
            undo.enter_context(self.model.get_submodule(self.name).register_forward_hook(stop))
            if self.start is not None:
                frozen = undo.enter_context(ExitStack())
                frozen.enter_context(torch.no_grad())
                for module in (module for module in self.model.modules() if module.training):
                    module.training = False
                    frozen.callback(setattr, module, "training", True)
                start = self.model.get_submodule(self.start)
                undo.enter_context(start.register_forward_hook(lambda *_: frozen.close()))
            yield

    def after(self, step: Step, run: Run, loss: LocalLoss | None) -> None:
        head = run.site.objective
        if run.site.name == self.name:
            with (
                torch.no_grad(),
                buffers_kept(head) if isinstance(head, nn.Module) else nullcontext(),
            ):
                super().after(step, run, loss)
        run.site.state.untracked.discard("predict")

    def end_view(self, step: Step, output: Any) -> Any:
        return self.found.pop(self.name, output)


def order_of_runs(
    model: nn.Module, sites: Sequence[Site], current: Current, call: Call
) -> list[Site]:
    """The sites, as their runs end in a trial on the first view."""
    call = call.split(batch_is_first=False)[0]
    order: list[Site] = []
    with ExitStack() as undo:
        args, kwargs = undo.enter_context(trial([model], (call.args, call.kwargs)))
        for site in sites:
            hook = partial(lambda site, *_: order.append(site), site)
            undo.enter_context(site.module.register_forward_hook(hook))
        with torch.no_grad(), Serving(current, None):
            model(*args, **kwargs)
    return order
