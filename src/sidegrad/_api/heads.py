"""Copy objectives for their layers, and fit them to those."""

import copy
from collections import Counter
from collections.abc import Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._engine.site import Site
from sidegrad._layout import Axes, FollowsAxes
from sidegrad._torch.sizing import adopt, converted, unsized_in


def one_per_layer(chosen: Mapping[str, Any], model: nn.Module) -> dict[str, Any]:
    """Copy each module that serves several layers. Any parts of the model stay shared."""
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

    def get(self, key: int, default: Any = None) -> Any:
        return super().get(key, self.shared.get(key, default))


def place_unsized(part: object, owner: str, site: Site, of_model: set[int]) -> None:
    """Have unsized tensors come to life beside their layer, whether by a forward or by loading."""
    unsized = [tensor for _, tensor in unsized_in(part)] if isinstance(part, nn.Module) else []
    parameters = chain(site.module.parameters(), site.model.parameters()) if unsized else ()
    layer = next((p for p in parameters if p.is_floating_point()), None)

    def beside_layer(tensor: Tensor) -> Tensor:
        if layer is None:
            return tensor
        return tensor.to(layer.device, torch.promote_types(layer.dtype, tensor.dtype))

    for tensor in unsized:
        if id(tensor) not in of_model:
            adopt(tensor, owner)
        converted(tensor, beside_layer)


def read_axes(objective: object, site: Site) -> None:
    """Tell built-in objectives how their layer lays out its output, or have the site warn."""
    parts = objective.modules() if isinstance(objective, nn.Module) else ()
    ours = [
        part
        for part in parts
        if type(part).__module__.startswith(("sidegrad.objectives", "sidegrad.heads"))
    ]
    if not ours:
        return
    axes, stated = Axes.of(site.module), callable(site.pick)
    for part in ours:
        if isinstance(part, FollowsAxes):
            part._axes = axes
    released = [part for part in ours if not isinstance(part, FollowsAxes)]
    assumes_first = any(vars(part).get("channel_dim", 1) is None for part in released)
    if not stated and (axes.sequence_first or assumes_first):
        site.check_axes = partial(axes.warn, site.label, assumes_first=assumes_first)
