"""Refuse an early exit through a model's output layer that would miss what the model adds to it."""

from typing import Any

from torch import nn

from sidegrad._text import label

# The fields of a transformers config that scale or cap the logits, and how.
_CHANGES = {
    "logits_scaling": "divides its logits by",
    "logit_scale": "multiplies its logits by",
    "lm_head_multiplier": "multiplies its logits by",
    "output_multiplier": "multiplies its logits by",
    "final_logit_softcapping": "caps its logits softly at",
    "output_logit_soft_cap": "caps its logits softly at",
    "logits_soft_cap": "caps its logits softly at",
}


def output_layer(model: nn.Module) -> nn.Module | None:
    return getattr(model, "get_output_embeddings", lambda: None)()


def check_exits(model: nn.Module, objectives: dict[str, Any]) -> None:
    last = output_layer(model)
    if last is None or (change := _change(model)) is None:
        return
    own = set(model.modules())
    for name, objective in objectives.items():
        parts = objective.modules() if isinstance(objective, nn.Module) else ()
        for head in (getattr(part, "head", None) for part in parts):
            layers = list(head) if type(head) is nn.Sequential else [head]
            if layers and layers[-1] is last and own.issuperset(layers):
                raise ValueError(
                    f"The head of {label(name)} ends in the model's output layer, but the model "
                    f"also {change}, so this exit would compute a different loss. Add a module "
                    "that does the same to the head. Put a constant factor before the output "
                    "layer, so that the logits are still computed in chunks."
                )


def _change(model: Any) -> str | None:
    config = getattr(model, "config", None)
    config = getattr(config, "get_text_config", lambda: config)()
    for field, change in _CHANGES.items():
        if (value := getattr(config, field, None)) is not None and (value != 1 or "cap" in field):
            return f"{change} {value}"
    if config is None:
        return None
    is_t5 = str(getattr(config, "model_type", "")).endswith(("t5", "switch_transformers"))
    if is_t5 and getattr(config, "scale_decoder_outputs", config.tie_word_embeddings):
        return f"multiplies that layer's input by {config.d_model} ** -0.5"
    return None
