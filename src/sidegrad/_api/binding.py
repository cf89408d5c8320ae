"""Turn the `target` and `mask` of `attach` into sources."""

from functools import cached_property
from typing import Any

from torch import nn

from sidegrad._api.padding import Inverted, Paddings, is_inverted
from sidegrad._engine.sources import LocalTarget, Source, Sources, numbered
from sidegrad._protocol import Objective, keywords_of, takes_mask
from sidegrad._text import describe, label


class Binding:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.sources: dict[Source, Source] = {}  # equal ones become one

    def bound(self, value: Any, name: str, option: str) -> Sources:
        if value is None:
            return None
        if isinstance(value, tuple):
            return tuple(self.bound(part, name, option) for part in value)
        source = _source(value, f"The {option} of {label(name)}").bind(name, self.model)
        return self.sources.setdefault(source, numbered(source, len(self.sources)))

    def mask(self, value: Any, name: str, objective: Objective) -> Sources:
        if value is False:
            return None
        if value is None:
            padding = self.paddings.of(name) if "mask" in keywords_of(objective) else None
            return self.bound(padding, name, "mask")
        if not takes_mask(objective):
            raise TypeError(
                f"{label(name)} has a mask, but its objective takes none, and would read the "
                "padding. Give the objective, and each term and head of it, a keyword `mask`."
            )
        found = self.bound(value, name, "mask")
        if isinstance(found, Source) and is_inverted(getattr(found, "keyword", None)):
            return self.bound(Inverted(found), name, "mask")
        return found

    @cached_property
    def paddings(self) -> Paddings:
        return Paddings(self.model)


def _source(value: Any, what: str) -> Source:
    if isinstance(value, Source):
        return value
    if isinstance(value, nn.Module):
        raise TypeError(
            f"{what} is a module. For a teacher, pass sidegrad.targets.Teacher(module); for a "
            "layer of the model, sidegrad.targets.Layer(name)."
        )
    if isinstance(value, type) or not (isinstance(value, int | str) or callable(value)):
        raise TypeError(
            f"{what} must say where it comes from: an index, a key, a function, something from "
            f"sidegrad.targets, or a tuple of these. Found {describe(value)}; pass values in the "
            "call, as local_target."
        )
    return LocalTarget(value)
