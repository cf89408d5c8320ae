"""What the objectives that compare the views of a sample share."""

from typing import Any

from torch import Tensor

from sidegrad import _checks
from sidegrad._layout import samples_of
from sidegrad._runs import ByRun, of_run
from sidegrad._text import describe
from sidegrad.heads._calling import Head, through_head


class HasViews:
    """With `views=None` the runs of the layer are the views, and a single run holds two."""

    views: int | None
    joins_views = False

    @property
    def joins_runs(self) -> bool:
        return self.views is None

    splits_single_run = joins_runs

    def _set_views(self, views: int | None) -> None:
        self.views = None if views is None else _checks.count(views, "views", least=2)

    def _count_views(self, runs: list[Tensor]) -> int:
        sizes = [samples_of(run) for run in runs]
        if any(size != sizes[0] for size in sizes):
            raise ValueError(
                f"Expected each run of the layer to be a view of the same samples, found the batch "
                f"sizes {sizes}. If each run holds its own views, stacked, pass views=2. For "
                "batches of different samples, use an objective that does not pair them."
            )
        if len(runs) > 1:
            return len(runs)
        if sizes[0] % (views := self.views or 2):
            raise ValueError(
                f"Expected {views} views of each sample, found a batch of {sizes[0]}. Call "
                "net(sg.Views(first, second)), or net(torch.cat([first, second]))."
            )
        return views


def runs_in(output: Any) -> list[Tensor]:
    """By hand, an objective may also be given one tensor, or a plain tuple."""
    runs = list(output) if isinstance(output, tuple | list) else [output]
    if not runs or not all(isinstance(run, Tensor) for run in runs):
        raise TypeError(
            f"Expected one tensor from each run of the layer, found {describe(runs and runs[0])}. "
            "Choose it with a single pick, as in pick=0."
        )
    return runs


def through_head_by_run(head: Head, runs: list[Tensor], mask: Any) -> list[Any]:
    """The rows and the valid samples of each run. BatchNorm thus keeps its statistics apart."""
    masks = ByRun(mask) if isinstance(mask, tuple) and len(runs) > 1 else mask
    return [through_head(head, run, of_run(masks, k)) for k, run in enumerate(runs)]
