"""Train some isolated blocks, on the fixed features of those before them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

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
from sidegrad._isolation.options import Isolated
from sidegrad._text import label
from sidegrad._torch.compiling import never_compiled
from sidegrad._torch.extra_passes import buffers_kept
from sidegrad._torch.trial import trial


class Greedy(NamedTuple):
    """The blocks that train, within the order in which the selected modules run."""

    start: str | None  # the cut before which nothing trains
    end: str
    running: set[str]  # the selected modules between those
    trained: set[str]  # those of them whose objectives are evaluated


def greedy_for(names: Sequence[str], order: Sequence[str], cuts: Mapping[str, Isolated]) -> Greedy:
    """`names` end the blocks to train. Their windows may reach into earlier ones."""
    for name in names:
        _refuse_repeated(name, order)
    ends = [i for i, name in enumerate(order) if name in cuts]
    chosen = sorted(ends.index(order.index(name)) for name in names)
    if chosen != list(range(chosen[0], chosen[-1] + 1)):
        raise ValueError(
            f"train_only needs blocks that follow each other, found {list(names)}. Select those "
            "between them too, or set their weights to 0 and leave out train_only."
        )

    def beginning(block: int) -> int:
        return ends[block - 1] + 1 if block > 0 else 0

    first = beginning(min(k + 1 - cuts[order[ends[k]]].window for k in chosen))
    start, last = order[first - 1] if first else None, ends[chosen[-1]]
    if start is not None:
        _refuse_repeated(start, order)
    running = set(order[first : last + 1])
    if shared := running.intersection(order[:first]):
        raise RuntimeError(
            f"{label(min(shared))} runs in the block of {label(order[last])} and before it, so "
            "train_only cannot tell its runs apart. Select a parent module that runs in only one "
            "block."
        )
    return Greedy(start, order[last], running, set(order[beginning(chosen[0]) : last + 1]))


def _refuse_repeated(name: str, order: Sequence[str]) -> None:
    if order.count(name) != 1:
        raise RuntimeError(
            f"train_only needs {label(name)} to be called once, found {order.count(name)} calls. "
            "Isolate a parent module that runs once."
        )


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
