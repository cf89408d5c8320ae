"""Resolve the `target` and `mask` of `attach`."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from sidegrad._protocol import Objective, takes_mask
from sidegrad._step.supply import Part, Source, Sourcing, Spec
from sidegrad._text import describe, label


def sourcing_of(
    model: nn.Module,
    objectives: Mapping[str, Objective],
    targets: Mapping[str, Any],
    masks: Mapping[str, Any],
) -> Sourcing:
    sourcing = Sourcing()
    numbers: dict[Source, int] = {}

    def spec(value: Any, name: str, option: str) -> Spec:
        if value is None:
            return None
        if isinstance(value, tuple):
            return tuple(spec(part, name, option) for part in value)
        source = _source(value, f"The {option} of {label(name)}")._bound(name, model)
        sourcing.needs.setdefault(name, []).append(numbers.setdefault(source, len(numbers)))
        return numbers[source]

    for name, objective in objectives.items():
        if targets[name] is not None:
            sourcing.targets[name] = spec(targets[name], name, "target")
        if masks[name] is not None:
            if not takes_mask(objective):
                raise TypeError(
                    f"{label(name)} has a mask, but its objective takes none, and would read the "
                    "padding. Give the objective, and each term and head of it, a keyword `mask`."
                )
            sourcing.masks[name] = spec(masks[name], name, "mask")
    sourcing.sources = list(numbers)
    return sourcing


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
    return Part(value)
