"""Resolve names, globs and types to modules."""

from collections.abc import Mapping
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from sidegrad._text import label

Key = str | type[nn.Module]
T = TypeVar("T")


def select(
    modules: Mapping[str, nn.Module], mapping: Mapping[Any, T], among: str = "module"
) -> dict[str, T]:
    """Give each module that a key matches that key's value, in the order of `modules`.

    A module that has several names appears once, under the first that matched.
    """
    claims: dict[int, tuple[str, Key]] = {}
    for key in mapping:
        for name in _matches(modules, key, among):
            _, first = claims.setdefault(id(modules[name]), (name, key))
            if first != key:
                raise ValueError(
                    f"The keys {_shown(first)} and {_shown(key)} both claim {label(name)}. "
                    "Narrow one of them, so that each module has one key."
                )
    keys = dict(claims.values())
    return {name: mapping[keys[name]] for name in modules if name in keys}


def _matches(modules: Mapping[str, nn.Module], key: object, among: str) -> list[str]:
    if isinstance(key, str):
        names = [key] if key in modules else [n for n in modules if n and fnmatchcase(n, key)]
        if not names:
            nearest = get_close_matches(key, [name for name in modules if name], n=3, cutoff=0)
            listed = ", ".join(_shown(name) for name in nearest or modules) or "none"
            raise ValueError(f'"{key}" matches no {among}. Nearest names: {listed}.')
        return names
    if isinstance(key, type) and issubclass(key, nn.Module):
        names = [name for name, module in modules.items() if isinstance(module, key)]
        if not names:
            present = ", ".join(sorted({type(module).__name__ for module in modules.values()}))
            raise ValueError(f"{key.__name__} matches no {among}. Types present: {present}.")
        return names
    raise TypeError(
        f"Expected a name, a glob or a module type as a key, found {type(key).__name__}. "
        "model.named_modules() lists the names."
    )


def _shown(key: Key) -> str:
    return f'"{key}"' if isinstance(key, str) else key.__name__
