"""Have objectives with state run in the order of their forwards, which backward reverses."""

import threading
import weakref
from collections.abc import Iterable
from typing import Any


class Turns:
    """For each module with state, the autograd nodes that have yet to run it, oldest first."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._lines: dict[int, weakref.WeakKeyDictionary[Any, None]] = {}

    def join(self, node: Any, parts: Iterable[object]) -> None:
        with self.lock:
            for part in parts:
                self._lines.setdefault(id(part), weakref.WeakKeyDictionary())[node] = None

    def first_before(self, node: Any, parts: Iterable[object]) -> Any:
        """A node that must run before `node`, if there is one."""
        for part in parts:
            line = self._lines[id(part)]
            if node in line and (first := next(iter(line))) is not node:
                return first
        return None

    def leave(self, node: Any, parts: Iterable[object]) -> None:
        with self.lock:
            for part in parts:
                self._lines[id(part)].pop(node, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, ()
