"""What an objective is. Its optional parts, which `docs/objectives.md` lists, are read here."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn

from sidegrad._runs import ByRun, for_each_run
from sidegrad._torch.precision import autocast_off, type_for
from sidegrad._torch.private import copy_on_write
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
    function = function.forward if isinstance(function, nn.Module) else function
    is_method = type(function) is MethodType
    plain = function.__func__ if is_method else function
    if type(plain) is FunctionType and not vars(plain):  # `inspect` would take ten times as long
        code = plain.__code__
        return list(code.co_varnames[is_method : code.co_argcount + code.co_kwonlyargcount])
    return keywords_by_signature(function)


def keywords_by_signature(function: Any) -> list[str]:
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


def arranged(objective: object, output: object) -> Any:
    """`output` with its axes in the order that the objective asks for."""
    if isinstance(output, ByRun):
        return for_each_run(partial(arranged, objective), output)
    arrange = getattr(objective, "arrange_local", None) if isinstance(output, Tensor) else None
    return output if arrange is None else arrange(output)


def call_in_precision(
    objective: Objective,
    method: Callable[..., Any],
    output: object,
    *args: object,
    **kwargs: object,
) -> Any:
    """Call a method of an objective within another as the engine would, on a copy it may edit."""
    output = arranged(objective, output)
    own = partial(map_tensors, lambda tensor: in_type_of(objective, copy_on_write(tensor)))
    output = for_each_run(own, output)
    first = tensors(output[0] if isinstance(output, ByRun) else output)[0]
    with nullcontext() if follows_autocast(objective) else autocast_off(first):
        return method(output, *args, **kwargs)


def count_of(objective: Objective, target: object, mask: Any) -> Any:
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
    if type(part).get_extra_state is not nn.Module.get_extra_state:
        return True
    constants = getattr(part, "_constant_buffers", ())
    buffers = part.named_buffers(recurse=False)
    return any(name not in constants for name, _ in buffers)


def parts_of(objective: object) -> list[nn.Module]:
    return list(objective.modules()) if isinstance(objective, nn.Module) else []


def is_built_in(part: object) -> bool:
    """Also a subclass. Only these have the attributes that the docs do not list."""
    return any(kind.__module__.startswith("sidegrad.") for kind in type(part).__mro__)


def built_in_parts(objective: object) -> list[Any]:
    return [part for part in parts_of(objective) if is_built_in(part)]


class Needs(NamedTuple):
    """What `attach` reads of an objective."""

    wants_input: bool = False
    wants_layer: bool = False
    sends_nothing: bool = False
    needs_axes: bool = False  # whether it must be shown its batch and channel axes
    pairs_samples: bool = False  # whether its loss depends on which axis is the batch
    hides_views: bool = False  # whether a loss within it would halve one run into two views
    logit_heads: tuple[Any, ...] = ()  # default heads that must not read the model's own output


def needs_of(objective: Objective | None, pick: Pick | None) -> Needs:
    if objective is None:
        return Needs()
    parts = built_in_parts(objective)
    is_halving = any(traits_of(part).splits_single_run for part in parts)
    return Needs(
        wants_layer_input(objective),
        wants_layer(objective),
        getattr(objective, "sends_nothing", False),
        any(hasattr(part, "is_settled") for part in parts),
        # A function as `pick` has arranged the axes itself.
        not callable(pick) and any(getattr(part, "pairs_samples", False) for part in parts),
        is_halving and not traits_of(objective).joins_runs,
        tuple(part for part in parts if hasattr(part, "refuse_model_output")),
    )


class Traits(NamedTuple):
    """What a plan reads of an objective, since it may change between two calls."""

    follows_autocast: bool
    joins_runs: bool
    joins_views: bool
    splits_single_run: bool


def traits_of(objective: object) -> Traits:
    return Traits(*[bool(getattr(objective, name, False)) for name in Traits._fields])


def needs_forward(part: object) -> bool:
    return bool(getattr(part, "needs_forward", False))


def needs_whole_output(objective: object) -> bool:
    return bool(getattr(objective, "needs_whole_output", False))


def scheduled_in(part: nn.Module) -> tuple[str, ...]:
    """The attributes that must have in backward the values that they had in forward."""
    return (
        "training",
        *getattr(type(part), "scheduled", ()),
        *getattr(part, "_constant_buffers", ()),
    )


def preparer_of(objective: object) -> Callable[[Any, Any], None] | None:
    return getattr(objective, "prepare_local", None)


def shrinker_of(objective: object) -> Callable[[Tensor, Any], tuple[Tensor, Any]] | None:
    return getattr(objective, "shrink_local", None)


def predictors_of(objective: object) -> dict[int, Callable[..., Any]]:
    """The `predict` of each term of a sum, by its number. Any other objective is one term."""
    if not hasattr(objective, "predict"):
        return {}
    return objective._predictors() if hasattr(objective, "_predictors") else {0: objective.predict}


def lonely_anchors_of(objective: object, output: object, target: object) -> int | None:
    count = getattr(objective, "lonely_anchors", None)
    return None if count is None else count(output, target)


def for_picks(objective: Any, pick: Pick | None) -> Any:
    """An objective for one tensor may have a form for the several that `pick` chooses."""
    several = isinstance(pick, tuple) and hasattr(objective, "for_several")
    return objective.for_several(pick) if several else objective


class Reader(Protocol):
    """Turns a target into what a formula takes. Terms whose readers are equal share the result."""

    def read(self, target: Tensor) -> Any: ...


class Formula(NamedTuple):
    """A built-in's loss for one form of output and target, after all of its checks.

    `loss` only does tensor work, and leaves its arguments as they are.
    """

    reader: Reader
    loss: Callable[[Tensor, Any], Tensor]
