"""`Views`: several inputs for one call."""

from typing import Any

from torch import Tensor

from sidegrad._text import describe


class Views:
    """An argument of the wrapper that makes one call run the model on each view in turn.

    The other arguments stay as they are, and the call returns a tuple of the outputs. Views may
    differ in size, but not in their number of samples. Another argument, or `local_target`, may
    be `Views` too.

    >>> import torch, sidegrad as sg
    >>> net = sg.attach(torch.nn.Conv2d(3, 4, 3), sg.objectives.NTXent())
    >>> large, small = net(Views(torch.ones(2, 3, 9, 9), torch.ones(2, 3, 5, 5)))
    >>> small.shape
    torch.Size([2, 4, 3, 3])
    """

    def __init__(self, *views: Any) -> None:
        if not views:
            raise ValueError("Expected at least one view, found none. Write sg.Views(a, b).")
        if len(views) == 1 and isinstance(views[0], list | tuple):
            raise TypeError(
                f"Expected each view as an argument, found {describe(views[0])}. Write "
                "sg.Views(*views)."
            )
        self.views = views


def count_views(arguments: list[Any], batch_is_first: bool) -> int | None:
    """None if none of `arguments` is `Views`."""
    found = [argument.views for argument in arguments if isinstance(argument, Views)]
    for views in found:
        if len(views) != len(found[0]):
            raise ValueError(
                f"Expected equally many views in each argument, found {len(found[0])} and "
                f"{len(views)}. Pass an argument that all views share without Views."
            )
        sizes = [view.shape[0] for view in views if isinstance(view, Tensor) and view.ndim > 1]
        if batch_is_first and any(size != sizes[0] for size in sizes):
            raise ValueError(
                f"Expected views of the same samples, found the batch sizes {sizes}. For batches "
                "of different samples, call the net once for each with return_local_loss=True."
            )
    return len(found[0]) if found else None


def of_view(argument: Any, view: int) -> Any:
    return argument.views[view] if isinstance(argument, Views) else argument
