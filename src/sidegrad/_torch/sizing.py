"""Lazy parameters and buffers, which get their size from a layer's shape, or from a stored state.

They are torch's lazy tensors, which keep their identity, so an optimizer may be built first. Ours
can also be copied, converted, stored and averaged, and an error names their layer.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter, is_lazy

from sidegrad._torch.private import Converts, without_subclass

SIZE_FIRST = (
    "A head or feedback matrix is not initialized yet. Call net.initialize(x, local_target=y) "
    "before you compile."
)
INITIALIZE = "Call net.initialize(x, local_target=y)"


class _Unsized:
    owner = "A head or feedback matrix"
    rank = 1  # what is known of its axes, for optimizers that treat biases apart

    @property
    def ndim(self) -> int:
        return self.rank

    def dim(self) -> int:
        return self.rank

    @classmethod
    def __torch_function__(
        cls, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        own = [t for arg in args for t in (arg if type(arg) is list else [arg]) if type(t) is cls]
        if func is Tensor.detach:  # so that `detach().copy_()` sizes it, as in an AveragedModel
            return args[0]
        if func is Tensor.copy_ and own[0] is args[0]:
            return args[0] if is_lazy(args[1]) else _copy_into(args[0], args[1])
        try:
            if cls is UnsizedBuffer or func is Tensor.requires_grad_:
                return without_subclass(func, *args, **(kwargs or {}))
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[misc]
        except (ValueError, RuntimeError) as error:
            owner = own[0].owner if own else cls.owner
            raise type(error)(
                f"{owner} is not initialized yet. {INITIALIZE} before you use it, or copy the net "
                "for a moving average."
            ) from None

    def materialize(self, *args: object, **kwargs: object) -> None:
        vars(self).pop("owner", None)
        vars(self).pop("rank", None)
        super().materialize(*args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self: Any, protocol: object) -> tuple[Any, ...]:
        return _rebuilt, (type(self), self.requires_grad, _empty(self), dict(vars(self)))

    def __deepcopy__(self: Any, memo: object) -> Tensor:
        return _rebuilt(type(self), self.requires_grad, self, vars(self))


class UnsizedParameter(_Unsized, UninitializedParameter):  # type: ignore[override]
    pass


class UnsizedBuffer(_Unsized, UninitializedBuffer):  # type: ignore[override]
    """It reads as a tensor of shape (0,)."""

    shape = Tensor.shape
    share_memory_ = Tensor.share_memory_


def unsized_buffer(dtype: torch.dtype | None = None, device: torch.device | None = None) -> Tensor:
    return _rebuilt(UnsizedBuffer, False, torch.empty(0, dtype=dtype, device=device), {})


def has_no_size(tensor: Tensor) -> bool:
    """`is_lazy`, in a form that torch.compile can trace."""
    return issubclass(type(tensor), (UninitializedParameter, UninitializedBuffer))


def unsized_in(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    parameters = module.named_parameters(remove_duplicate=False)
    buffers = module.named_buffers(remove_duplicate=False)
    return ((prefix + name, t) for name, t in chain(parameters, buffers) if is_lazy(t))


def adopt(tensor: Any, owner: str) -> None:
    """Make a lazy tensor one of ours. Errors will call it `owner`."""
    ours: Any = {UninitializedParameter: UnsizedParameter, UninitializedBuffer: UnsizedBuffer}
    tensor.__class__ = ours.get(type(tensor), type(tensor))
    tensor.owner = owner


def fill(tensor: Any, values: Tensor, like: Tensor) -> None:
    """Give an unsized tensor `values`, on the device of `like`."""
    if like.device.type != tensor.device.type or like.dtype == torch.float64:
        dtype = torch.float64 if like.dtype == torch.float64 else tensor.dtype
        converted(tensor, lambda empty: empty.to(like.device, dtype))
    _copy_into(tensor, values, like.device)


def converted(tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """`convert(tensor)`. An unsized tensor takes the device and type in place."""
    if not is_lazy(tensor):
        return convert(tensor)
    with torch.inference_mode(False):
        like = convert(_empty(tensor))
        if not (tensor.is_floating_point() or tensor.is_complex()):
            like = like.to(tensor.dtype)
        if like.device.type != tensor.device.type:
            twin = _rebuilt(type(tensor), tensor.requires_grad, like, vars(tensor))
            torch.utils.swap_tensors(tensor, twin)
        else:
            tensor.data = like
    return tensor


class LazyModule(Converts):
    """A module whose tensors, or its children's, may have no size yet. They are stored as empty."""

    _settles_in_first_call = True  # a trial leaves its private attributes as it has made them

    def __init__(self) -> None:
        super().__init__()
        self.register_state_dict_post_hook(_store)
        self.register_load_state_dict_pre_hook(_take_stored_sizes)

    def _converted(self, tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        return converted(tensor, convert)

    def _can_take(self, shape: tuple[int, ...]) -> bool:
        """Whether it resizes its weight, which has a size already, to a stored one of `shape`."""
        return False

    def _rows_for(self, shape: tuple[int, ...]) -> int | None:
        """The length that its own tensors must have, where that is known before they are sized."""
        return None


def _empty(like: Tensor) -> Tensor:
    return torch.empty(0, device=like.device, dtype=like.dtype)


def _rebuilt(kind: Any, requires_grad: bool, like: Tensor, attributes: dict[str, Any]) -> Tensor:
    tensor: Tensor = kind(requires_grad, like.device, like.dtype)
    vars(tensor).update(attributes)
    return tensor


def _copy_into(tensor: Any, values: Tensor, device: torch.device | None = None) -> Any:
    """The values come before the class changes, so an interrupt leaves it unsized or whole."""
    with torch.inference_mode(False), torch.no_grad():
        tensor.data = values.to(device or tensor.device, tensor.dtype, copy=True)
        tensor.__class__ = tensor.cls_to_become
    vars(tensor).pop("owner", None)
    vars(tensor).pop("rank", None)
    return tensor


def _store(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key, tensor in unsized_in(module, prefix):
        if key in state:
            state[key] = _empty(tensor)


def _take_stored_sizes(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.shape == (0, 0) and prefix + name in state:  # a matrix that was not needed yet
            setattr(module, name, unsized_buffer(buffer.dtype, buffer.device))
    for name, unused in module.named_parameters(recurse=False):
        stored = state.get(prefix + name)
        is_empty = not is_lazy(unused) and unused.shape == (0,)  # the stored net had use for it
        if is_empty and isinstance(stored, Tensor) and not is_lazy(stored) and stored.numel():
            unused.requires_grad_().data = unused.new_empty(stored.shape)
    for key, tensor in list(unsized_in(module, prefix)):
        if isinstance(stored := state.get(key), Tensor) and is_lazy(tensor):
            if is_lazy(stored) or stored.shape == (0,):
                state[key] = tensor
            else:
                tensor.materialize(stored.shape)
