"""What decides whether a wrapper's step can be traced whole."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from sidegrad._engine.site import Site


def signature_of(model: nn.Module, sites: Sequence[Site], cuts: Mapping[str, Any]) -> str:
    """Equal for wrappers of the same code and options, such as those of several seeds."""
    parts = [(s.name, s.reach, s.place.may_skip, _form(s.objective), _form(s.rule)) for s in sites]
    return repr((_form(model), parts, [(cut.window, cut.skips) for cut in cuts.values()]))


def _form(part: object) -> Any:
    if not isinstance(part, nn.Module):
        return id(getattr(part, "__code__", type(part)))
    return [(id(type(module)), _options(module)) for module in part.modules()]


def _options(module: nn.Module) -> list[Any]:
    public = [v for name, v in vars(module).items() if name[0] != "_" and name != "training"]
    return [v if isinstance(v, bool | str) else _form(v) for v in public]
