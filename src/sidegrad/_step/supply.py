"""Give each term its target and its mask."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from sidegrad._protocol import Pick, part_of
from sidegrad._routes.site import Run
from sidegrad._step.step import Stage, Step
from sidegrad._step.term import Term
from sidegrad._text import describe, label
from sidegrad._torch import trees
from sidegrad._torch.private import copy_on_write

Spec = int | tuple[Any, ...] | None  # the number of a source, or a tuple of specs


@dataclass
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    local_target: Any
    lock: Any  # of the wrapper
    portions: Mapping[str, Any] | None = None
    scale: Any = None


class Source:
    """Where a target comes from. It is known before the model runs, or is a layer's output."""

    _layer: str | None = None  # the model's layer whose output it is
    _model: nn.Module | None = None  # another model, which follows the wrapper's device
    _in_predict = False  # whether `predict` looks for it, as a mask
    pick: Pick | None = None

    def _bound(self, name: str, model: nn.Module) -> "Source":
        """The source for the layer `name` of `model`. Equal results are fetched once."""
        return self

    def _fetch(self, call: Call, group: Sequence[tuple[Any, str]]) -> list[Any]:
        """The values of all sources of this class, each given with a layer that needs it."""
        return [source._value(call, user) for source, user in group]

    def _value(self, call: Call, user: str) -> Any:
        raise NotImplementedError

    def _captured(self, output: Any, user: str) -> Any:
        """A copy of the picked part of `output`, which no later in-place op can change."""
        try:
            picked = part_of(output, self.pick)
        except (LookupError, TypeError, AttributeError) as error:
            raise TypeError(
                f"{user} takes its target from {self}, which is {describe(output)}. On that, "
                f"pick={self.pick!r} failed ({error}). Give a pick that fits, or none."
            ) from error
        return trees.map_tensors(_private_copy, picked)


@dataclass(frozen=True, eq=False)
class Part(Source):
    """A part of `local_target`."""

    part: Pick
    _in_predict = True

    def _value(self, call: Call, user: str) -> Any:
        try:
            return part_of(call.local_target, self.part)
        except (LookupError, TypeError, AttributeError) as error:
            raise TypeError(
                f"{user} takes {self}, which is {describe(call.local_target)} ({error}). Pass a "
                "local_target that has this part."
            ) from error

    def __str__(self) -> str:
        return f"the part {self.part!r} of local_target"


@dataclass
class Sourcing:
    """What `attach` has decided about targets and masks. A layer that is absent has the default."""

    sources: list[Source] = field(default_factory=list)
    targets: dict[str, Spec] = field(default_factory=dict)
    masks: dict[str, Spec] = field(default_factory=dict)
    needs: dict[str, list[int]] = field(default_factory=dict)  # all sources of each layer

    def fetch(self, call: Call, users: Mapping[int, str]) -> dict[int, Any]:
        """The values of the sources in `users` that are known before the model runs."""
        groups: dict[type, list[int]] = {}
        for number in users:
            if self.sources[number]._layer is None:
                groups.setdefault(type(self.sources[number]), []).append(number)
        values: dict[int, Any] = {}
        for numbers in groups.values():
            group = [(self.sources[number], users[number]) for number in numbers]
            values.update(zip(numbers, group[0][0]._fetch(call, group), strict=True))
        return values

    def aim(self, name: str, values: Mapping[int, Any], default: Any) -> tuple[Any, dict[str, Any]]:
        """A layer's target, and its keyword `mask` if it has one. A missing value gives None."""
        mask = {"mask": _filled(self.masks[name], values, default)} if name in self.masks else {}
        return _filled(self.targets.get(name), values, default), mask

    def at_hand(self, call: Call) -> dict[int, Any]:
        """The values that need no model to run, where the call has them."""
        values: dict[int, Any] = {}
        for number, source in enumerate(self.sources):
            if source._in_predict:
                with contextlib.suppress(TypeError):
                    values[number] = source._value(call, "")
        return values


class Supply(Stage):
    """A term whose source runs later in the step waits for it."""

    def __init__(self, sourcing: Sourcing, call: Call, names: Sequence[str]) -> None:
        self.sourcing, self.default, self.portions = (
            sourcing,
            call.local_target,
            call.portions or {},
        )
        self.users = {n: label(name) for name in names[::-1] for n in sourcing.needs.get(name, ())}
        self.values = sourcing.fetch(call, self.users)
        self.layers: dict[str, list[int]] = {}
        for number in self.users:
            if (layer := sourcing.sources[number]._layer) is not None:
                self.layers.setdefault(layer, []).append(number)
        self.waiting: list[tuple[Term, Tensor]] = []

    def observes(self) -> Sequence[str]:
        return list(self.layers)

    def after(self, step: Step, run: Run, term: Term | None) -> None:
        name, sources = run.site.name, self.sourcing.sources
        for number in self.layers.get(name, ()):
            if number in self.values:
                raise RuntimeError(
                    f"{self.users[number]} takes its target from {sources[number]}, which ran "
                    "twice in this call. Name a module that runs once, such as one around it."
                )
            self.values[number] = sources[number]._captured(run.output, self.users[number])
        if name in self.layers:
            self.waiting = [each for each in self.waiting if not self._aim(*each)]
        if term is None or term.local is None:
            return
        term.portion = self.portions.get(name)
        if name not in self.sourcing.needs:
            term.aim(self.default, term.local)
        elif not self._aim(term, term.local):  # its check will need only the form
            self.waiting.append((term, term.local.new_zeros(()).expand(term.local.shape)))

    def _aim(self, term: Term, local: Tensor) -> bool:
        sourcing, needs = self.sourcing, self.sourcing.needs[term.name]
        target, term.keywords = sourcing.aim(term.name, self.values, self.default)
        missing = [sourcing.sources[number] for number in needs if number not in self.values]
        term.target, term.sources = target, [sourcing.sources[number] for number in needs]
        term.waits_for = missing[0] if missing else None
        if not missing:
            term.aim(target, local)
        return not missing


def _filled(spec: Spec, values: Mapping[int, Any], default: Any) -> Any:
    if isinstance(spec, tuple):
        return tuple([_filled(part, values, default) for part in spec])
    return default if spec is None else values.get(spec)


def _private_copy(tensor: Tensor) -> Tensor:
    return copy_on_write(tensor.detach())
