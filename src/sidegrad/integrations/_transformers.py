"""What sidegrad knows of the models of transformers, without importing that."""

from torch import nn

_MODEL = "transformers.modeling_utils", "PreTrainedModel"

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
