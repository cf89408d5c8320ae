"""What an objective would have found in forward, kept for its run in backward.

On an accelerator, backward runs on another thread, which has neither the caller's context variables
nor its default device. A user's own attributes and closures are not kept.
"""

import contextvars
import copy
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn

from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.private import default_device

T = TypeVar("T")
Settings = list[tuple[nn.Module, str, Any]]


def settings_of(parts: Iterable[nn.Module]) -> Settings:
    """Each part's mode, and the numbers of built-in objectives that a schedule may change."""
    settings: Settings = []
    for part in parts:
        settings.append((part, "training", part.training))
        for name in getattr(type(part), "_settings", ()):
            settings.append((part, name, copy.copy(getattr(part, name))))
    return settings


class Circumstances:
    """The calling thread's context variables and default device."""

    @uncompiled("Injection runs outside compiled graphs, unless fullgraph=True.")
    def __init__(self) -> None:
        self.variables = contextvars.copy_context()
        self.device = default_device()

    def run(self, settings: Settings, function: Callable[..., T], *args: Any) -> T:
        changed = settings and [s for s in settings if getattr(s[0], s[1]) is not s[2]]
        if self.device is None and not changed:
            return self.variables.copy().run(function, *args)
        with ExitStack() as undo:
            if self.device is not None:
                undo.enter_context(torch.device(self.device))
            for part, name, value in changed:
                present = getattr(part, name)
                if not _same(present, value):
                    undo.callback(setattr, part, name, present)
                    setattr(part, name, value)
            return self.variables.copy().run(function, *args)


def _same(present: Any, value: Any) -> bool:
    """By identity, since comparing tensors would wait for the device."""
    lists = type(present) is type(value) is list and len(present) == len(value)
    return lists and all(a is b for a, b in zip(present, value, strict=True))
