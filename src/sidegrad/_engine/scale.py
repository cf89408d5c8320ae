"""The factors on a local gradient: its weight, and `local_scale`, which the task's loss has too."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._text import OTHER_WAY, RETURN_IT
from sidegrad._torch.capture import refuse_capture
from sidegrad._torch.private import scaler_factor, transforms_active

Factor = float | Tensor
Scale = Factor | torch.amp.GradScaler | tuple[Factor | torch.amp.GradScaler, ...]
Weighted = tuple[Tensor, Factor, str]  # a loss, with its weight and its layer


class Scaling(NamedTuple):
    """What a call's `local_scale` says."""

    factor: Factor | None  # None if the call had none
    has_number: bool  # a GradScaler states its own factor, and says nothing of accumulation
    has_scaler: bool = False  # one that is enabled


NO_SCALE = Scaling(None, False)


class Multiplier:
    """The factor on a step's injected gradients. The nodes that send them read it in backward."""

    def __init__(self, value: Factor = 1.0) -> None:
        self.value = value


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


def checked_scale(scale: Scale | None) -> Scaling:
    """The product of its items."""
    if scale is None:
        return NO_SCALE
    items = scale if isinstance(scale, tuple) else (scale,)
    if not items:
        raise ValueError("local_scale is an empty tuple. Write local_scale=(scaler, 1 / batches).")
    product: Any = None
    has_number = has_scaler = False
    for item in items:
        if isinstance(item, torch.amp.GradScaler):
            factor = scaler_factor(item)
            factor, has_scaler = (1.0, has_scaler) if factor is None else (factor, True)
        else:
            factor = checked_factor(
                item.detach() if isinstance(item, Tensor) else item, "local_scale"
            )
            has_number = True
        product = snapshot(factor) if product is None else product * snapshot(factor)
    return Scaling(product, has_number, has_scaler)


def factor_of(scale: Scaling, layer: str, autocast: torch.dtype | None) -> Factor:
    """What multiplies a gradient besides its weight. Refuses where injecting would be wrong."""
    if transforms_active():
        raise RuntimeError(
            f"{layer}: torch.func does not support local gradients that are added in backward. "
            f"{RETURN_IT}"
        )
    if scale.factor is None and autocast == torch.float16:
        raise RuntimeError(
            f"{layer}: float16 autocast needs a local_scale, since the local gradient must be "
            "scaled as the task's is. Call net(..., local_scale=scaler), or with accumulation "
            "net(..., local_scale=(scaler, 1 / batches)). If you do not scale the loss, pass "
            f"local_scale=1.0. {OTHER_WAY}"
        )
    return 1.0 if scale.factor is None else scale.factor


def is_one(factor: float) -> bool:
    """The compiler takes no number for 1, or each new value would need a graph of its own."""
    return factor == 1


def times(value: Tensor, factor: Factor, layer: str) -> Tensor:
    if not isinstance(factor, Tensor):
        return value if is_one(factor) else value * factor
    if factor.is_cpu and not value.is_cpu:
        fix = f"Put it on {value.device}."
        refuse_capture(value, f"{layer} has a weight or a local_scale on the CPU", fix)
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
        values = _seed(loss.new_empty((len(places),)), weight, layer, factor)
        found.update(zip(places, values.unbind(), strict=True))
    return [found[i] for i in range(len(losses))]


def filled(like: Tensor, value: float) -> Tensor:
    return torch.full_like(like, value)


def _seed(like: Tensor, weight: Factor, layer: str, factor: Factor) -> Tensor:
    if type(weight) is type(factor) is float:
        return filled(like, weight * factor)
    return times(times(torch.ones_like(like), weight, layer), factor, layer)
