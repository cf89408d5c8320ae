"""Several objectives on one layer."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._protocol import (
    Objective,
    Pick,
    check_objective,
    check_pick,
    part_of,
    wants_layer_input,
)
from sidegrad._text import describe
from sidegrad._torch.private import copy_on_write


class WeightedSum(nn.Module):
    """A sum of terms, each `(weight, objective)` or `(weight, objective, part)`.

    `part` is an index, a key or a function that chooses that objective's target from the whole.
    `weights` is a list that a schedule may change.

    >>> import torch
    >>> total = WeightedSum((2, nn.MSELoss(), "goal"), (1, lambda output, _: output.sum()))
    >>> total(torch.ones(3), {"goal": torch.zeros(3)})
    tensor(5.)
    """

    _settings = ("weights",)

    def __init__(self, *terms: tuple[float, Objective] | tuple[float, Objective, Pick]) -> None:
        super().__init__()
        if not terms:
            raise ValueError("Expected at least one term (weight, objective), found none.")
        self.weights: list[float] = []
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
        self._waives_layer_input = not any(self._wanting)

    def prepare_local(self, output: Tensor, target: Any) -> None:
        for objective, part in self._terms(target):
            if hasattr(objective, "prepare_local"):
                objective.prepare_local(output, part)

    def forward(
        self, output: Tensor, target: Any = None, *, layer_input: Tensor | None = None
    ) -> Tensor:
        self.prepare_local(output, target)
        losses = []
        for i, (objective, part) in enumerate(self._terms(target)):
            extra = {"layer_input": layer_input} if self._wanting[i] else {}
            loss = objective(copy_on_write(output), part, **extra)  # it may work in place
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                raise TypeError(
                    f"Expected term {i} to return a scalar tensor, found {describe(loss)}. Reduce "
                    "with .mean() or .sum(), and do not call .item()."
                )
            losses.append(self.weights[i] * loss.reshape(()))
        return sum(losses[1:], losses[0])

    def _lonely_anchors(self, output: Tensor, target: Any) -> int | None:
        counts = [
            objective._lonely_anchors(output, part)
            for objective, part in self._terms(target)
            if hasattr(objective, "_lonely_anchors")
        ]
        return max((count for count in counts if count is not None), default=None)

    def _terms(self, target: Any) -> Iterator[tuple[Any, Any]]:
        for i, pick in enumerate(self._parts):
            try:
                part = part_of(target, pick)
            except (LookupError, TypeError, AttributeError) as error:
                raise TypeError(
                    f"Term {i} takes the part {pick!r} of the target, which is {describe(target)} "
                    f"({error}). Pass a local_target that has this part."
                ) from error
            yield getattr(self, str(i)), part

    def extra_repr(self) -> str:
        return f"weights={self.weights}"
