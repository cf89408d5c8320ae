"""Keep a function out of `torch.compile`'s graphs."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(advice: str) -> Callable[[F], F]:
    """`torch.compiler.disable`, with types. Under `fullgraph=True` the error shows `advice`."""
    return cast(Callable[[F], F], torch.compiler.disable(reason=advice))
