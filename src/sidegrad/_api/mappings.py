"""The wrapper's `.objectives`, `.feedback` and `.weights`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor

from sidegrad._api.heads import note_share
from sidegrad._engine.scale import checked_factor
from sidegrad._engine.share import Share, Weight
from sidegrad._engine.site import Site
from sidegrad._text import label
from sidegrad._torch.private import child
from sidegrad._torch.sizing import LazyModule

T = TypeVar("T")


class ByLayer(LazyModule, Mapping[str, T]):
    """Objectives or feedback rules by layer name. Those that are modules are its children."""

    __eq__ = object.__eq__  # torch keeps modules in sets
    __hash__ = object.__hash__

    def __init__(self, kind: str, values: Mapping[str, T]) -> None:
        super().__init__()
        self._kind, self._names = kind, {name: _child_name(name) for name in values}
        for name, value in values.items():
            setattr(self, _child_name(name), value)

    def __getitem__(self, name: str) -> T:
        if name not in self._names:
            raise _no_such_layer(name, self, self._kind)
        value: Any = child(self, self._names[name])  # quicker than getattr
        return getattr(self, self._names[name]) if value is None else value  # type: ignore[no-any-return]

    def _forget(self, name: str) -> None:
        if name in self._names:
            delattr(self, self._names.pop(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


class Weights(Mapping[str, Weight]):
    """The objectives' weights by layer name. Assign to one to change it from the next call on."""

    def __init__(self, weights: Mapping[str, Weight], sites: Sequence[Site]) -> None:
        self._weights, self._sites = dict(weights), {site.name: site for site in sites}
        self.update(weights)

    def __setitem__(self, name: str, weight: Weight) -> None:
        self.update({name: weight})

    def update(self, weights: Mapping[str, Weight]) -> None:
        """Set several weights, or none of them if one is refused."""
        checked: dict[str, Weight] = {}
        for name, weight in weights.items():
            if name not in self._weights:
                raise _no_such_layer(name, self)
            if not isinstance(weight, Share):
                weight = checked_factor(weight, f"The weight of {label(name)}")
            elif self._sites[name].reach == "isolated":
                raise ValueError(
                    f"{label(name)} is isolated, so the task's gradient does not reach it, and a "
                    "Share of that is undefined. Pass weight=1.0 for this layer, or use "
                    'reach="layer" or "upstream".'
                )
            checked[name] = weight
        self._weights.update(checked)
        for name, weight in checked.items():
            size = weight.fraction if isinstance(weight, Share) else weight
            self._sites[name].state.weight = (
                weight if isinstance(size, Tensor) or size != 0 else None
            )
            self._make_tensors(self._sites[name])
            note_share(self._sites[name].objective, isinstance(weight, Share))

    def _make_tensors(self, site: Site) -> None:
        """For a compiled graph, which can write only to a tensor that was there before it."""
        parameters = chain(site.module.parameters(), site.model.parameters(), [torch.zeros(0)])
        like = next(p for p in parameters if p.is_floating_point())
        form: Any = {"dtype": torch.promote_types(like.dtype, torch.float32), "device": like.device}
        weight = site.state.weight_to_trace = site.state.weight
        with torch.inference_mode(False):  # torch would take a float64 scalar for a number
            if type(weight) is float:
                site.state.weight_to_trace = torch.full((1,), weight, **form)
            elif isinstance(weight, Share) and type(weight.fraction) is float:
                site.state.weight_to_trace = replace(
                    weight, fraction=torch.full((1,), weight.fraction, **form)
                )
            if isinstance(weight, Share) and site.state.balance is None:
                site.state.balance = torch.zeros(3, **form)

    def _follow_model(self) -> None:
        for site in self._sites.values():
            site.state.balance = None
            self._make_tensors(site)

    def _forget(self, name: str) -> None:
        self._weights.pop(name, None)

    def _active(self) -> dict[str, Weight]:
        """Those that are not zero."""
        return {n: w for n, w in self._weights.items() if self._sites[n].state.weight is not None}

    def __getitem__(self, name: str) -> Weight:
        if name not in self._weights:
            raise _no_such_layer(name, self)
        return self._weights[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __repr__(self) -> str:
        return repr(self._weights)


def _child_name(name: str) -> str:
    """Spell "layer1.0" as "/layer1/0", since a child's name has no dots. Stored states use this."""
    return "/" + name.replace("%", "%25").replace("/", "%2F").replace(".", "/")


def _no_such_layer(name: object, known: Mapping[str, object], kind: str = "objective") -> KeyError:
    return KeyError(f"{name!r} has no {kind}. These layers have one: {list(known)}.")
