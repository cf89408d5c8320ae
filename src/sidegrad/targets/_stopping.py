"""End a teacher's forward after the last layer that is needed."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn

from sidegrad._torch import private
from sidegrad._torch.modules import around, runs_once


class Finished(BaseException):
    """Ends the teacher's forward. A model's own `except Exception` lets it pass."""


class Stopping:
    """A layer is finished when it, or a module around it, has returned and is known to run once.

    A chain of Sequentials shows that by its structure. For any other model, one whole forward does.
    """

    def __init__(self) -> None:
        self.once: dict[str, bool] = {}  # by the name of the teacher's module
        self.student_runs: dict[str, int] = {}  # those of each selected layer, at that time

    def hooks(self, teacher: nn.Module, names: Iterable[str]) -> tuple[list[Any], Counter[str]]:
        """Forward hooks that stop this forward, or else count what `learn` needs."""
        chains = [[name, *around(name)[::-1]] for name in names]
        every = {name: teacher.get_submodule(name) for chain in chains for name in chain}
        if not every.keys() <= self.once.keys():
            self.once |= dict.fromkeys(runs_once(teacher, every), True)
        counts: Counter[str] = Counter()
        if any(chain[0] not in self.once for chain in chains):
            return [(m, lambda *_, n=n: counts.update([n])) for n, m in every.items()], counts
        ends = {next((name for name in chain if self.once.get(name)), "") for chain in chains}
        if "" in ends or private.holds_fsdp_unit(teacher):  # a unit must get to its own hooks
            return [], counts

        def stop(name: str) -> None:
            ends.discard(name)
            if not ends:
                raise Finished

        return [(every[name], lambda *_, name=name: stop(name)) for name in ends], counts

    def learn(self, counts: Counter[str]) -> None:
        self.once |= {name: count == 1 for name, count in counts.items()}

    def check(self, user: str, theirs: str, runs: int) -> None:
        """A layer of ours that now runs more often suggests that the teacher's would have too."""
        if self.student_runs.setdefault(user, runs) == 1 < runs and self.once.get(theirs):
            self.once.clear()
            self.student_runs.clear()
            raise RuntimeError(
                f"{user} ran {runs} times, and once in the first call, so its teacher was stopped "
                "after one run. Make this call again; the teacher will then run to its end."
            )
