"""The factors on a local gradient: its weight, and `local_scale`, which the task's loss has too."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._torch.capture import refuse_capture
from sidegrad._torch.private import scaler_factor, transforms_active

OTHER_WAY = "Call the net with return_local_loss=True and add the returned loss to yours."

Factor = float | Tensor
Scale = Factor | torch.amp.GradScaler
Weighted = tuple[Tensor, Factor, str]  # a loss, with its weight and its layer


def checked_factor(value: Any, what: str) -> Factor:
    """A number, or a scalar tensor that its owner may go on changing in place."""
    if not isinstance(value, Tensor):
        return _checks.finite(value, what)
    if value.numel() != 1 or value.is_complex():
        raise ValueError(f"{what} must be a real scalar, found shape {tuple(value.shape)}.")
    if value.requires_grad:
        raise ValueError(
            f"{what} requires grad, but it only multiplies a gradient, and would never learn. "
            "Detach it, or multiply by it inside an objective that holds it."
        )
    return value


def snapshot(factor: Factor) -> Factor:
    """Its owner may update a tensor before backward."""
    return factor.reshape(()).clone() if isinstance(factor, Tensor) else factor


def checked_scale(scale: Scale | None) -> Scale | None:
    if scale is None or isinstance(scale, torch.amp.GradScaler):
        return scale
    scale = scale.detach() if isinstance(scale, Tensor) else scale
    return snapshot(checked_factor(scale, "local_scale"))


def factor_of(scale: Scale | None, layer: str, autocast: torch.dtype | None) -> Factor:
    """What multiplies a gradient besides its weight. Refuses where injecting would be wrong."""
    if transforms_active():
        raise RuntimeError(f"{layer}: torch.func cannot see injected gradients. {OTHER_WAY}")
    if isinstance(scale, torch.amp.GradScaler):
        return snapshot(scaler_factor(scale))
    if scale is None and autocast == torch.float16:
        raise RuntimeError(
            f"{layer}: expected a local_scale under float16 autocast, found none. A "
            "GradScaler would unscale the local gradient without having scaled it. Pass "
            "local_scale=scaler, or local_scale=1.0 if you do not scale the loss."
        )
    return 1.0 if scale is None else scale


def times(value: Tensor, factor: Factor, layer: str) -> Tensor:
    if not isinstance(factor, Tensor):
        return value if factor == 1 else value * factor
    if factor.is_cpu and not value.is_cpu:
        fix = f"Put it on {value.device}."
        refuse_capture(value, f"{layer} has a weight or a local_scale on the host", fix)
    return value * (factor if factor.is_cpu else factor.to(value.device)).to(value.dtype)


def seeds(losses: Sequence[Weighted], factor: Factor) -> list[Tensor]:
    """The gradients that `losses` start from. None is shared, since it may end up as a `.grad`."""
    if len(losses) == 1:
        return [_seed(*losses[0], factor)]
    alike: dict[Any, list[int]] = {}
    for i, (loss, weight, _) in enumerate(losses):
        alike.setdefault((loss.dtype, loss.device, weight), []).append(i)
    found: dict[int, Tensor] = {}
    for places in alike.values():
        loss, weight, layer = losses[places[0]]
        values = _seed(loss.new_empty(len(places)), weight, layer, factor)
        found.update(zip(places, values.unbind(), strict=True))
    return [found[i] for i in range(len(losses))]


def _seed(like: Tensor, weight: Factor, layer: str, factor: Factor) -> Tensor:
    if type(weight) is type(factor) is float:
        return torch.full_like(like, weight * factor)
    return times(times(torch.ones_like(like), weight, layer), factor, layer)
