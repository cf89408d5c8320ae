"""`Views`: several inputs for one call."""

from typing import Any

from torch import Tensor

from sidegrad._text import describe


class Views(tuple[Any, ...]):
    """An argument of the wrapper that makes one call run the model on each view in turn.

    The other arguments stay as they are, and the call returns a tuple of the outputs. Views may
    differ in size, and in their number of samples unless an objective pairs those. Another
    argument, or `local_target`, may be `Views` too.

    >>> import torch, sidegrad as sg
    >>> net = sg.attach(torch.nn.Conv2d(3, 4, 3), sg.objectives.NTXent())
    >>> large, small = net(Views(torch.ones(2, 3, 9, 9), torch.ones(2, 3, 5, 5)))
    >>> small.shape
    torch.Size([2, 4, 3, 3])
    """

    # DDP and FSDP move and cast the items of a named tuple, and rebuild it by its own type.
    __slots__ = ()
    _fields = ()

    def _asdict(self) -> dict[str, Any]:
        return {str(i): view for i, view in enumerate(self)}

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.views

    @property
    def views(self) -> tuple[Any, ...]:
        return tuple(self)

    def __new__(cls, *views: object) -> "Views":
        if not views:
            raise ValueError("Expected at least one view, found none. Write sg.Views(a, b).")
        if len(views) == 1 and isinstance(views[0], list | tuple):
            raise TypeError(
                f"Expected each view as an argument, found {describe(views[0])}. Write "
                "sg.Views(*views)."
            )
        return tuple.__new__(cls, views)


def count_views(arguments: list[Any]) -> int | None:
    """None if none of `arguments` is `Views`."""
    counts = [len(argument.views) for argument in arguments if isinstance(argument, Views)]
    for count in counts:
        if count != counts[0]:
            raise ValueError(
                f"Expected equally many views in each argument, found {counts[0]} and {count}. "
                "Pass an argument that all views share without Views."
            )
    return counts[0] if counts else None


def unequal_sizes(arguments: list[Any]) -> list[int] | None:
    """The batch sizes of the first of `arguments` whose views differ in that."""
    for argument in arguments:
        if isinstance(argument, Views):
            sizes = [v.shape[0] for v in argument.views if isinstance(v, Tensor) and v.ndim > 1]
            if any(size != sizes[0] for size in sizes):
                return sizes
    return None


def of_view(argument: object, view: int) -> Any:
    return argument.views[view] if isinstance(argument, Views) else argument
