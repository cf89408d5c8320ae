"""Several objectives on one layer."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._protocol import (
    FLAGS,
    Objective,
    Pick,
    arranged,
    call_in_precision,
    check_objective,
    check_pick,
    count_of,
    in_type_of,
    keywords_of,
    part_of,
    takes_mask,
    wants_layer,
    wants_layer_input,
    with_portion,
)
from sidegrad._runs import ByRun, ByView, for_each_run, joins, of_run
from sidegrad._text import describe
from sidegrad._torch.precision import at_least_float32
from sidegrad._torch.private import transforms_active


class WeightedSum(nn.Module):
    """A sum of terms, each `(weight, objective)` or `(weight, objective, part)`.

    `part` is an index, a key or a function that chooses that objective's target from the whole.
    `weights` is a list that a schedule may change, and `losses` has each term's latest value,
    unweighted and detached.

    >>> import torch
    >>> total = WeightedSum((2, nn.MSELoss(), "goal"), (1, lambda output, _: output.sum()))
    >>> total(torch.ones(3), {"goal": torch.zeros(3)})
    tensor(5.)
    """

    _holds_objectives = True
    follows_autocast = True  # each term gets its own precision
    scheduled = ("weights",)

    def __init__(self, *terms: tuple[float, Objective] | tuple[float, Objective, Pick]) -> None:
        super().__init__()
        if not terms:
            raise ValueError("Expected at least one term (weight, objective), found none.")
        self.weights: list[float] = []
        self.losses: list[Tensor] = []
        self._parts: list[Pick | None] = []
        self._wanting: list[bool] = []
        for i, term in enumerate(terms):
            if not isinstance(term, tuple) or len(term) not in (2, 3):
                raise TypeError(
                    f"Expected term {i} as (weight, objective) or (weight, objective, part), found "
                    f"{describe(term)}."
                )
            part = term[2] if len(term) == 3 else None
            self.weights.append(_checks.finite(term[0], f"The weight of term {i}"))
            check_objective(term[1], f"Term {i}")
            check_pick(part, f"The part of term {i}")
            setattr(self, str(i), term[1])
            self._parts.append(part)
            self._wanting.append(wants_layer_input(term[1]))
        self.declines = [] if any(self._wanting) else ["layer_input"]
        self._with_layer = [wants_layer(term[1]) for term in terms]
        self.declines += [] if any(self._with_layer) else ["layer"]
        self._masked = ["mask" in keywords_of(term[1]) for term in terms]
        self.declines += [] if all(takes_mask(term[1]) for term in terms) else ["mask"]
        for flag in FLAGS:
            combined = all if flag == "sends_nothing" else any
            setattr(self, flag, combined(getattr(term[1], flag, False) for term in terms))

    def for_several(self, picks: Sequence[Any]) -> nn.Module:
        """A built-in term takes each tensor by itself. Any other gets the tuple."""
        twin = copy.copy(self)
        vars(twin)["_modules"] = dict(vars(self)["_modules"])
        for i, (objective, _) in enumerate(self._terms_alone()):
            if hasattr(objective, "for_several"):
                setattr(twin, str(i), objective.for_several(picks))
        return twin

    def prepare_local(self, output: Tensor, target: Any) -> None:
        for objective, part in self._terms(target):
            for given, goal, _ in _calls(objective, output, part, {}):
                if hasattr(objective, "prepare_local"):
                    objective.prepare_local(arranged(objective, given), goal)

    @property
    def predict(self) -> Callable[..., Any]:
        """That of the first term that has one."""
        for method in self._predictors().values():
            return method
        raise AttributeError("predict")

    def _predictors(self) -> dict[int, Callable[..., Any]]:
        """The `predict` of each term that has one, by the term's number."""
        return {
            i: update_wrapper(partial(call_in_precision, term, term.predict), term.predict)
            for i, (term, _) in enumerate(self._terms_alone())
            if hasattr(term, "predict")
        }

    @property
    def _term_losses(self) -> list[Tensor]:
        """For `net.metrics()`. A single term is the layer's loss itself."""
        return self.losses if len(self.losses) > 1 else []

    def count_local(self, target: Any, mask: Any = None) -> list[Any]:
        """The count of each term."""
        terms = self._terms(target) if target is not None else self._terms_alone()
        return [count_of(objective, part, mask) for objective, part in terms]

    def forward(
        self,
        output: Tensor,
        target: Any = None,
        *,
        layer_input: Tensor | None = None,
        layer: nn.Module | None = None,
        mask: Any = None,
        portions: list[Any] | None = None,
    ) -> Tensor:
        self.prepare_local(output, target)
        losses, logged = [], []
        for i, (objective, part) in enumerate(self._terms(target)):
            extra: dict[str, Any] = {"layer": layer} if self._with_layer[i] else {}
            if self._wanting[i]:
                extra["layer_input"] = for_each_run(partial(in_type_of, objective), layer_input)
            extra.update({"mask": mask} if mask is not None and self._masked[i] else {})
            portion = None if portions is None else portions[i]
            if isinstance(portion, list):
                extra["portions"], portion = portion, None
            calls = _calls(objective, output, part, extra)
            values = [_scalar(self._call(objective, *each), i) for each in calls]
            loss = sum(values[1:], values[0])
            logged.append(loss.detach())
            losses.append(self.weights[i] * with_portion(at_least_float32(loss), portion))
        if not transforms_active():  # such a tensor must not leave its transform
            self.losses = logged
        return sum(losses[1:], losses[0])

    def lonely_anchors(self, output: Tensor, target: Any) -> int | None:
        counts = [
            objective.lonely_anchors(arranged(objective, output), part)
            for objective, part in self._terms(target)
            if hasattr(objective, "lonely_anchors")
        ]
        return max((count for count in counts if count is not None), default=None)

    def _call(self, objective: Objective, output: Tensor, target: object, extra: Any) -> Any:
        return call_in_precision(objective, objective, output, target, **extra)

    def _terms_alone(self) -> list[tuple[Any, None]]:
        return [(getattr(self, str(i)), None) for i in range(len(self._parts))]

    def _terms(self, target: object) -> Iterator[tuple[Any, Any]]:
        for i, pick in enumerate(self._parts):
            try:
                part = for_each_run(partial(part_of, pick=pick), target)
            except (LookupError, TypeError, AttributeError) as error:
                raise TypeError(
                    f"Term {i} takes the part {pick!r} of the target, which is {describe(target)} "
                    f"({error}). Pass a local_target that has this part."
                ) from error
            yield getattr(self, str(i)), part

    def extra_repr(self) -> str:
        return f"weights={self.weights}"


def _calls(
    objective: Objective, output: object, target: object, extra: dict[str, Any]
) -> list[Any]:
    """Where another term has the runs joined, one that does not join them gets each by itself."""
    if not isinstance(output, ByRun) or joins(objective, in_views=isinstance(output, ByView)):
        return [(output, target, extra)]
    return [
        (run, of_run(target, k), {name: of_run(value, k) for name, value in extra.items()})
        for k, run in enumerate(output)
    ]


def _scalar(loss: object, term: int) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise TypeError(
            f"Expected term {term} to return a scalar tensor, found {describe(loss)}. Reduce with "
            ".mean() or .sum(), and do not call .item()."
        )
    return loss.reshape(())
