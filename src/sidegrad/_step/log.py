"""The losses that steps log, and which step's count as the latest."""

from torch import Tensor

from sidegrad._torch.private import backward_id, transforms_active

Slot = tuple[str, int]  # a layer's name, and the number of the run


class Latest:
    """The losses of the latest step."""

    def __init__(self) -> None:
        self.entries: dict[Slot, Tensor] = {}
        self.backward_id: int | None = None

    def by_layer(self) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        for (name, _), loss in sorted(self.entries.items(), key=lambda entry: entry[0][1]):
            sums[name] = sums[name] + loss if name in sums else loss
        return sums


class Log:
    """One step's losses. Each run has a slot, so a second backward overwrites and does not add."""

    def __init__(self, latest: Latest) -> None:
        self.latest = latest
        self.entries: dict[Slot, Tensor] = {}
        self.slots = 0
        if backward_id() is None:  # else a checkpoint is recomputing an older step
            latest.entries = self.entries

    def slot(self, name: str) -> Slot:
        self.slots += 1
        return name, self.slots

    def write(self, slot: Slot, loss: Tensor) -> None:
        if transforms_active():  # such a tensor must not leave its transform
            return
        self.entries[slot] = loss
        # A backward through several steps comes to the newest first, and that one stands.
        backward = backward_id()
        if backward is not None and backward != self.latest.backward_id:
            self.latest.entries, self.latest.backward_id = self.entries, backward
