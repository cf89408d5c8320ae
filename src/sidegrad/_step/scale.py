"""`local_scale`: the factor on the task's loss, which injection cannot see."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._step.ties import OTHER_WAY
from sidegrad._torch.precision import autocast_dtype
from sidegrad._torch.private import refuse_fullgraph, transforms_active

Scale = float | Tensor | torch.amp.GradScaler


class Portioned(NamedTuple):
    """A scale, and for each objective this batch's portion of an accumulated step."""

    scale: Scale
    portions: Mapping[str, Any]


def checked_scale(scale: Scale | None) -> Scale | None:
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"local_scale must be a scalar, found shape {tuple(scale.shape)}.")
        return scale.detach().reshape(()).clone()  # its owner may update it before backward
    if scale is None or isinstance(scale, torch.amp.GradScaler):
        return scale
    return _checks.finite(scale, "local_scale")


def factor_of(scale: Scale | None, layer: str, local: Tensor) -> float | Tensor:
    """What multiplies a gradient besides its weight. Refuses where injecting would be wrong."""
    if transforms_active():
        raise RuntimeError(f"{layer}: torch.func cannot see injected gradients. {OTHER_WAY}")
    if isinstance(scale, torch.amp.GradScaler):
        refuse_fullgraph(
            f"{layer}: torch cannot compile a GradScaler. Pass its factor, as in "
            "local_scale=scaler.scale(torch.ones((), device=device))."
        )
        return scale.scale(torch.ones((), device=local.device))
    if scale is None and autocast_dtype(local) == torch.float16:
        raise RuntimeError(
            f"{layer}: expected a local_scale under float16 autocast, found none. A "
            "GradScaler would unscale the local gradient without having scaled it. Pass "
            "local_scale=scaler, or local_scale=1.0 if you do not scale the loss."
        )
    return 1.0 if scale is None else scale


def seed(loss: Tensor, weight: float, factor: float | Tensor) -> Tensor:
    """The gradient that `loss` starts from."""
    if not isinstance(factor, Tensor):
        return torch.full_like(loss, weight * factor)
    return torch.full_like(loss, weight).mul_(factor if factor.is_cpu else factor.to(loss.device))
