"""torch's private names, but for the compiler's. `tests/test_torch_private.py` pins each one."""

import functools
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.utils._device import DeviceContext

from sidegrad._torch.compiling import traced_or_eager

_autograd: Any = torch._C._autograd
_SMALL = 2**13  # elements; a copy of fewer is quicker than the checks for sharing


# Whether the caller runs inside a `torch.func` transform.
transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
set_grad_enabled: Callable[[bool], None] = torch._C._set_grad_enabled
# Whether the backward pass that this thread is in leaves its graph for another.
graph_is_retained: Callable[[], bool] = _autograd._get_current_graph_task_keep_graph
unwrapped: Callable[[Tensor], Tensor] = torch._C._functorch.unwrap_if_dead
# Whether that pass includes a node.
will_run: Callable[[Any], bool] = torch._C._will_engine_execute_node
running_node: Callable[[], Any] = torch._C._current_autograd_node
# Whether it is a `backward()` with no `inputs`, and so reaches every leaf.
is_plain_backward: Callable[[], bool] = torch.autograd._is_checkpoint_valid
# The live dict of a tensor's hooks from `register_hook`.
gradient_hooks: Callable[[Tensor], dict[Any, Any] | None] = attrgetter("_backward_hooks")
conv_options = attrgetter(
    "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode", "_conv_forward"
)
node_number: Callable[[Any], int] = methodcaller("_sequence_nr")
# As `version`, but it raises for an inference tensor.
quick_version: Callable[[Tensor], int] = attrgetter("_version")

_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
GLOBAL_HOOKS = [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
registries_and_hooks = attrgetter("_parameters", "_buffers", "_modules", *_HOOKS)


def backward_id() -> int | None:
    """Identify the backward pass that this thread is running, if any."""
    task = torch._C._current_graph_task_id()
    return None if task < 0 else task


@traced_or_eager
def saving_is_hooked() -> bool:
    """Whether hooks take the tensors saved for backward, as they do inside a checkpoint."""
    return _autograd._top_saved_tensors_default_hooks(True) is not None


def in_foreign_checkpoint() -> bool:
    """Whether those hooks are not ours, so that reading a saved tensor may run modules again."""
    hooks = _autograd._top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", "") != "sidegrad._toolkit.tape"


def has_packed_tensors(nodes: Iterable[Any]) -> bool:
    """Whether hooks took a tensor that one of `nodes` saved, so that its backward may recompute."""
    for node in nodes:
        for name in _saved_names(type(node)):  # type: ignore[arg-type]
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple | list) else [saved]:
                if each.unpack_hook is not None:
                    return True
    return False


