"""Every use of a private torch name. `tests/test_torch_private.py` pins each one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy


def backward_id() -> int | None:
    """Identify the backward pass that this thread is running, if any."""
    if torch.compiler.is_compiling():
        return None
    task: int = torch._C._current_graph_task_id()
    return None if task < 0 else task


def transforms_active() -> bool:
    """Whether the caller runs inside a `torch.func` transform."""
    return torch._C._are_functorch_transforms_active()


@torch.compiler.assume_constant_result
def saving_is_hooked() -> bool:
    """Whether hooks take the tensors saved for backward, as they do inside a checkpoint."""
    return bool(_saving_is_hooked())


@torch.compiler.disable
def _saving_is_hooked() -> bool:
    autograd: Any = torch._C._autograd
    return autograd._top_saved_tensors_default_hooks(True) is not None


def version(tensor: Tensor) -> int:
    """Count the in-place changes to `tensor`. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def base(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


@contextmanager
def hooks_muted(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Suspend `Tensor.register_hook` hooks, which `autograd.grad` runs on what it returns."""
    muted = [(t._backward_hooks, dict(t._backward_hooks)) for t in tensors if t._backward_hooks]
    for hooks, _ in muted:
        hooks.clear()
    try:
        yield
    finally:
        for hooks, entries in muted:
            hooks.update(entries)


def has_stock_conv_forward(conv: Any, stock: Any) -> bool:
    """Whether `conv` convolves as the class `stock` does."""
    inherited = type(conv)._conv_forward is stock._conv_forward
    return inherited and "_conv_forward" not in conv.__dict__


def mode_padding(conv: Any) -> list[int]:
    """What a conv passes to `F.pad` when its padding mode is not zeros."""
    return list(conv._reversed_padding_repeated_twice)


def output_padding(conv: Any, input: Tensor, output_size: list[int] | None) -> list[int]:
    """The output padding with which a transposed conv reaches `output_size`."""
    shape = (conv.stride, conv.padding, conv.kernel_size, len(conv.kernel_size), conv.dilation)
    return list(conv._output_padding(input, output_size, *shape))


class NoDataParallel(nn.Module):
    """A module that `nn.DataParallel` cannot replicate."""

    def _replicate_for_data_parallel(self) -> Any:
        raise TypeError(
            "sidegrad does not support nn.DataParallel, whose replicas would all run the layers "
            "of the first device. Use DistributedDataParallel(net)."
        )


class ConvertsLazy(nn.Module):
    """A module whose unsized tensors take every conversion.

    torch refuses several for them, such as `.bfloat16()` and `.to(memory_format=...)`.
    """

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return super()._apply(lambda t: convert_lazy(t, fn) if is_lazy(t) else fn(t), recurse)


def convert_lazy(tensor: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """Give an unsized tensor the device and type that `fn` gives a sized one, in place."""
    like = fn(torch.empty(0, device=tensor.device, dtype=tensor.dtype))
    if (like.device, like.dtype) != (tensor.device, tensor.dtype):
        torch.utils.swap_tensors(tensor, unsized_like(tensor, like))
    return tensor


def unsized_like(tensor: Any, like: Tensor) -> Any:
    return type(tensor)(tensor.requires_grad, like.device, like.dtype)
