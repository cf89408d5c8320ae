"""Targets from the arguments of the call."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from sidegrad._engine.call import Call, RunIndex
from sidegrad._engine.sources import LocalTarget, Source
from sidegrad._protocol import Pick, check_pick
from sidegrad._text import describe, label


class Argument(Source):
    """That argument of the model's call, by name or by position, however it was passed.

    `pick` is an index, a key or a function that chooses a part of it, such as a batch's labels.

    >>> import sidegrad as sg
    >>> net = sg.attach(nn.Linear(2, 2), nn.MSELoss(), target=Argument("input"))
    >>> net(torch.ones(2)).sum().backward()
    """

    def __init__(self, name: str | int, pick: Pick | None = None) -> None:
        if isinstance(name, bool) or not isinstance(name, str | int) or str(name).startswith("-"):
            raise TypeError(f"Expected an argument's name or its position from 0, found {name!r}.")
        check_pick(pick, "The pick of an Argument")
        self.name, self.pick = name, pick

    def bind(self, name: str, model: nn.Module) -> Source:
        signature = inspect.signature(model.forward)
        kinds = {p.name: p.kind for p in signature.parameters.values()}
        P = inspect.Parameter
        named = [n for n, kind in kinds.items() if kind <= P.POSITIONAL_OR_KEYWORD]
        key = self.name
        if isinstance(key, int) and (key < len(named) or P.VAR_POSITIONAL in kinds.values()):
            return _BoundArgument(named[key] if key < len(named) else None, key, self.pick)
        if isinstance(key, str) and (key in kinds or P.VAR_KEYWORD in kinds.values()):
            return _BoundArgument(key, named.index(key) if key in named else None, self.pick)
        raise ValueError(
            f"{label(name)} takes the argument {key!r}, which the model's forward lacks. It has: "
            f"{', '.join(kinds) or 'none'}."
        )


@dataclass(frozen=True)
class _BoundArgument(Source):
    keyword: str | None
    position: int | None
    pick: Pick | None = None

    def value(self, call: Call) -> Any:
        if self.position is not None and self.position < len(call.args):
            return call.captured(self, call.args[self.position])
        if self.keyword is not None and self.keyword in call.kwargs:
            return call.captured(self, call.kwargs[self.keyword])
        if self.keyword is not None and self.keyword in call.withheld:
            return call.captured(self, call.withheld[self.keyword])
        raise TypeError(
            f"{call.user(self)} takes {self}, which this call lacks. Pass it. To run without "
            "objectives, make the call under torch.no_grad()."
        )

    def __str__(self) -> str:
        return f"the argument {self.keyword or self.position!r}"


class PerRun(LocalTarget):
    """Run k of the layer gets item k of `local_target`, or of that `part` of it.

    The items are those of a list or a tuple, or lie along a tensor's first axis. The runs are
    counted over all `Views` of the call.

    >>> import sidegrad as sg
    >>> layer = nn.Linear(2, 2)
    >>> net = sg.attach(nn.Sequential(layer, layer), {"0": nn.MSELoss()}, target=PerRun())
    >>> net(torch.ones(2), local_target=[torch.zeros(2), torch.ones(2)]).sum().backward()
    """

    _differs_by_run = True

    def _fetch(self, call: Call) -> None:
        items = self.value(call)
        is_array = isinstance(items, torch.Tensor | np.ndarray) and items.ndim > 0
        if not (is_array or isinstance(items, list | tuple)):
            raise TypeError(
                f"{call.user(self)} takes {self}, which is {describe(items)}. Pass a list, a tuple "
                "or a tensor, with an item for each run."
            )
        call.store(self, items)

    def _index(self, index: RunIndex) -> int:
        return index.in_call

    def _serves_all(self, count: int) -> bool:
        return False

    def __str__(self) -> str:
        return f"an item of {super().__str__()}"
