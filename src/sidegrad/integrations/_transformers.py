"""What sidegrad knows of the models of transformers, without importing that."""

from typing import Any

from torch import nn

from sidegrad._text import label

_MODEL = "transformers.modeling_utils", "PreTrainedModel"
_CONV1D = "transformers.pytorch_utils", "Conv1D.forward"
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

FUSED_OUTPUT = (
    "A trainer may fuse the output layer into its loss, as TRL and Liger do. Select the last norm, "
    "and pass this layer as the objective's head=, as in SoftTargets(head=model.lm_head)."
)
REPLACED_FORWARD = (
    "With a trainer of TRL, use class Ours(TrainerMixin, SFTTrainer), with TrainerMixin from "
    "sidegrad.integrations.transformers."
)


def holds_transformers_model(model: nn.Module) -> bool:
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return any((kind.__module__, kind.__name__) == _MODEL for kind in kinds)


def is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2's `Conv1D` is a linear layer whose weight is stored transposed."""
    forward = type(module).forward
    return (getattr(forward, "__module__", None), getattr(forward, "__qualname__", None)) == _CONV1D


def without_adapters(model: nn.Module) -> nn.Module:
    """The model that PEFT has wrapped, or else `model`."""
    return getattr(model, "get_base_model", lambda: model)()


def encoder_and_decoder(model: nn.Module) -> tuple[set[nn.Module], set[nn.Module]] | None:
    """The modules of each side, if the model says which they are."""
    inner: Any = without_adapters(model)
    if not hasattr(inner, "get_encoder"):
        return None
    encoder = set(inner.get_encoder().modules())
    decoder = set(inner.get_decoder().modules()) if hasattr(inner, "get_decoder") else set()
    return encoder, decoder | (set(model.modules()) - encoder)


def output_layer(model: nn.Module) -> nn.Module | None:
    return getattr(model, "get_output_embeddings", lambda: None)()


def check_exit(model: nn.Module, name: str, heads: list[object]) -> None:
    """Refuse an early exit through the output layer that would miss what the model adds to it."""
    last = output_layer(model)
    if last is None or (change := _change(model)) is None:
        return
    for head in heads:
        layers = list(head) if type(head) is nn.Sequential else [head]
        if layers and layers[-1] is last and set(model.modules()).issuperset(layers):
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
