"""Refuse a loop in which, step after step, no backward reaches an injecting call."""

from collections import Counter
from collections.abc import Hashable
from itertools import pairwise

from sidegrad._text import RETURN_IT

_IN_A_ROW = 3  # steps; fewer may be skipped batches
_MOST_KEPT = 256

Calls = tuple["Calls", str] | None


class Unreached:
    """Time is counted in steps, of any optimizer. A loop may have several of those."""

    def __init__(self) -> None:
        # The newest calls, each with a layer that injects. A compiled graph can add to a chain of
        # tuples without a guard on its length.
        self.calls: Calls = None
        self.layer = ""
        self.time = 0
        self.waiting: Counter[int] = Counter()  # how many calls of each time have had no backward
        self.steps: dict[Hashable, list[int]] = {}  # the times of each optimizer's latest steps

    def count_calls(self) -> None:
        while self.calls is not None:
            self.calls, self.layer = self.calls
            self.waiting[self.time] += 1

    def in_backward(self) -> None:
        """Calls are not told apart, so this is taken for the newest that waits."""
        self.count_calls()
        if self.waiting:
            time, count = self.waiting.popitem()
            if count > 1:
                self.waiting[time] = count - 1

    def before_step(self, optimizer: Hashable) -> None:
        self.count_calls()
        self.time += 1
        if not self.waiting:
            self.steps.clear()
            return
        times = self.steps[optimizer] = [*self.steps.get(optimizer, [0])[-_IN_A_ROW:], self.time]
        if len(self.waiting) > _MOST_KEPT:
            del self.waiting[next(iter(self.waiting))]
        if min(len(self.waiting), len(times) - 1) < _IN_A_ROW:
            return
        if all(any(start <= t < end for t in self.waiting) for start, end in pairwise(times)):
            self.waiting.clear()
            raise RuntimeError(
                f"Before each of the last {_IN_A_ROW} optimizer steps, the net was called and no "
                f"backward reached its output, so the local gradient of {self.layer} was lost. "
                "To train on several batches at once, make one call: net(sg.Views(a, b)). If you "
                f"need only the local loss of a call: {RETURN_IT} If the call should train "
                "nothing, make it under torch.no_grad()."
            )
