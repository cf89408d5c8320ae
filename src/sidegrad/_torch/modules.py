"""What the tree of modules shows without a run."""

from collections import Counter
from collections.abc import Iterable

from torch import nn


def around(name: str) -> list[str]:
    """The names of the modules that hold the one called `name`, from the root inwards."""
    parts = name.split(".") if name else []
    return [".".join(parts[:depth]) for depth in range(len(parts))]


def is_plain_sequential(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def runs_once(model: nn.Module, names: Iterable[str]) -> list[str]:
    """Those of `names` that stand in one place, within nothing but Sequentials."""
    modules = dict(model.named_modules(remove_duplicate=False))
    places = Counter(map(id, modules.values()))
    return [
        name
        for name in names
        if places[id(modules[name])] == 1
        and all(is_plain_sequential(modules[outer]) for outer in around(name))
    ]


def remember(owner: object, name: str, value: object) -> None:
    """Set an attribute that only later eager calls read. The compiler leaves this out."""
    vars(owner)[name] = value
