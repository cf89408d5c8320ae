"""The masks that a model's own arguments hold."""

import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from sidegrad._engine.call import Call
from sidegrad._engine.sources import Source
from sidegrad._text import add_context
from sidegrad.integrations._transformers import (
    encoder_and_decoder,
    holds_transformers_model,
    without_adapters,
)

_ENCODERS = ("attention_mask", "src_key_padding_mask", "key_padding_mask")
_DECODERS = ("decoder_attention_mask", "tgt_key_padding_mask")


def is_inverted(keyword: str | None) -> bool:
    """In torch's own masks, true means padding."""
    return keyword is not None and keyword.endswith("key_padding_mask")


def valid_by(key_padding_mask: object) -> Any:
    """As floats, such a mask is added to the scores."""
    if not isinstance(key_padding_mask, Tensor):
        return key_padding_mask
    is_additive = key_padding_mask.is_floating_point()
    return key_padding_mask > -1e4 if is_additive else key_padding_mask == 0


def is_padding(source: object) -> bool:
    keyword = getattr(source, "keyword", None)
    return isinstance(source, Padding) or keyword in (*_ENCODERS, *_DECODERS)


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
    is_known: bool  # whether the layer surely belongs to the sequence that those are about
    is_true_valid: bool  # whether `attention_mask` surely has that meaning

    def given(self, call: Call) -> tuple[str, Tensor | None]:
        for keyword, position in self.arguments:
            is_given = position is not None and position < len(call.args)
            mask = call.args[position] if is_given else call.kwargs.get(keyword)  # type: ignore[index]
            if isinstance(mask, Tensor):
                return keyword, mask
        return "", None

    def value(self, call: Call) -> Any:
        keyword, mask = self.given(call)
        if mask is not None and not self.is_known:
            raise ValueError(
                f"{call.user(self)} is not clearly part of the encoder or of the decoder, so the "
                f"call's {keyword} may belong to another sequence. Give attach its mask, as in "
                f'mask=sg.targets.Argument("{keyword}"), or pass mask=False for none.'
            )
        if mask is None:
            return None
        return valid_by(mask) if is_inverted(keyword) else mask.clone()

    def _check_meaning(self, call: Call, user: str) -> None:
        if self.given(call)[0] == "attention_mask" and not self.is_true_valid:
            error = ValueError(
                "In a model of your own, attention_mask may be true for valid "
                "tokens, or true for padding, or causal. If true means valid, give attach "
                'mask=sg.targets.Argument("attention_mask"). If it means padding, give it '
                'mask=sg.targets.Argument("attention_mask", pick=torch.logical_not). For no mask, '
                "pass mask=False."
            )
            add_context(error, f"It is the mask of {user}.")
            raise error

    def __str__(self) -> str:
        return "the call's padding mask, if it has one (mask=False gives none)"


class Paddings:
    """Finds the arguments that tell a layer's padding."""

    def __init__(self, model: nn.Module) -> None:
        inner = without_adapters(model)
        self.model, self.is_true_valid = model, holds_transformers_model(model)
        self.names = set(inspect.signature(inner.forward).parameters)
        parameters = inspect.signature(model.forward).parameters.values()
        self.positions = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.has_two_sequences = not self.names.isdisjoint(_DECODERS)
        self.encoder = _inside(inner, nn.TransformerEncoder, nn.TransformerEncoderLayer)
        self.decoder = _inside(inner, nn.TransformerDecoder, nn.TransformerDecoderLayer)
        if self.has_two_sequences and (sides := encoder_and_decoder(model)) is not None:
            self.encoder, self.decoder = sides

    def of(self, layer: str) -> Padding | None:
        module, keywords = self.model.get_submodule(layer), list(_ENCODERS)
        is_known = not self.has_two_sequences or (module in self.encoder) != (
            module in self.decoder
        )
        if not is_known:
            keywords += _DECODERS
        elif self.has_two_sequences and module in self.decoder:
            keywords = list(_DECODERS)
        keywords = [k for k in keywords if self.takes_any or k in self.names]
        found = [(k, self.positions.index(k) if k in self.positions else None) for k in keywords]
        return Padding(tuple(found), is_known, self.is_true_valid) if found else None


def _inside(model: nn.Module, *kinds: type) -> set[nn.Module]:
    return {part for m in model.modules() if isinstance(m, kinds) for part in m.modules()}
