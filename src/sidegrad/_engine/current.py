"""Which step each thread is in. A selected module's replaced forward reads it here."""

import threading
from typing import Any

from sidegrad._compiled.frames import Frames

HEAD = "head"  # in place of a step: an objective is running, and may call parts of the model


class Current(threading.local):
    def __init__(self, frames: Frames) -> None:
        # A list, because at a graph break torch.compile loses assignments to a thread-local.
        self.steps: list[Any] = [None]  # the innermost is last
        self.frames = frames  # all threads share these


class Serving:
    """Makes `step` the wrapper's current one for the length of a `with`."""

    def __init__(self, current: Current, step: Any) -> None:
        self.current, self.step = current, step

    def __enter__(self) -> None:
        self.current.steps.append(self.step)

    def __exit__(self, *_: Any) -> None:
        self.current.steps.pop()
