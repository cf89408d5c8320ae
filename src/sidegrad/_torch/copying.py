"""Copy labels and masks to the device of the maps."""

import torch
from torch import Tensor


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`non_blocking` is safe only on CUDA. MPS may read the source after it has been freed."""
    if tensor.device == device and dtype in (None, tensor.dtype):
        return tensor
    return tensor.to(device, dtype, non_blocking=tensor.is_cpu and device.type == "cuda")
