"""What steps log, and which step's count as the latest."""

from typing import Any

from torch import Tensor

from sidegrad._torch.private import backward_id, transforms_active

Slot = tuple[str, int]  # a layer's name, and the number of the run


class Latest:
    """What the latest step has logged."""

    def __init__(self) -> None:
        self.entries: dict[tuple[Slot, bool], Any] = {}  # the flag marks a loss
        self.backward_id: int | None = None

    def by_layer(self) -> dict[str, Tensor]:
        """The sum of each layer's losses."""
        sums: dict[str, Tensor] = {}
        for name, loss in self._in_order(losses=True):
            sums[name] = sums[name] + loss if name in sums else loss
        return sums

    def balances(self) -> dict[str, Any]:
        """The balance of each layer's last run."""
        return dict(self._in_order(losses=False))

    def _in_order(self, losses: bool) -> list[tuple[str, Any]]:
        entries = sorted(self.entries.items(), key=lambda entry: entry[0][0][1])
        return [(slot[0], value) for (slot, is_loss), value in entries if is_loss == losses]


class Log:
    """One step's records. Each run has a slot, so a second backward overwrites and does not add."""

    def __init__(self, latest: Latest) -> None:
        self.latest = latest
        self.entries: dict[tuple[Slot, bool], Any] = {}
        self.slots = 0
        if backward_id() is None:  # else a checkpoint is recomputing an older step
            latest.entries = self.entries

    def slot(self, name: str) -> Slot:
        self.slots += 1
        return name, self.slots

    def write(self, slot: Slot, value: Any) -> None:
        if transforms_active():  # such a tensor must not leave its transform
            return
        self.entries[slot, isinstance(value, Tensor)] = value
        # A backward through several steps comes to the newest first, and that one stands.
        backward = backward_id()
        if backward is not None and backward != self.latest.backward_id:
            self.latest.entries, self.latest.backward_id = self.entries, backward
