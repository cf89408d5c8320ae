"""The factors on a local gradient: its weight, and `local_scale`, which the task's loss has too."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler

from sidegrad import _checks
from sidegrad._protocol import Pick, check_pick, part_of
from sidegrad._text import OTHER_WAY, RETURN_IT, describe
from sidegrad._torch import trees
from sidegrad._torch.capture import is_capturing_on, refuse_capture
from sidegrad._torch.precision import at_least_float32, carriers
from sidegrad._torch.private import scaler_device, scaler_factor, transforms_active

_PICK_IT = (
    "Choose the loss by its index or key, as in sg.ModelLoss(0), and give the model what it needs "
    "to compute that. If this call trains nothing, make it under torch.no_grad()."
)

Factor = float | Tensor
Weighted = tuple[Tensor, Factor, str]  # a loss, with its weight and its layer


@dataclass(frozen=True)
class ModelLoss:
    """A `local_scale` for a model that returns its own loss.

    The local gradient gets the factor that this loss gets in backward: the mean of its gradient.
    That is exact under any accumulation or scaler. `pick` finds the loss in the model's output, by
    an index, a key or a function.

    >>> import sidegrad as sg
    >>> model = torch.nn.Linear(1, 1)
    >>> net = sg.attach(model, lambda y, _: y.sum(), local_scale=ModelLoss())
    >>> (net(torch.ones(1)) / 4).backward()
    >>> model.bias.grad
    tensor([0.5000])
    """

    pick: Pick | None = None

    def __post_init__(self) -> None:
        check_pick(self.pick, "The pick of a ModelLoss")


Scale = Factor | GradScaler | ModelLoss | tuple[Factor | GradScaler, ...]


class Scaling(NamedTuple):
    """What a call's `local_scale` says."""

    factor: Factor | None  # None if the call had none
    has_number: bool  # a GradScaler states its own factor, and says nothing of accumulation
    has_scaler: bool = False  # one that is enabled
    model_loss: ModelLoss | None = None  # then backward brings another factor
    is_frozen: bool = False  # whether a CUDA graph would keep a scaler's first factor for good


NO_SCALE = Scaling(None, False)


class Multiplier:
    """The factor on a step's injected gradients. The nodes that send them read it in backward."""

    def __init__(self, is_late: bool = False) -> None:
        self.value: Factor = 1.0
        self.is_late = is_late  # whether it is known only then


def losses_in(outputs: Sequence[object], scale: ModelLoss, layer: str) -> list[Tensor]:
    """The tensors that `scale` picks from the model's output for each view."""
    found = []
    for output in outputs:
        what = f"{layer}: the model returned {describe(output)}, in which {scale}"
        try:
            picked = carriers(trees.tensors(part_of(output, scale.pick)))
        except (LookupError, TypeError, AttributeError) as error:
            raise TypeError(f"{what} finds no loss ({error}). {_PICK_IT}") from error
        if len(picked) == 0 or (scale.pick is None and len(picked) > 1):
            raise TypeError(
                f"{what} finds {len(picked)} tensors that could be its loss. {_PICK_IT}"
            )
        returned = trees.tensors(output)
        if not all(any(loss is tensor for tensor in returned) for loss in picked):
            raise TypeError(
                f"{what} computes a new tensor, which backward will miss. Let pick only choose."
            )
        found += picked
    return trees.distinct(found)


def mean_of(grads: Sequence[Tensor]) -> Tensor:
    return torch.cat(
        [at_least_float32(grad).flatten().to(grads[0].device) for grad in grads]
    ).mean()


def checked_factor(value: object, what: str) -> Factor:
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
    if isinstance(scale, ModelLoss):
        return Scaling(1.0, True, True, scale)
    items = scale if isinstance(scale, tuple) else (scale,)
    if not items:
        raise ValueError("local_scale is an empty tuple. Write local_scale=(scaler, 1 / batches).")
    product: Any = None
    has_number = has_scaler = is_frozen = False
    for item in items:
        if isinstance(item, GradScaler):
            factor = scaler_factor(item)
            if factor is not None and not isinstance(factor, Tensor):
                is_frozen = is_frozen or is_capturing_on(scaler_device(item))
            factor, has_scaler = (1.0, has_scaler) if factor is None else (factor, True)
        elif isinstance(item, ModelLoss):
            raise TypeError("A ModelLoss gives the whole factor. Pass it alone as local_scale.")
        else:
            factor = checked_factor(
                item.detach() if isinstance(item, Tensor) else item, "local_scale"
            )
            has_number = True
        product = snapshot(factor) if product is None else product * snapshot(factor)
    return Scaling(product, has_number, has_scaler, None, is_frozen)


def factor_of(scale: Scaling, layer: str, autocast: torch.dtype | None) -> Factor:
    """What multiplies a gradient besides its weight. Refuses where injecting would be wrong."""
    if transforms_active():
        raise RuntimeError(
            f"{layer}: torch.func does not support local gradients that are added in backward. "
            f"{RETURN_IT}"
        )
    if scale.is_frozen:
        raise RuntimeError(
            f"{layer}: the GradScaler has not scaled a loss yet, so its factor is a number, which "
            "would keep the same value in every replay of a CUDA graph. Take one step before the "
            "capture."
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
