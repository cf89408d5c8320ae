"""The losses that calls log, and which call's count as the latest."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from sidegrad._torch_private import backward_id, transforms_active

Entries = dict[tuple[str, int], Tensor]  # by layer name and run


class Latest:
    """The losses of the latest step."""

    def __init__(self) -> None:
        self.entries: Entries = {}
        self.backward_id: int | None = None

    def by_layer(self) -> dict[str, Tensor]:
        sums: dict[str, Tensor] = {}
        for (name, _), loss in sorted(self.entries.items(), key=lambda entry: entry[0][1]):
            sums[name] = sums[name] + loss if name in sums else loss
        return sums


class CallLog:
    """One call's losses. Each run has a slot, so a second backward overwrites and does not add."""

    def __init__(self, latest: Latest) -> None:
        self.latest = latest
        self.entries: Entries = {}
        self.slots = 0
        if backward_id() is None:  # else a checkpoint is recomputing an older call
            latest.entries = self.entries

    def slot(self, name: str) -> Callable[[Tensor], None]:
        self.slots += 1
        return partial(self._write, (name, self.slots))

    def _write(self, slot: tuple[str, int], loss: Tensor) -> None:
        if transforms_active():  # such a tensor must not leave its transform
            return
        self.entries[slot] = loss
        # A backward through several calls comes to the newest first, and that one stands.
        backward = backward_id()
        if backward is not None and backward != self.latest.backward_id:
            self.latest.entries, self.latest.backward_id = self.entries, backward
