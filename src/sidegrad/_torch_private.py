"""Every use of a private torch name. `tests/test_torch_private.py` pins each one."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.symbolic_convert import InstructionTranslator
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


def compiling_whole() -> bool:
    """Whether torch.compile is tracing the caller with `fullgraph=True`."""
    return torch.compiler.is_dynamo_compiling() and bool(_one_graph())


def refuse_fullgraph(message: str) -> None:
    """Under `fullgraph=True`, stop the compiler with `message`."""
    if compiling_whole():
        torch._dynamo.graph_break(msg=message)


@torch.compiler.assume_constant_result
def _one_graph() -> bool:
    return bool(InstructionTranslator.current_tx().one_graph)


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the backward pass that this thread is in has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node_name() -> str | None:
    node = torch._C._current_autograd_node()
    return None if node is None else str(node.name())


def checkpoint_notes() -> list[dict[Any, Any]]:
    """A dict for each non-reentrant checkpoint around the caller, shared with its recomputation."""
    autograd: Any = torch._C._autograd
    stack = []
    while (hooks := autograd._top_saved_tensors_default_hooks(True)) is not None:
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        autograd._push_saved_tensors_default_hooks(*hooks)
    notes = []
    for pack in (inspect.unwrap(hooks[0]) for hooks in stack):
        if getattr(pack, "__module__", None) == "torch.utils.checkpoint":
            known = inspect.getclosurevars(pack).nonlocals
            frame = known["frame"] if "frame" in known else known["target_frame_ref"]()
            notes.append(vars(frame).setdefault("sidegrad_notes", {}))
    return notes


def inside_ddp() -> bool:
    """Whether a forward of DistributedDataParallel is running."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


def copy_on_write(tensor: Tensor) -> Tensor:
    """A clone that shares memory until either side is written to, where that is known to be safe.

    A storage that cannot be resized is foreign, or has been handed to numpy.
    """
    plain = type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided
    if not plain or torch.compiler.is_compiling() or transforms_active():
        return tensor.clone()
    storage = tensor.untyped_storage()
    whole = storage.nbytes() == tensor.numel() * tensor.element_size()
    if (
        not whole
        or (tensor.is_leaf and tensor.requires_grad)
        or not storage.resizable()
        or storage.is_shared()
    ):
        return tensor.clone()
    return torch._lazy_clone(tensor)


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


def is_observed(module: nn.Module) -> bool:
    """Whether calling `module` does more than run its class's forward."""
    kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    hooked = any(
        getattr(module, f"_{kind}") or getattr(nn.modules.module, f"_global_{kind}")
        for kind in kinds
    )
    return hooked or "forward" in vars(module) or module._compiled_call_impl is not None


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


class ChecksDistribution(nn.Module):
    """A module that gets a say when DistributedDataParallel is about to wrap it."""

    def _before_ddp(self) -> None:
        """Raise if this module is not ready."""

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """DDP reads this first. What a child asks it to ignore is passed on."""
        self._before_ddp()
        key = "_ddp_params_and_buffers_to_ignore"
        ignored = list(vars(self).get(key, ()))
        for prefix, child in self.named_children():
            ignored += [f"{prefix}.{name}" for name in getattr(child, key, ())]
        return ignored

    @_ddp_params_and_buffers_to_ignore.setter
    def _ddp_params_and_buffers_to_ignore(self, names: list[str]) -> None:
        vars(self)["_ddp_params_and_buffers_to_ignore"] = names

    def __dir__(self) -> list[str]:
        """Hide the property from code that reads every attribute."""
        return [name for name in super().__dir__() if name != "_ddp_params_and_buffers_to_ignore"]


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
