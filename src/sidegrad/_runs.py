"""What an objective gets when it is evaluated once for all runs of its layer."""

from collections.abc import Callable
from typing import Any


class ByRun(tuple[Any, ...]):
    """An item for each run. Its type tells it from a tuple of the user's."""

    __slots__ = ()


class ByView(ByRun):
    """The same, in a call with `Views`."""

    __slots__ = ()


def of_run(value: object, run: int) -> Any:
    """That run's part of a target, a mask or a `layer_input`."""
    if isinstance(value, ByRun):
        return value[run]
    return tuple([of_run(part, run) for part in value]) if type(value) is tuple else value


def for_each_run(function: Callable[[Any], Any], value: object) -> Any:
    if isinstance(value, ByRun):
        return type(value)([function(item) for item in value])
    return function(value)


def joins(objective: object, in_views: bool) -> bool:
    """Whether `objective` takes all runs of its layer at once."""
    if getattr(objective, "joins_runs", False):
        return True
    return in_views and bool(getattr(objective, "joins_views", False))
