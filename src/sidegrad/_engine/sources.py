"""Where targets and masks come from."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sidegrad._protocol import Pick, check_pick, part_of
from sidegrad._text import describe


class Source:
    """The base of targets and masks. Define `value(call)`, which runs before the model.

    `call` has the attributes `args`, `kwargs` and `local_target`. With `Views`, there is one for
    each view.

    >>> class Doubled(Source):
    ...     def value(self, call):
    ...         return 2 * call.args[0]
    """

    layer: str | None = None  # set if `value` is the output of this module of the model
    models: Sequence[nn.Module] = ()  # that it runs; they follow the wrapper's device
    pick: Pick | None = None
    _number = -1
    _swaps_views = False
    _detaches = True
    _differs_by_run = True  # an objective that joins its runs then gets a value for each

    def bind(self, layer: str, model: nn.Module) -> "Source":
        """The source for that layer of `model`. Equal results are read once in a call."""
        return self

    def value(self, call: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define value(call).")

    def _fetch(self, call: Any) -> None:
        call.store(self, [self.value(call)])

    def _capture(self, call: Any, output: object) -> Any:
        """What it keeps of its `layer`'s output."""
        return call.captured(self, output)

    def _before_converting(self, convert: Callable[[Tensor], Tensor]) -> None:
        """The wrapper is about to convert or move its `models`."""

    def _check_meaning(self, call: Any, user: str) -> None:
        """That layer is about to use its value as a mask."""

    def _index(self, index: Any) -> int:
        """Which of its values is for that run of the selected layer."""
        return index.in_view  # type: ignore[no-any-return]

    def _serves_all(self, count: int) -> bool:
        return count == 1

    def _check_runs(self, user: str, runs: int) -> None:
        """The selected layer has run so often on one view."""

    def __str__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True, eq=False)
class LocalTarget(Source):
    """The call's `local_target`, or the part of it that an index, a key or a function chooses."""

    part: Pick | None = None
    _differs_by_run = False

    def __post_init__(self) -> None:
        check_pick(self.part, "The part of a LocalTarget")

    def value(self, call: Any) -> Any:
        try:
            return part_of(call.local_target, self.part)
        except (LookupError, TypeError, AttributeError) as error:
            raise TypeError(
                f"{call.user(self)} takes {self}, which is {describe(call.local_target)} "
                f"({error}). Pass a local_target that has this part."
            ) from error

    def __str__(self) -> str:
        return "local_target" if self.part is None else f"the part {self.part!r} of local_target"


def key_of(source: Source) -> int:
    """Its index in its wrapper. A compiled graph that read its `id` could not be reused."""
    return source._number if source._number >= 0 else id(source)


def numbered(source: Source, number: int) -> Source:
    """Built-in sources belong to one wrapper. A user's may be shared, so it keeps its `id`."""
    if type(source).__module__.startswith("sidegrad."):
        source = copy.copy(source)
        object.__setattr__(source, "_number", number)
    return source


Sources = Source | tuple[Any, ...] | None  # None stands for local_target


def each_of(sources: Sources) -> list[Source]:
    if isinstance(sources, tuple):
        return [source for part in sources for source in each_of(part)]
    return [] if sources is None else [sources]
