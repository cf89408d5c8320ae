"""One built-in objective on each of the tensors that a tuple as `pick` chooses."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from sidegrad._protocol import (
    FLAGS,
    arranged,
    call_in_precision,
    count_of,
    keywords_of,
    wants_layer,
    wants_layer_input,
    with_portion,
)
from sidegrad._runs import for_each_run
from sidegrad._text import describe


class ForLevels:
    """A built-in takes one tensor, so each of several gets a copy of it."""

    has_target_per_level = False  # else one target, such as labels, may be for all

    def for_several(self, picks: Sequence[Any]) -> nn.Module:
        return Levels(self, picks)


class Levels(nn.ModuleList):
    """The sum of the copies' losses. A target or a mask may hold an item for each."""

    _holds_objectives = True
    follows_autocast = True
    mask_is_padding = False  # then it is only for the tensors that have positions

    def __init__(self, objective: Any, picks: Sequence[Any]) -> None:
        super().__init__(copy.deepcopy(objective) for _ in picks)
        self.picks = picks
        for flag in FLAGS:
            setattr(self, flag, getattr(objective, flag, False))
        self.declines = [] if wants_layer_input(objective) else ["layer_input"]
        self.declines += [] if wants_layer(objective) else ["layer"]

    def prepare_local(self, output: Any, target: Any) -> None:
        for level, ours, theirs, _ in self._each(output, target, None):
            level.prepare_local(arranged(level, ours), theirs)

    @property
    def predict(self) -> Callable[..., tuple[Any, ...]]:
        """Gives a tuple, with a prediction for each tensor."""
        if not hasattr(self[0], "predict"):
            raise AttributeError("predict")
        return self._predict

    def count_local(self, target: Any, mask: Any = None) -> list[Any]:
        return [
            count_of(level, self._item(target, i), self._item(mask, i))
            for i, level in enumerate(self)
        ]

    def forward(
        self,
        output: Any,
        target: Any = None,
        *,
        mask: Any = None,
        portions: list[Any] | None = None,
        layer_input: Any = None,
        layer: nn.Module | None = None,
    ) -> Tensor:
        losses = []
        for i, (level, ours, theirs, valid) in enumerate(self._each(output, target, mask)):
            given = {"mask": valid, "layer_input": layer_input, "layer": layer}
            keywords = {name: value for name, value in given.items() if value is not None}
            loss = call_in_precision(level, level, ours, theirs, **keywords)
            losses.append(with_portion(loss, None if portions is None else portions[i]))
        return sum(losses[1:], losses[0])

    def lonely_anchors(self, output: Any, target: Any) -> int | None:
        if not hasattr(self[0], "lonely_anchors"):
            return None
        each = self._each(output, target, None)
        return sum(level.lonely_anchors(arranged(level, y), goal) for level, y, goal, _ in each)

    def _predict(self, output: Any, mask: Any = None) -> tuple[Any, ...]:
        found = []
        for i, level in enumerate(self):
            valid = self._mask(mask, output[i], i)
            takes = valid is not None and "mask" in keywords_of(level.predict)
            keywords = {"mask": valid} if takes else {}
            found.append(call_in_precision(level, level.predict, output[i], **keywords))  # type: ignore[arg-type]
        return tuple(found)

    def _each(self, output: object, target: object, mask: Any) -> list[tuple[Any, Any, Any, Any]]:
        found = []
        for i, level in enumerate(self):
            ours = for_each_run(lambda run, i=i: run[i], output)  # type: ignore[misc]
            theirs = for_each_run(partial(self._item, level=i), target)
            if level.has_target_per_level and theirs is target:
                raise TypeError(
                    f"Expected a target for each of the picks {self.picks}, found "
                    f"{describe(target)}. Give the Teacher or the Layer pick={self.picks!r} too."
                )
            found.append((level, ours, theirs, self._mask(mask, ours, i)))
        return found

    def _mask(self, mask: Any, output: Any, level: int) -> Any:
        first = output if isinstance(output, Tensor) else output[0]
        if self.mask_is_padding and first.ndim < 3:
            return None
        return for_each_run(partial(self._item, level=level), mask)

    def _item(self, value: Any, level: int) -> Any:
        """That tensor's own part of a target or a mask, if it has one."""
        if isinstance(value, Mapping) and self.picks[level] in value:
            return value[self.picks[level]]
        is_each = isinstance(value, tuple | list) and len(value) == len(self)
        is_each = is_each and all(isinstance(item, Tensor) and item.ndim for item in value)
        return value[level] if is_each else value
