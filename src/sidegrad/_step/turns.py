"""Have objectives with state run in the order of their forwards, which backward reverses."""

import threading
import weakref
from typing import Any


class Turns:
    """For each module with state, the terms that have yet to run it, oldest first."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._lines: dict[int, weakref.WeakKeyDictionary[Any, None]] = {}

    def join(self, term: Any) -> None:
        with self.lock:
            for part in term.stateful:
                self._lines.setdefault(id(part), weakref.WeakKeyDictionary())[term] = None

    def take(self, term: Any) -> None:
        """Evaluate the terms that must come before `term`, and take it out of line."""
        waiting = [term]
        with self.lock:
            while waiting:
                if (first := self._first_before(waiting[-1])) is not None:
                    waiting.append(first)
                    continue
                self.leave(current := waiting.pop())
                if current is not term:
                    current.jump_ahead()

    def leave(self, term: Any) -> None:
        with self.lock:
            for part in term.stateful:
                self._lines[id(part)].pop(term, None)

    def _first_before(self, term: Any) -> Any:
        for part in term.stateful:
            line = self._lines[id(part)]
            if term in line and (first := next(iter(line))) is not term:
                return first
        return None

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, ()
