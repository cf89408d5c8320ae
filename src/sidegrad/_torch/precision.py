"""What autocast does to a tensor, for code that must control types itself."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._torch.trees import distinct


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The type in which autocast runs convs and matmuls on `tensor`'s device; None if it is off."""
    if tensor.is_cpu:
        kind = "cpu"
    elif tensor.is_cuda:
        kind = "cuda"
    elif not _has_autocast(kind := tensor.device.type):
        return None
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


@torch.compiler.assume_constant_result  # torch 2.11 cannot trace it
def _has_autocast(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind)


def autocast_off(tensor: Tensor) -> AbstractContextManager[Any]:
    if autocast_dtype(tensor) is None:
        return nullcontext()
    return torch.autocast(tensor.device.type, enabled=False)


def autocast_to(tensor: Tensor, dtype: torch.dtype | None) -> AbstractContextManager[Any]:
    """Autocast to `dtype` on `tensor`'s device; None switches it off."""
    if dtype is None:
        return autocast_off(tensor)
    # A cached cast would be shared by passes that each need their own graph.
    return torch.autocast(tensor.device.type, dtype, cache_enabled=False)


def type_for(function: object, tensor: Tensor) -> Tensor:
    """`tensor` in at least float32, or in half precision for a module that is held so."""
    if isinstance(function, nn.Module) and tensor.is_floating_point():
        for held in chain(function.parameters(), function.buffers()):
            if held.dtype in (torch.float16, torch.bfloat16):
                return tensor.to(held.dtype)
            if held.is_floating_point():
                break
    return at_least_float32(tensor) if tensor.is_floating_point() else tensor


def for_weight(input: Tensor, weight: Tensor) -> Tensor:
    """`input` in the type of the weight that it is about to meet, unless autocast sees to that."""
    if input.dtype is weight.dtype:
        return input
    casts = autocast_dtype(input) is not None and torch.float64 not in (input.dtype, weight.dtype)
    return input if casts else input.to(weight.dtype)


def autocast(tensor: Tensor) -> Tensor:
    """Cast `tensor` as autocast would for a conv or a matmul."""
    dtype = autocast_dtype(tensor)
    if dtype is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(dtype)


def at_least_float32(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float32:
        return tensor
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def can_have_gradient(tensor: Tensor) -> bool:
    """Whether autograd supports `tensor`'s type."""
    return tensor.is_floating_point() or tensor.is_complex()


def carriers(outputs: Iterable[Tensor]) -> list[Tensor]:
    """The outputs that a loss can start from: those with a graph, or else all that can get one."""
    inexact = distinct([tensor for tensor in outputs if can_have_gradient(tensor)])
    return [tensor for tensor in inexact if tensor.requires_grad] or inexact


def casts_uncached(beside: Tensor | None) -> AbstractContextManager[Any]:
    """The present autocast, without its cache of weights."""
    return nullcontext() if beside is None else autocast_to(beside, autocast_dtype(beside))
