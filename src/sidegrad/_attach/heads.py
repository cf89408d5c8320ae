"""Give each layer its own objective, with unsized heads beside it."""

import copy
from collections import Counter
from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sidegrad._routing.objective import Objective, state_of
from sidegrad._torch_private import convert_lazy, unsized_like


def one_per_layer(chosen: Mapping[str, Objective], model: nn.Module) -> dict[str, Objective]:
    """Copy each module that serves several layers."""
    uses = Counter(map(id, chosen.values()))
    return {
        name: _copied(objective, model) if uses[id(objective)] > 1 else objective
        for name, objective in chosen.items()
    }


def _copied(objective: Objective, model: nn.Module) -> Objective:
    if not isinstance(objective, nn.Module):
        return objective
    # torch cannot copy an unsized buffer, and any parts of the model must stay shared.
    memo = {id(t): unsized_like(t, t) for t in objective.buffers() if is_lazy(t)}
    memo |= {id(part): part for part in chain(model.modules(), model.parameters(), model.buffers())}
    return copy.deepcopy(objective, memo)


def place_unsized(objective: Objective, module: nn.Module, model: nn.Module) -> None:
    """Have lazy heads come to life beside their layer, whether by a forward or by loading."""
    parameters = chain(module.parameters(), model.parameters())
    layer = next((p for p in parameters if p.is_floating_point()), None)
    if layer is None:
        return

    def beside_layer(tensor: Tensor) -> Tensor:
        return tensor.to(layer.device, torch.promote_types(layer.dtype, tensor.dtype))

    for tensor in state_of(objective):
        if is_lazy(tensor) and tensor.is_floating_point():
            convert_lazy(tensor, beside_layer)
