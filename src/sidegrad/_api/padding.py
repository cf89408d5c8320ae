"""The masks that a model's own arguments hold."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sidegrad._engine.call import Call
from sidegrad._engine.sources import Source

_ENCODERS = ("attention_mask", "src_key_padding_mask", "key_padding_mask")
_DECODERS = ("decoder_attention_mask", "tgt_key_padding_mask")
_PICTURES = ("vision", "visual", "image")


def is_inverted(keyword: str | None) -> bool:
    """In torch's own masks, true means padding."""
    return keyword is not None and keyword.endswith("key_padding_mask")


def is_padding(source: Any) -> bool:
    keyword = getattr(source, "keyword", None)
    return isinstance(source, Padding) or keyword in (*_ENCODERS, *_DECODERS)


def valid_by(key_padding_mask: Any) -> Any:
    """As floats, such a mask is added to the scores."""
    if not isinstance(key_padding_mask, Tensor):
        return key_padding_mask
    is_additive = key_padding_mask.is_floating_point()
    return key_padding_mask > -1e4 if is_additive else key_padding_mask == 0


@dataclass(frozen=True)
class Inverted(Source):
    source: Source

    @property
    def keyword(self) -> str | None:
        return getattr(self.source, "keyword", None)

    def value(self, call: Call) -> Any:
        call.want([self.source], call.user(self))
        return valid_by(self.source.value(call))

    def __str__(self) -> str:
        return str(self.source)


@dataclass(frozen=True)
class Padding(Source):
    """The first of some arguments that a call has, each with its position. None if it has none."""

    arguments: tuple[tuple[str, int | None], ...]

    def value(self, call: Call) -> Any:
        for keyword, position in self.arguments:
            is_given = position is not None and position < len(call.args)
            mask = call.args[position] if is_given else call.kwargs.get(keyword)  # type: ignore[index]
            if isinstance(mask, Tensor):
                return valid_by(mask) if is_inverted(keyword) else mask.clone()
        return None

    def __str__(self) -> str:
        return "the call's padding mask, if it has one (mask=False gives none)"


class Paddings:
    """Finds the argument that tells a layer's padding. Lengths may be equal, so names decide."""

    def __init__(self, model: nn.Module) -> None:
        inner = getattr(model, "get_base_model", lambda: model)()  # under an adapter
        self.names = set(inspect.signature(inner.forward).parameters)
        parameters = inspect.signature(model.forward).parameters.values()
        self.positions = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)

    def of(self, layer: str) -> Padding | None:
        parts = layer.split(".")
        if any(word in part for part in parts for word in _PICTURES):
            return None
        decodes = not self.names.isdisjoint(_DECODERS) and (
            "decoder" in parts or "encoder" not in parts
        )
        keywords = [
            k for k in (_DECODERS if decodes else _ENCODERS) if self.takes_any or k in self.names
        ]
        found = [(k, self.positions.index(k) if k in self.positions else None) for k in keywords]
        return Padding(tuple(found)) if found else None
