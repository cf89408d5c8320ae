"""Copy, place and store objectives, whose heads may have no size yet."""

import copy
from collections import Counter
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sidegrad._protocol import Objective, state_of
from sidegrad._sizing import LateBuffers
from sidegrad._torch_private import convert_lazy, unsized_like


def one_per_layer(chosen: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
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
    for part in objective.modules() if isinstance(objective, nn.Module) else ():
        for name, buffer in part.named_buffers(recurse=False):
            if (
                isinstance(part, LateBuffers)
                and buffer.shape == (0,)
                and buffer.is_floating_point()
            ):
                setattr(part, name, beside_layer(buffer))


def store_unsized(objectives: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Store an unsized tensor as an empty one, which `torch.load` accepts by default."""
    for key, tensor in _unsized(objectives, prefix).items():
        if key in state:
            state[key] = torch.empty(0, device=tensor.device, dtype=tensor.dtype)


def load_unsized(objectives: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Leave a tensor unsized if it was stored so."""
    for key, tensor in _unsized(objectives, prefix).items():
        if key in state and not is_lazy(state[key]) and state[key].shape == (0,):
            state[key] = tensor


def _unsized(objectives: nn.Module, prefix: str) -> dict[str, Tensor]:
    parameters = objectives.named_parameters(remove_duplicate=False)
    buffers = objectives.named_buffers(remove_duplicate=False)
    return {prefix + name: t for name, t in chain(parameters, buffers) if is_lazy(t)}