@functools.lru_cache(1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def run_backward(
    outputs: Sequence[object],
    inputs: Sequence[object],
    grads: Sequence[Tensor],
    keep: bool,
    create: bool,
) -> tuple[Tensor | None, ...]:
    """`autograd.grad` on this thread, without its slow checks. Unused inputs get None."""
    before = torch._C._is_multithreading_enabled()
    torch._C._set_multithreading_enabled(False)
    try:
        return torch.autograd.Variable._execution_engine.run_backward(
            tuple(outputs), tuple(grads), keep, create, tuple(inputs), True, False
        )
    finally:
        torch._C._set_multithreading_enabled(before)


def quick_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` without its slow preamble, for use outside torch.func and torch.compile.

    A tensor that may have left a transform must pass `unwrapped` first.
    """
    function._backward_cls.apply = traced_or_eager(
        function.backward
    )  # which it would look up at each call
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


def writable_alias(leaf: Tensor) -> Tensor:
    """An alias with a node, on which in-place ops are legal. Nothing else may need the values."""
    if leaf.numel() < _SMALL or leaf.layout != torch.strided or type(leaf) is not Tensor:
        return leaf.clone()
    return torch.ops.aten._unsafe_view.default(leaf, leaf.shape)  # type: ignore[no-any-return]


def split_for_writing(flat: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    """Parts that may each be changed in place. Nothing else may need the values."""
    if transforms_active():
        return [part.clone() for part in flat.split(sizes)]
    return flat.unsafe_split_with_sizes(sizes)


def after_backward(callback: Callable[[], None]) -> None:
    """Run `callback` when the backward pass that this thread is in has ended without an error."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node_name() -> str | None:
    return None if (node := running_node()) is None else str(node.name())


def will_accumulate(node: Any) -> bool | None:
    """Whether the running pass writes the `.grad` of this node's leaf. None if it returns that."""
    try:
        return will_run(node)
    except RuntimeError:  # torch's way to say so
        return None


def sizes(tensors: Sequence[Any]) -> list[Tensor]:
    """The sum of each tensor's magnitudes, in one kernel for all."""
    dense = [t.detach().coalesce().values() if t.is_sparse else t.detach() for t in tensors]
    dense = [t.to_local() if hasattr(t, "to_local") else t for t in dense]
    return list(torch._foreach_norm(dense, 1)) if dense else []


def checkpoint_notes() -> list[dict[Any, Any]]:
    """A dict for each non-reentrant checkpoint around the caller, shared with its recomputation."""
    stack = []
    while (hooks := _autograd._top_saved_tensors_default_hooks(True)) is not None:
        stack.append(hooks)
        _autograd._pop_saved_tensors_default_hooks()
    for hooks in reversed(stack):
        _autograd._push_saved_tensors_default_hooks(*hooks)
    notes = []
    for pack in (inspect.unwrap(hooks[0]) for hooks in stack):
        if getattr(pack, "__module__", None) == "torch.utils.checkpoint":
            known = inspect.getclosurevars(pack).nonlocals
            frame = known["frame"] if "frame" in known else known["target_frame_ref"]()
            notes.append(vars(frame).setdefault("sidegrad_notes", {}))
    return notes


def running_ddp() -> nn.parallel.DistributedDataParallel | None:
    """The DistributedDataParallel whose forward is running, if any."""
    return nn.parallel.DistributedDataParallel._active_ddp_module


def copy_on_write(tensor: Tensor) -> Tensor:
    """A clone that shares memory until either side is written to, where that is known to be safe.

    A storage that cannot be resized is foreign, or has been handed to numpy.
    """
    if type(tensor) is not Tensor or tensor.is_nested:
        return tensor.clone()
    if tensor.numel() < _SMALL or transforms_active():
        return tensor.clone()
    if not tensor.is_cpu or tensor.layout != torch.strided:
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
    found = tensor._base
    return tensor if found is None else found


def is_hooked(tensor: Tensor) -> bool:
    """Whether a hook waits for the gradient of the leaf `tensor`, or for its accumulation."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def next_node_number() -> int:
    """Each thread numbers its autograd nodes in the order in which it makes them."""
    return int(_autograd._get_sequence_nr())


def run_next_to(node: Any, other: Any) -> None:
    """Have backward run `node` as late as if it had been made with `other`, if there is one."""
    if other is not None:
        node._set_sequence_nr(other._sequence_nr())


def run_last(node: Any) -> None:
    """Have backward run `node` after all others that are ready."""
    node._set_sequence_nr(0)


def function_of(node: Any) -> type:
    """The custom Function that made `node`."""
    function: type = node._forward_cls
    return function


def input_gradient_is_wanted() -> bool:
    """Whether the running node surely computes its first input's gradient in this pass."""
    before = running_node().next_functions[0][0]
    is_inner = before is not None and bool(before.next_functions)  # torch cannot tell for a leaf
    return is_inner and will_run(before)


def innermost_mode() -> object:
    """The torch function mode that was entered last."""
    return torch.overrides._get_current_function_mode()


def default_device() -> torch.device | None:
    """The device that `with torch.device(...)` or `set_default_device` has set, if any."""
    if not torch._C._len_torch_function_stack():
        return None
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in modes[::-1] if isinstance(mode, DeviceContext)), None)


def pooling_gradient(grad: Tensor, like: Tensor) -> Tensor:
    """The backward of `adaptive_avg_pool2d`, for an input of the form of `like`."""
    return torch.ops.aten._adaptive_avg_pool2d_backward.default(grad, like)  # type: ignore[no-any-return]


def child(module: nn.Module, name: str) -> nn.Module | None:
    return module._modules.get(name)


def modules_in(*roots: nn.Module) -> list[nn.Module]:
    modules, seen = list(roots), {None, *roots}
    for module in modules:
        for inner in module._modules.values():
            if inner not in seen:
                seen.add(inner)
                modules.append(inner)  # type: ignore[arg-type]
    return modules


def contents(*roots: nn.Module) -> tuple[list[nn.Module], list[Tensor], list[Tensor]]:
    """All modules, parameters and buffers, each once. It is several times quicker than torch's."""
    modules = modules_in(*roots)
    parameters = {id(t): t for m in modules for t in m._parameters.values() if t is not None}
    buffers = {id(t): t for m in modules for t in m._buffers.values() if t is not None}
    return modules, list(parameters.values()), list(buffers.values())


def check(holds: Tensor, message: str, may_wait: bool) -> None:
    """Raise unless the scalar `holds`. Where the host must not wait, the device asserts it.

    MPS has no kernel for that in torch 2.11, so there the host waits.
    """
    may_wait = may_wait or holds.is_mps
    if not (holds.is_cpu or may_wait) or type(holds) is not Tensor:
        torch._assert_async(holds, message)
    elif not (transforms_active() or holds.is_meta or holds):
        raise ValueError(message)


def is_alias(first: Tensor, second: Tensor) -> bool:
    return second._base is not None or bool(torch._C._is_alias_of(first, second))  # type: ignore[attr-defined]


def stepping_scaler() -> GradScaler | None:
    """The enabled GradScaler whose `step` the caller is in. It tells the optimizer nothing."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not GradScaler.step.__code__:
        frame = frame.f_back
    scaler = None if frame is None else frame.f_locals["self"]
    return scaler if scaler is not None and scaler.is_enabled() else None


def forward_pre_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def scaler_factor(scaler: GradScaler) -> Any:
    """What `scaler.scale` multiplies by, with no sync. None if it is off."""
    if not scaler._enabled:
        return None
    return scaler._init_scale if scaler._scale is None else scaler._scale


def scaler_device(scaler: GradScaler) -> str:
    return scaler._device


def registries(module: nn.Module) -> list[dict[str, Any]]:
    """The live dicts of a module's own parameters, buffers and children."""
    return [vars(module).get(kind, {}) for kind in ("_parameters", "_buffers", "_modules")]


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_fsdp_unit(module: nn.Module) -> bool:
    return _is_fsdp_class(type(module))  # type: ignore[arg-type]


def is_sharded_by_fsdp(module: nn.Module) -> bool:
    """Also if the unit lies around `module`."""
    return bool(vars(module).get("_is_fsdp_managed_module", False))


def holds_fsdp_unit(root: nn.Module) -> bool:
    """Without a process group there is none, and no need to look."""
    has_group = torch.distributed.is_available() and torch.distributed.is_initialized()
    return has_group and any(map(is_fsdp_unit, modules_in(root)))


@functools.lru_cache(1024)
def _is_fsdp_class(kind: type) -> bool:
    """By name, since FSDP may not be built."""
    return any(cls.__name__ in ("FSDPModule", "FullyShardedDataParallel") for cls in kind.__mro__)


def is_observed(*modules: Any) -> bool:
    """Whether calling one of `modules` does more than run its class's forward."""
    for module in modules:
        if any(getattr(module, name) for name in _HOOKS) or "forward" in module.__dict__:
            return True
        if module._compiled_call_impl is not None:
            return True
    return any(GLOBAL_HOOKS)


def is_compiled(modules: Sequence[nn.Module]) -> bool:
    """Whether one of `modules` has been compiled, in place or by a wrapper."""
    return any(m._compiled_call_impl is not None or "_orig_mod" in m._modules for m in modules)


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
    """A module that can raise when DistributedDataParallel is about to wrap it."""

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


class Converts(nn.Module):
    """A module that can change how `.to()` and its like convert each tensor below it."""

    def _converted(self, tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        return convert(tensor)

    def _followers(self, convert: Callable[[Tensor], Tensor]) -> list[nn.Module]:
        """Modules that are converted with this one, though they are no children of it."""
        return []

    def _after_converting(self) -> None:
        pass

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if recurse:
            for follower in self._followers(fn):
                follower._apply(fn)
        super()._apply(lambda tensor: self._converted(tensor, fn), recurse)
        self._after_converting()
        return self


def without_subclass(function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """Call a torch function as if its arguments were plain tensors."""
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **kwargs)
