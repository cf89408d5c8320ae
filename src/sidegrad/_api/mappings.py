"""The wrapper's `.objectives`, `.feedback` and `.weights`."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

from sidegrad import _checks
from sidegrad._step.balance import Share
from sidegrad._text import label
from sidegrad._torch.private import child
from sidegrad._torch.sizing import Late

T = TypeVar("T")
Weight = float | Share


class ByLayer(Late, Mapping[str, T]):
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

    def __init__(self, weights: Mapping[str, Weight], isolated: Collection[str]) -> None:
        self._weights, self._isolated = dict(weights), isolated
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
                weight = _checks.finite(weight, f"The weight of {label(name)}")
            elif name in self._isolated:
                raise ValueError(
                    f"{label(name)} is isolated, so no task's gradient arrives there to take a "
                    'Share of. Give it a number as its weight, or use reach="layer" or "upstream".'
                )
            checked[name] = weight
        self._weights.update(checked)

    def _forget(self, name: str) -> None:
        self._weights.pop(name, None)

    def _active(self) -> dict[str, Weight]:
        """Those that are not zero."""
        weights = self._weights.items()
        return {n: w for n, w in weights if (w.fraction if isinstance(w, Share) else w) != 0}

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
