"""Keep out of a CUDA graph what its replays would not repeat."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_capturing(beside: Tensor) -> bool:
    """Whether the work on this tensor's device is being recorded for replays."""
    if beside.is_cpu or beside.is_meta:
        return False
    return is_capturing_on(beside.device)


def can_capture(beside: Tensor) -> bool:
    """Whether this tensor's device has graphs."""
    is_device = not (beside.is_cpu or beside.is_meta)
    return is_device and hasattr(
        torch.get_device_module(beside.device), "is_current_stream_capturing"
    )


def outside_graphs(name: str, function: Callable[..., Any]) -> Any:
    """A custom operator that inductor keeps out of CUDA graphs, whose replays run no Python."""
    return torch.library.custom_op(
        name, function, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
    )


def is_capturing_on(device: torch.device | str) -> bool:
    return bool(getattr(torch.get_device_module(device), "is_current_stream_capturing", bool)())


def refuse_capture(beside: Tensor, what: str, fix: str) -> None:
    if is_capturing(beside):
        raise RuntimeError(
            f"{what}, which would keep the same value in every replay of a CUDA graph. {fix}"
        )
