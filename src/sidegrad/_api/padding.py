"""The masks that a model's own arguments hold."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from sidegrad._api.mask_use import MaskUse, valid_by
from sidegrad._engine.call import Call
from sidegrad._engine.sources import Source
from sidegrad._torch.compiling import break_graph

_ENCODERS = ("attention_mask", "src_key_padding_mask", "key_padding_mask")
_DECODERS = ("decoder_attention_mask", "tgt_key_padding_mask")


def is_inverted(keyword: str | None) -> bool:
    """In torch's own masks, true means padding."""
    return keyword is not None and keyword.endswith("key_padding_mask")


def is_padding(source: Any) -> bool:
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
    use: MaskUse = field(compare=False)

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
        role = self.use.role if keyword == "attention_mask" else ""
        if role is None and is_dynamo_compiling() and self.use.is_unclear(mask):
            break_graph(
                "sidegrad must run the model once to see how it uses attention_mask. Call "
                "net.initialize(x, attention_mask=mask) before you compile."
            )
        if mask is None or role == "attention":
            return None
        return valid_by(mask) if is_inverted(keyword) or role == "inverted" else mask.clone()

    def __str__(self) -> str:
        return "the call's padding mask, if it has one (mask=False gives none)"


class Paddings:
    """Finds the arguments that tell a layer's padding."""

    def __init__(self, model: nn.Module) -> None:
        inner: Any = getattr(model, "get_base_model", lambda: model)()  # under an adapter
        self.model, self.use = model, MaskUse(inner)
        self.names = set(inspect.signature(inner.forward).parameters)
        parameters = inspect.signature(model.forward).parameters.values()
        self.positions = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self.takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self.has_two_sequences = not self.names.isdisjoint(_DECODERS)
        self.encoder = _inside(inner, nn.TransformerEncoder, nn.TransformerEncoderLayer)
        self.decoder = _inside(inner, nn.TransformerDecoder, nn.TransformerDecoderLayer)
        if self.has_two_sequences and hasattr(inner, "get_encoder"):  # a model of transformers
            self.encoder = set(inner.get_encoder().modules())
            self.decoder = set(model.modules()) - self.encoder
            self.decoder |= (
                set(inner.get_decoder().modules()) if hasattr(inner, "get_decoder") else set()
            )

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
        return Padding(tuple(found), is_known, self.use) if found else None


def _inside(model: nn.Module, *kinds: type) -> set[nn.Module]:
    return {part for m in model.modules() if isinstance(m, kinds) for part in m.modules()}
