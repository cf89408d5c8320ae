"""Parameters and buffers that get their size when a layer's shape becomes known."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedParameter, is_lazy

from sidegrad._torch_private import convert_lazy

SIZE_FIRST = "A head or feedback matrix has no size yet. Call the net once before compiling."


def has_no_size(tensor: Tensor) -> bool:
    """`is_lazy` for a parameter, in a form that torch.compile can trace."""
    return isinstance(tensor, UninitializedParameter)


def fill(parameter: Any, values: Tensor, like: Tensor) -> None:
    """Give an unsized parameter `values`, on the device of `like`."""
    dtype = torch.float64 if like.dtype == torch.float64 else parameter.dtype
    with torch.inference_mode(False), torch.no_grad():
        if like.is_meta:  # torch cannot materialize there from elsewhere
            convert_lazy(parameter, lambda tensor: tensor.to(like.device))
        parameter.materialize(values.shape, like.device, dtype)
        parameter.copy_(values)


class LateBuffers(nn.Module):
    """A module whose buffers have shape (0,) until it fills them, or a state loads into them.

    Unlike torch's unsized buffers, these can be copied, pickled and converted.
    """

    def __init__(self, **dtypes: torch.dtype | None) -> None:
        super().__init__()
        for name, dtype in dtypes.items():
            self.register_buffer(name, torch.empty(0, dtype=dtype))
        self.register_load_state_dict_pre_hook(_take_stored_sizes)

    def fill_buffer(self, name: str, values: Tensor, like: Tensor) -> None:
        dtype = torch.float64 if like.dtype == torch.float64 else getattr(self, name).dtype
        with torch.inference_mode(False):
            dtype = dtype if values.is_floating_point() else values.dtype
            setattr(self, name, values.to(like.device, dtype, copy=True))


def is_unsized(module: nn.Module) -> bool:
    """Whether any part of `module` still waits for its size."""
    late = [part for part in module.modules() if isinstance(part, LateBuffers)]
    return any(map(is_lazy, (*module.parameters(), *module.buffers()))) or any(
        buffer.shape == (0,) for part in late for buffer in part.buffers(recurse=False)
    )


def _take_stored_sizes(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.numel() == 0 and prefix + name in state:
            setattr(module, name, buffer.new_empty(state[prefix + name].shape))
