"""Turn the `target` and `mask` of `attach` into sources."""

from functools import cached_property

from torch import nn

from sidegrad._api.padding import Inverted, Paddings, is_inverted
from sidegrad._engine.sources import LocalTarget, Source, Sources, numbered
from sidegrad._protocol import Objective, keywords_of, takes_mask
from sidegrad._text import describe, label


class Binding:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.sources: dict[Source, Source] = {}  # equal ones become one

    def bound(self, value: object, name: str, option: str) -> Sources:
        if value is None:
            return None
        if isinstance(value, tuple):
            return tuple(self.bound(part, name, option) for part in value)
        source = _source(value, f"The {option} of {label(name)}").bind(name, self.model)
        return self.sources.setdefault(source, numbered(source, len(self.sources)))

    def mask(self, value: object, name: str, objective: Objective) -> Sources:
        if value is False:
            return None
        if value is None:
            padding = self.paddings.of(name) if "mask" in keywords_of(objective) else None
            return self.bound(padding, name, "mask")
        if not takes_mask(objective):
            raise TypeError(
                f"{label(name)} has a mask, but its objective has no parameter `mask`, and would "
                "read the padding. Add mask=None to the forward of the objective, and of each of "
                "its terms and heads, and use it there."
            )
        found = self.bound(value, name, "mask")
        keyword = getattr(found, "keyword", None)
        if isinstance(found, Source) and found.pick is None and is_inverted(keyword):
            return self.bound(Inverted(found), name, "mask")
        return found

    @cached_property
    def paddings(self) -> Paddings:
        return Paddings(self.model)


def _source(value: object, what: str) -> Source:
    if isinstance(value, Source):
        return value
    if isinstance(value, nn.Module):
        raise TypeError(
            f"{what} is a module. For a teacher, pass sg.targets.Teacher(module); for a "
            "layer of the model, sg.targets.Layer(name)."
        )
    if isinstance(value, type) or not (isinstance(value, int | str) or callable(value)):
        raise TypeError(
            f"{what} must name a source: an index, a key, a function, an object from sg.targets, "
            f"or a tuple of these. Found {describe(value)}. Pass the values themselves in the "
            "call: net(x, local_target=y)."
        )
    return LocalTarget(value)
