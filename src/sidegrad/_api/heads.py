"""Copy objectives for their layers, and fit them to those."""

import copy
from collections import Counter
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sidegrad._engine.site import Site
from sidegrad._protocol import built_in_parts, is_built_in, parts_of
from sidegrad._torch.sizing import adopt, converted, unsized_in


def one_per_layer(chosen: Mapping[str, object], model: nn.Module) -> dict[str, Any]:
    """Copy each module that is given to several layers. Any parts of the model stay shared."""
    uses = Counter(map(id, chosen.values()))
    shared = {id(p): p for p in chain(model.modules(), model.parameters(), model.buffers())}
    copies = dict(chosen)
    for name, objective in chosen.items():
        if uses[id(objective)] > 1 and isinstance(objective, nn.Module):
            for _, tensor in unsized_in(objective):  # torch cannot copy its own lazy buffers
                if id(tensor) not in shared:
                    adopt(tensor, "A head")
            copies[name] = copy.deepcopy(objective, _Memo(shared))
    return copies


class _Memo(dict[int, Any]):
    """What one `deepcopy` has copied, in front of what all of them share."""

    def __init__(self, shared: Mapping[int, Any]) -> None:
        self.shared = shared

    def get(self, key: int, default: object = None) -> Any:
        return super().get(key, self.shared.get(key, default))


def place_unsized(part: object, owner: str, site: Site, of_model: set[int]) -> None:
    """Give uninitialized tensors their layer's device and dtype, for a forward or for loading."""
    unsized = [tensor for _, tensor in unsized_in(part)] if isinstance(part, nn.Module) else []
    parameters = chain(site.module.parameters(), site.model.parameters()) if unsized else ()
    layer = next((p for p in parameters if p.is_floating_point()), None)

    def beside_layer(tensor: Tensor) -> Tensor:
        if layer is None:
            return tensor
        return tensor.to(layer.device, torch.promote_types(layer.dtype, tensor.dtype))

    if unsized and isinstance(part, nn.Module):
        for inner in part.modules():
            if isinstance(inner, nn.Linear) or hasattr(inner, "kernel_size"):
                weight: Any = getattr(inner, "weight", None)
                if is_lazy(weight):
                    vars(weight)["rank"] = 2 + len(getattr(inner, "kernel_size", ()))
    for tensor in unsized:
        if id(tensor) not in of_model:
            adopt(tensor, owner)
        converted(tensor, beside_layer)


def place_buffers(objective: object, site: Site, of_model: set[int]) -> None:
    """Move the buffers that a built-in or a lazy module was made with to their layer's device."""
    layer = next(chain(site.module.parameters(), site.model.parameters()), None)
    if layer is None or layer.is_meta:
        return
    for part in parts_of(objective):
        buffers = dict(part.named_buffers(recurse=False))
        if is_built_in(part) or any(map(is_lazy, buffers.values())):
            for name, buffer in buffers.items():
                is_default = buffer.is_cpu and not is_lazy(buffer) and id(buffer) not in of_model
                if is_default and not any(p.is_cpu and not is_lazy(p) for p in part.parameters()):
                    setattr(part, name, buffer.to(layer.device))


def note_padding(objective: object) -> None:
    for part in built_in_parts(objective):
        if hasattr(part, "mask_is_padding"):
            part.mask_is_padding = True


def note_share(objective: object, has_share: bool) -> None:
    for part in built_in_parts(objective):
        if hasattr(part, "has_share"):
            part.has_share = has_share


def train_target(site: Site) -> None:
    """For a target with `detach=False`."""
    if site.reach != "upstream":
        raise ValueError(
            f'{site.label} has a target with detach=False, but its reach "{site.reach}" keeps the '
            'gradient from other layers. Pass reach="upstream" for this layer.'
        )
    matching = [
        p for p in built_in_parts(site.objective) if getattr(p, "has_target_per_level", False)
    ]
    if refusing := [part for part in matching if not hasattr(part, "_trains_target")]:
        raise ValueError(
            f"{site.label} has a target with detach=False, but {type(refusing[0]).__name__} takes "
            "its target for a constant. Use Hint, or a loss of your own."
        )
    for part in matching:
        part._trains_target = True
