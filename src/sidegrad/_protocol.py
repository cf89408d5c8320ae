"""What an objective is, and what it may ask of the code that calls it."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from sidegrad._torch.private import has_buffers

Objective = Callable[..., Tensor]
Pick = int | str | Callable[[Any], Any]


def check_objective(objective: object, where: str) -> None:
    if isinstance(objective, type):
        name = objective.__name__
        raise TypeError(f"{where}: expected an objective, found the class {name}. Pass {name}().")
    if not callable(objective):
        raise TypeError(
            f"{where}: expected an objective, found {type(objective).__name__}. Pass a callable "
            "(output, target) -> scalar."
        )


def check_pick(pick: object, what: str) -> None:
    if not (pick is None or isinstance(pick, int | str) or callable(pick)):
        raise TypeError(f"{what} must be an index, a key or a function, found {pick!r}.")


def part_of(whole: Any, pick: Pick | None) -> Any:
    if pick is None:
        return whole
    if callable(pick):
        return pick(whole)
    if isinstance(whole, Tensor):
        raise TypeError("a tensor has no parts to pick from")
    return whole[pick]


def wants_layer_input(objective: Objective) -> bool:
    """Whether `objective` declares a parameter named `layer_input`, and does not waive it."""
    function = objective.forward if isinstance(objective, nn.Module) else objective
    try:
        declared = "layer_input" in inspect.signature(function).parameters
    except ValueError:  # a builtin with no signature
        return False
    return declared and not getattr(objective, "_waives_layer_input", False)


def needs_forward(parts: Iterable[Any]) -> bool:
    """Whether some part of an objective must not be put off until backward."""
    # The class is asked first, since a missing attribute is slow on a module.
    return any(hasattr(type(part), "_needs_forward") and part._needs_forward for part in parts)


def state_of(objective: Objective) -> list[Tensor]:
    """The parameters and buffers of `objective`."""
    if isinstance(objective, nn.Module):
        return [*objective.parameters(), *objective.buffers()]
    return []


def has_state(part: nn.Module) -> bool:
    """Whether `part` itself holds something that a run may change."""
    has_extra = type(part).get_extra_state is not nn.Module.get_extra_state
    return has_extra or has_buffers(part)
