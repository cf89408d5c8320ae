"""Resolve keys to modules."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch import nn

from sidegrad._text import describe, label, nearest
from sidegrad._torch.modules import around

T = TypeVar("T")


def select(
    modules: Mapping[str, nn.Module],
    mapping: Mapping[Any, T],
    among: str = "module",
    outermost: bool = False,
) -> dict[str, T]:
    """Give each module that a key matches that key's value, in the order of `modules`.

    A module that has several names appears once, under the first that matched. With `outermost`, a
    glob leaves out what lies within another of its matches.
    """
    claims: dict[int, tuple[str, Any]] = {}
    for key in mapping:
        for name in _matches(modules, key, among, outermost):
            _, first = claims.setdefault(id(modules[name]), (name, key))
            if first is not key:
                raise ValueError(
                    f"The keys {_shown(first)} and {_shown(key)} both select {label(name)}. "
                    "Narrow one of them, so that each module has one key."
                )
    keys = dict(claims.values())
    return {name: mapping[keys[name]] for name in modules if name in keys}


def _matches(
    modules: Mapping[str, nn.Module], key: object, among: str, outermost: bool
) -> list[str]:
    if isinstance(key, str):
        names = [key] if key in modules else [n for n in modules if n and fnmatchcase(n, key)]
        if not names:
            raise ValueError(f'"{key}" matches no {among}. Nearest names: {nearest(key, modules)}.')
        found = set(names) if outermost else set()
        return [name for name in names if found.isdisjoint(around(name))]
    if isinstance(key, type) and issubclass(key, nn.Module):
        names = [name for name, module in modules.items() if isinstance(module, key)]
        if not names:
            present = ", ".join(sorted({type(module).__name__ for module in modules.values()}))
            raise ValueError(f"{key.__name__} matches no {among}. Types present: {present}.")
        return names
    if isinstance(key, tuple) and key:
        by_identity = {id(module): name for name, module in reversed(list(modules.items()))}
        known = [by_identity[id(part)] for part in key if id(part) in by_identity]
        others = [part for part in key if id(part) not in by_identity]
        return known + [
            name for part in others for name in _matches(modules, part, among, outermost)
        ]
    if isinstance(key, re.Pattern):
        if names := [name for name in modules if name and key.fullmatch(name)]:
            return names
        near = nearest(str(key.pattern), modules)
        raise ValueError(f"{key!r} matches no {among} in full. Nearest names: {near}.")
    if isinstance(key, nn.Module):
        if names := [name for name, module in modules.items() if module is key]:
            return names
        raise ValueError(
            f"The key {_shown(key)} is no {among} of this model. If it is from a copy of the "
            "model, pass its name instead."
        )
    raise TypeError(
        "Expected a name, a glob, a module type, a module, a compiled regular expression or a "
        f"tuple of these as a key, found {describe(key)}. model.named_modules() lists the names."
    )


def _shown(key: object) -> str:
    if isinstance(key, tuple):
        return f"({', '.join(map(_shown, key[:3]))}{', ...' * (len(key) > 3)})"
    if isinstance(key, nn.Module):
        return f"{type(key).__name__}(...)"
    return f'"{key}"' if isinstance(key, str) else getattr(key, "__name__", repr(key))
