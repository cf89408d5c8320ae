"""What an objective is, and what it may ask of the code that calls it."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import Tensor, nn

from sidegrad._runs import ByRun, for_each_run
from sidegrad._torch.precision import autocast_off, type_for
from sidegrad._torch.private import copy_on_write, has_buffers
from sidegrad._torch.trees import map_tensors, tensors

Objective = Callable[..., Tensor]
Pick = int | str | Callable[[Any], Any] | tuple[Any, ...]
# The flags that an objective passes on to one that wraps it.
FLAGS = "joins_runs", "joins_views", "splits_single_run", "needs_whole_output", "sends_nothing"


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
    for part in pick if isinstance(pick, tuple) and pick else [pick]:
        if not (part is None or isinstance(part, int | str) or callable(part)):
            raise TypeError(
                f"{what} must be an index, a key or a function, or a tuple of them; found {pick!r}."
            )


def part_of(whole: Any, pick: Pick | None) -> Any:
    if pick is None:
        return whole
    if callable(pick):
        return pick(whole)
    if isinstance(pick, tuple):
        return tuple([part_of(whole, part) for part in pick])
    if isinstance(whole, Tensor):
        raise TypeError("a tensor has no parts to pick from")
    return whole[pick]


def keywords_of(function: Any) -> list[str]:
    """The names of the parameters that a function or a module declares."""
    try:
        function = function.forward if isinstance(function, nn.Module) else function
        return list(inspect.signature(function).parameters)
    except ValueError:  # a builtin with no signature
        return []


def wants_layer_input(objective: Objective) -> bool:
    """Whether `objective` declares a parameter named `layer_input`, and does not waive it."""
    declared = "layer_input" in keywords_of(objective)
    return declared and "layer_input" not in getattr(objective, "declines", ())


def wants_layer(objective: Objective) -> bool:
    """Whether it declares a parameter `layer`, after output and target, that has no value yet."""
    if "layer" not in keywords_of(objective) or "layer" in getattr(objective, "declines", ()):
        return False
    function = objective.forward if isinstance(objective, nn.Module) else objective
    parameter = inspect.signature(function).parameters["layer"]
    is_free = parameter.kind is parameter.KEYWORD_ONLY or "layer" in keywords_of(objective)[2:]
    return is_free and (parameter.default is None or parameter.default is parameter.empty)


def takes_mask(objective: Objective) -> bool:
    """Whether `objective` declares a parameter named `mask`, and its parts can honour it."""
    return "mask" in keywords_of(objective) and "mask" not in getattr(objective, "declines", ())


def follows_autocast(objective: object) -> bool:
    return bool(getattr(objective, "follows_autocast", False))


def in_type_of(objective: Objective, tensor: Tensor) -> Tensor:
    """`tensor` as the objective takes it: as it is, or else in at least float32."""
    return tensor if follows_autocast(objective) else type_for(objective, tensor)


def arranged(objective: object, output: Any) -> Any:
    """`output` with its axes in the order that the objective asks for."""
    if isinstance(output, ByRun):
        return for_each_run(partial(arranged, objective), output)
    arrange = getattr(objective, "arrange_local", None) if isinstance(output, Tensor) else None
    return output if arrange is None else arrange(output)


def call_in_precision(
    objective: Objective, method: Callable[..., Any], output: Any, *args: Any, **kwargs: Any
) -> Any:
    """Call a method of an objective within another as the engine would, on a copy it may edit."""
    output = arranged(objective, output)
    own = partial(map_tensors, lambda tensor: in_type_of(objective, copy_on_write(tensor)))
    output = for_each_run(own, output)
    first = tensors(output[0] if isinstance(output, ByRun) else output)[0]
    with nullcontext() if follows_autocast(objective) else autocast_off(first):
        return method(output, *args, **kwargs)


def count_of(objective: Objective, target: Any, mask: Any) -> Any:
    """How many things `objective` would take the mean over. None if it does not say."""
    count = getattr(objective, "count_local", None)
    return None if count is None else count(target, mask)


def with_portion(loss: Tensor, portion: Tensor | None) -> Tensor:
    """`loss`, with its gradient scaled to this batch's portion of an accumulated step."""
    if portion is None:
        return loss
    return loss.detach() + portion.to(loss) * (loss - loss.detach())


def state_of(objective: object) -> list[Tensor]:
    """The parameters and buffers of `objective`."""
    if isinstance(objective, nn.Module):
        return [*objective.parameters(), *objective.buffers()]
    return []


def has_state(part: nn.Module) -> bool:
    """Whether `part` itself holds something that a run may change."""
    has_extra = type(part).get_extra_state is not nn.Module.get_extra_state
    return has_extra or has_buffers(part)
