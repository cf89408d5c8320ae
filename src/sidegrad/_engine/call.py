"""The arguments of one run of the model, and what the sources of targets have given for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from sidegrad._engine.sources import Source, Sources, key_of
from sidegrad._engine.views import Views, count_views, of_view, unequal_sizes
from sidegrad._protocol import Reader, part_of
from sidegrad._text import describe
from sidegrad._torch.private import copy_on_write, version
from sidegrad._torch.trees import map_tensors, tensors


class RunIndex(NamedTuple):
    """How often a layer has run before."""

    in_view: int = 0
    in_call: int = 0


FIRST = RunIndex()
# `compile(kind, function, *args)` runs a function under the compiler around the wrapper.
Compile = Callable[..., Any]


class Call:
    """A call with `Views` is split into one of these for each view. They share their sources."""

    view: int | None = None
    unequal_sizes: list[int] | None = None  # of the views' batches
    has_targets_by_view = False
    tracks = False  # whether the axes are being tracked

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        local_target: Any,
        withheld: Mapping[str, Any] | None = None,
        portions: Mapping[str, Any] | None = None,
    ) -> None:
        self.args, self.kwargs, self.local_target = args, kwargs, local_target
        self.withheld: Mapping[str, Any] = withheld or {}  # for the sources, and not the model
        self.portions = portions
        self.wanted: dict[int, tuple[Source, str]] = {}  # by key, each with a layer that takes it
        # By key and view, a value for each run of the source.
        self.values: dict[tuple[int, int | None], Any] = {}
        self.outputs: dict[int, list[Any]] = {}  # of layers, for the teachers that they feed
        self.reused: list[int] = []  # the keys of layers whose first run was used for a later one
        self.completed: list[int | None] = []  # the views for which the model has returned
        self.readings: dict[object, tuple[Tensor, Any]] = {}  # each with the target that was read

    def split(self, batch_is_first: bool = True) -> list["Call"]:
        arguments = [*self.args, *self.kwargs.values(), self.local_target]
        if (count := count_views(arguments)) is None:
            return [self]
        calls = []
        for view in range(count):
            args = tuple([of_view(value, view) for value in self.args])
            kwargs = {name: of_view(value, view) for name, value in self.kwargs.items()}
            call = Call(
                args, kwargs, of_view(self.local_target, view), self.withheld, self.portions
            )
            call.view, call.wanted, call.values = view, self.wanted, self.values
            call.completed = self.completed
            call.unequal_sizes = unequal_sizes(arguments) if batch_is_first else None
            call.has_targets_by_view = isinstance(self.local_target, Views)
            calls.append(call)
        return calls

    def open_inputs(self) -> list[Tensor]:
        """The arguments through which a gradient can leave the model."""
        given = tensors((self.args, self.kwargs) if self.kwargs else self.args)
        return [tensor for tensor in given if tensor.requires_grad]

    def want(self, sources: Sequence[Source], user: str) -> None:
        for source in sources:
            self.wanted.setdefault(key_of(source), (source, user))

    def user(self, source: Source) -> str:
        return self.wanted[key_of(source)][1] if key_of(source) in self.wanted else "A layer"

    def fetch(self, compile: Compile | None) -> None:
        """Read the wanted sources that are known before the model runs."""
        for key, (source, _) in list(self.wanted.items()):
            if source.layer is None and (key, self.view) not in self.values:
                if compile is not None and source.models:
                    compile(key, _fetch, source, self, source.models)
                else:
                    source._fetch(self)

    def fetch_at_hand(self, sources: Sequence[Source]) -> None:
        """Read those that need no model to run, where this call has them."""
        for source in sources:
            if source.layer is None and not source.models:
                try:
                    source._fetch(self)
                except TypeError:
                    continue

    def store(self, source: Source, runs: object) -> None:
        """Add a value for each of these runs of `source`."""
        if (place := (key_of(source), self.view)) in self.values:
            self.values[place].extend(runs)
        else:
            self.values[place] = runs

    def receive(self, sources: Sequence[Source], values: Sequence[object]) -> None:
        """Take what a layer's run has given."""
        for source, value in zip(sources, values, strict=True):
            if key_of(source) in self.wanted and source.models:
                self.outputs.setdefault(key_of(source), []).append(value)
            elif key_of(source) in self.wanted:
                self.store(source, [value])

    def run_teachers(self) -> None:
        """Those that take a layer's output. Within the forward, they could upset a checkpoint."""
        for key in list(self.outputs):
            if key in self.outputs:  # one forward gives several
                self.wanted[key][0]._fetch(self)

    def complete(self) -> None:
        self.run_teachers()
        self.completed.append(self.view)

    def runs_of(self, source: Source) -> Any:
        return self.values.get((key_of(source), self._view_of(source)), ())

    def _view_of(self, source: Source) -> int | None:
        return 1 - self.view if source._swaps_views and self.view is not None else self.view

    def missing(self, sources: Sequence[Source], index: RunIndex = FIRST) -> Source | None:
        """A source with no value for that run yet. A single value is for all runs, if final."""
        for source in sources:
            count = len(self.runs_of(source))
            is_complete = self._view_of(source) in self.completed
            is_final = source.layer is None or is_complete or key_of(source) in self.reused
            if source._index(index) >= count and not (is_final and source._serves_all(count)):
                return source
        return None

    def reuse(self, sources: Sequence[Source], index: RunIndex) -> None:
        """Use a layer's only run so far for a later run too. It is checked at the end."""
        for source in sources:
            is_waiting = self.missing([source], index) is not None
            if is_waiting and source.layer is not None and len(self.runs_of(source)) == 1:
                self.reused.append(key_of(source))

    def read(self, sources: Sources, index: RunIndex = FIRST) -> Any:
        """A source that has given nothing for that run reads as None."""
        if sources is None:
            return self.local_target
        if isinstance(sources, tuple):
            return tuple([self.read(part, index) for part in sources])
        runs, number = self.runs_of(sources), sources._index(index)
        if number < len(runs):
            return runs[number]
        return runs[0] if sources._serves_all(len(runs)) else None

    def reading(self, reader: Reader, target: Tensor) -> Any:
        """What `reader` gives, which terms share, so that labels are converted and counted once."""
        key = reader, id(target), version(target)
        found = self.readings.get(key)
        if found is None:
            found = self.readings[key] = target, reader.read(target)
        return found[1]

    def captured(self, source: Source, output: object) -> Any:
        """A copy of the picked part of `output`, which no later in-place op can change."""
        try:
            picked = part_of(output, source.pick)
        except (LookupError, TypeError, AttributeError) as error:
            raise TypeError(
                f"{self.user(source)} takes its target from {source}, which is "
                f"{describe(output)}. On that, pick={source.pick!r} failed ({error}). Change the "
                "source's pick=, or remove it."
            ) from error
        return map_tensors(_private_copy if source._detaches else copy_on_write, picked)


def _fetch(source: Source, call: Call, *tensors_at_hand: object) -> None:
    source._fetch(call)


def _private_copy(tensor: Tensor) -> Tensor:
    return copy_on_write(tensor.detach())
