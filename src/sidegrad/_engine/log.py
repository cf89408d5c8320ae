"""What steps log, and which step's records count as the latest."""

from collections.abc import Mapping

from torch import Tensor

from sidegrad._engine.scale import Multiplier
from sidegrad._torch.private import (
    backward_id,
    checkpoint_notes,
    saving_is_hooked,
    transforms_active,
)

Slot = tuple[int, str]  # the number of a run, and its layer's name
Balances = dict[str, tuple[list[Tensor] | Tensor, Multiplier]]  # of each layer's last run


class Latest:
    """What the latest step has logged. A second backward overwrites a slot, and does not add."""

    def __init__(self) -> None:
        self.losses: dict[Slot, Tensor] = {}
        self.balances: Balances = {}
        self.backward_id: int | None = None
        self.is_bare = False  # whether the latest call ran the model alone, without grad

    def clear(self) -> None:
        self.losses, self.balances, self.is_bare = {}, {}, True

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
        self.balances: Balances = {}
        self.first_slots: dict[str, Slot] = {}
        self.is_repeat = backward_id() is not None  # a checkpoint is recomputing an older step
        if not self.is_repeat:
            latest.losses, latest.balances, latest.is_bare = self.losses, self.balances, False
        self.notes, self.earlier = losses_of_checkpoint(latest)

    def noted(self, slot: Slot, loss: Tensor) -> Tensor:
        """Keep a loss for the recomputation of any checkpoint around the wrapper."""
        if self.notes is not None:
            self.notes[slot] = loss.detach()
        return loss

    def repeated(self, slot: Slot) -> Tensor | None:
        """In that recomputation, the loss as it was."""
        return self.earlier[slot].clone().requires_grad_() if slot in self.earlier else None

    def add(self, slot: Slot, loss: Tensor) -> None:
        """Log a loss that is evaluated in forward, and so only once.

        The runs of a layer add up in one slot, so that a long sequence keeps no loss for each.
        """
        if not transforms_active():  # such a tensor must not leave its transform
            slot = self.first_slots.setdefault(slot[1], slot)
            self.losses[slot] = self.losses[slot] + loss if slot in self.losses else loss
            if self.is_repeat:
                self.arrive({})

    def arrive(self, losses: Mapping[Slot, Tensor]) -> None:
        """A backward through several steps reaches the newest first, and its losses are kept."""
        latest, backward = self.latest, backward_id()
        self.losses.update(losses)
        if backward != latest.backward_id:
            latest.losses, latest.balances, latest.is_bare = self.losses, self.balances, False
            latest.backward_id = backward


def losses_of_checkpoint(owner: object) -> tuple[dict[Slot, Tensor] | None, dict[Slot, Tensor]]:
    """In a checkpoint around the wrapper: where to note this call's losses, or those to repeat.

    An objective that draws random numbers, or has buffers, must not run again in the recomputation.
    """
    if saving_is_hooked() and (around := checkpoint_notes()):
        notes = around[-1]
        calls = notes.setdefault(id(owner), [])
        if backward_id() is None:
            calls.append({})
            return calls[-1], {}
        taken = notes.setdefault((id(owner), backward_id()), iter(calls))
        return None, next(taken, {})
    return None, {}
