"""What steps log, and which step's records count as the latest."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from sidegrad._torch.private import backward_id, checkpoint_notes, transforms_active

Slot = tuple[int, str]  # the number of a run, and its layer's name


class Latest:
    """What the latest step has logged. A second backward overwrites a slot, and does not add."""

    def __init__(self) -> None:
        self.losses: dict[Slot, Tensor] = {}
        self.balances: dict[str, Any] = {}  # of each layer's last run, with the local_scale
        self.backward_id: int | None = None

    def by_layer(self) -> dict[str, Tensor]:
        """The sum of each layer's losses."""
        sums: dict[str, Tensor] = {}
        for (_, name), loss in sorted(self.losses.items()):
            sums[name] = sums[name] + loss if name in sums else loss
        return sums


class Log:
    """One step's records. It lives in the graph, so it holds no activation."""

    def __init__(self, latest: Latest) -> None:
        self.latest = latest
        self.losses: dict[Slot, Tensor] = {}
        self.balances: dict[str, Any] = {}
        self.is_repeat = backward_id() is not None  # a checkpoint is recomputing an older step
        if not self.is_repeat:
            latest.losses, latest.balances = self.losses, self.balances

    def write(self, slot: Slot, loss: Tensor) -> None:
        if not transforms_active():  # such a tensor must not leave its transform
            self.losses[slot] = loss
            if self.is_repeat:
                self.arrive({})

    def arrive(self, losses: Mapping[Slot, Tensor]) -> None:
        """A backward through several steps comes to the newest first, and that one stands."""
        latest, backward = self.latest, backward_id()
        self.losses.update(losses)
        if backward != latest.backward_id:
            latest.losses, latest.balances = self.losses, self.balances
            latest.backward_id = backward


def losses_of_checkpoint(owner: object) -> tuple[dict[Slot, Tensor] | None, dict[Slot, Tensor]]:
    """In a checkpoint around the wrapper: where to note this call's losses, or those to repeat.

    An objective that draws, or has state, must not run again in the recomputation.
    """
    for notes in checkpoint_notes()[-1:]:
        calls = notes.setdefault(id(owner), [])
        if backward_id() is None:
            calls.append({})
            return calls[-1], {}
        taken = notes.setdefault((id(owner), backward_id()), iter(calls))
        return None, next(taken, {})
    return None, {}
