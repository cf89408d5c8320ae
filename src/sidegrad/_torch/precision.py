"""What autocast does to a tensor, for code that must control types itself."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from sidegrad._torch.trees import distinct


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The type in which autocast runs convs and matmuls on `tensor`'s device; None if it is off."""
    kind = "cpu" if tensor.is_cpu else "cuda" if tensor.is_cuda else tensor.device.type
    # Older compilers cannot trace the question, and every device that they serve has autocast.
    available = (
        kind in ("cpu", "cuda")
        or torch.compiler.is_compiling()
        or torch.amp.is_autocast_available(kind)
    )
    if available and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def autocast_off(tensor: Tensor) -> AbstractContextManager[Any]:
    if autocast_dtype(tensor) is None:
        return nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def autocast(tensor: Tensor) -> Tensor:
    """Cast `tensor` as autocast would for a conv or a matmul."""
    dtype = autocast_dtype(tensor)
    if dtype is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(dtype)


def at_least_float32(tensor: Tensor) -> Tensor:
    return (
        tensor
        if tensor.dtype == torch.float32
        else tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    )


def can_have_gradient(tensor: Tensor) -> bool:
    """Whether autograd supports `tensor`'s type."""
    return tensor.is_floating_point() or tensor.is_complex()


def carriers(outputs: Iterable[Tensor]) -> list[Tensor]:
    """The outputs that a loss can start from: those with a graph, or else all that can get one."""
    inexact = distinct([tensor for tensor in outputs if can_have_gradient(tensor)])
    return [tensor for tensor in inexact if tensor.requires_grad] or inexact
