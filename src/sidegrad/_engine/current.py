"""Which step each thread is in. A selected module's replaced forward reads it here."""

import threading
from collections.abc import Mapping

from torch import nn

HEAD = "head"  # in place of a step: an objective is running, and may call parts of the model


class Current(threading.local):
    def __init__(self, rules: Mapping[nn.Module, nn.Module]) -> None:
        # A list, because at a graph break torch.compile loses assignments to a thread-local.
        self.steps: list[object] = [None]  # the innermost is last
        self.rules = rules  # the wrapper's feedback rules, by their layers


class Serving:
    """Makes `step` the wrapper's current one for the length of a `with`."""

    def __init__(self, current: Current, step: object) -> None:
        self.current, self.step = current, step

    def __enter__(self) -> None:
        self.current.steps.append(self.step)

    def __exit__(self, *_: object) -> None:
        self.current.steps.pop()
