"""What sidegrad knows of the models of transformers, without importing that."""

from torch import nn

_MODEL = "transformers.modeling_utils", "PreTrainedModel"


def holds_transformers_model(model: nn.Module) -> bool:
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    return any((kind.__module__, kind.__name__) == _MODEL for kind in kinds)
