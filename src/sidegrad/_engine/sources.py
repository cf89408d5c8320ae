"""Where targets and masks come from, and the call that they are read from."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sidegrad._protocol import Pick, check_pick, part_of
from sidegrad._text import describe
from sidegrad._torch.compiling import Compiler, Frames
from sidegrad._torch.private import copy_on_write
from sidegrad._torch.trees import map_tensors, tensors


class Source:
    """The base of targets and masks. Define `value(call)`, which runs once, before the model.

    `call` has the attributes `args`, `kwargs` and `local_target`.

    >>> class Doubled(Source):
    ...     def value(self, call):
    ...         return 2 * call.args[0]
    """

    layer: str | None = None  # set if `value` is the output of this module of the model
    models: Sequence[nn.Module] = ()  # that it runs; they follow the wrapper's device
    pick: Pick | None = None
    _number = -1

    def bind(self, layer: str, model: nn.Module) -> "Source":
        """The source for that layer of `model`. Equal results are read once in a call."""
        return self

    def value(self, call: "Call") -> Any:
        raise NotImplementedError(f"{type(self).__name__} must define value(call).")

    def __str__(self) -> str:
        return type(self).__name__


@dataclass(frozen=True, eq=False)
class LocalTarget(Source):
    """The call's `local_target`, or the part of it that an index, a key or a function chooses."""

    part: Pick | None = None

    def __post_init__(self) -> None:
        check_pick(self.part, "The part of a LocalTarget")

    def value(self, call: "Call") -> Any:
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
    """Its number in its wrapper. A compiled graph that read its `id` would serve no other."""
    return source._number if source._number >= 0 else id(source)


def numbered(source: Source, number: int) -> Source:
    """Ours are made for one wrapper. One of the user's may serve several, and keeps its `id`."""
    if type(source).__module__.startswith("sidegrad."):
        source = copy.copy(source)
        object.__setattr__(source, "_number", number)
    return source


Sources = Source | tuple[Any, ...] | None  # None stands for local_target


def each_of(sources: Sources) -> list[Source]:
    if isinstance(sources, tuple):
        return [source for part in sources for source in each_of(part)]
    return [] if sources is None else [sources]


class Call:
    """The arguments of one call of the wrapper, and what its sources have given."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        local_target: Any,
        withheld: Any = None,
        portions: Mapping[str, Any] | None = None,
    ) -> None:
        self.portions = portions
        self.args, self.kwargs, self.local_target = args, kwargs, local_target
        self.withheld: Mapping[str, Any] = withheld or {}  # for the sources, and not the model
        self.tracks = False  # whether the axes are being tracked
        self.wanted: dict[int, tuple[Source, str]] = {}  # by key, each with a layer that takes it
        self.values: dict[int, Any] = {}

    def requires_grad(self) -> bool:
        """Whether a gradient can leave the model through one of its arguments."""
        given = tensors((self.args, self.kwargs) if self.kwargs else self.args)
        return any(tensor.requires_grad for tensor in given)

    def want(self, sources: Sequence[Source], user: str) -> None:
        for source in sources:
            self.wanted.setdefault(key_of(source), (source, user))

    def fetch(self, compiler: Compiler, frames: Frames) -> None:
        """Read the wanted sources that are known before the model runs."""
        for key, (source, _) in list(self.wanted.items()):
            if source.layer is None and key not in self.values:
                if compiler is not None and source.models:
                    self.values[key] = frames.call(
                        compiler, key, _value, source, self, source.models
                    )
                else:
                    self.values[key] = source.value(self)

    def receive(self, sources: Sequence[Source], values: Sequence[Any]) -> None:
        """Take what a layer's run has given."""
        for source, value in zip(sources, values, strict=True):
            if key_of(source) in self.values and key_of(source) in self.wanted:
                raise RuntimeError(
                    f"{self.user(source)} takes its target from {source}, which ran twice in this "
                    "call. Name a module that runs once, such as one around it."
                )
            if key_of(source) in self.wanted:
                self.values[key_of(source)] = value

    def fetch_at_hand(self, sources: Sequence[Source]) -> None:
        """Read those that need no model to run, where this call has them."""
        for source in sources:
            if source.layer is None and not source.models:
                try:
                    self.values[key_of(source)] = source.value(self)
                except TypeError:
                    continue

    def user(self, source: Source) -> str:
        return self.wanted[key_of(source)][1] if key_of(source) in self.wanted else "A layer"

    def missing(self, sources: Sequence[Source]) -> Source | None:
        for source in sources:
            if key_of(source) not in self.values:
                return source
        return None

    def read(self, sources: Sources) -> Any:
        """A source that has given nothing reads as None."""
        if isinstance(sources, tuple):
            return tuple([self.read(part) for part in sources])
        return self.local_target if sources is None else self.values.get(key_of(sources))

    def captured(self, source: Source, output: Any) -> Any:
        """A copy of the picked part of `output`, which no later in-place op can change."""
        try:
            picked = part_of(output, source.pick)
        except (LookupError, TypeError, AttributeError) as error:
            raise TypeError(
                f"{self.user(source)} takes its target from {source}, which is {describe(output)}. "
                f"On that, pick={source.pick!r} failed ({error}). Give a pick that fits, or none."
            ) from error
        return map_tensors(_private_copy, picked)


def _value(source: Source, call: Call, *tensors_at_hand: Any) -> Any:
    return source.value(call)


def _private_copy(tensor: Tensor) -> Tensor:
    return copy_on_write(tensor.detach())
