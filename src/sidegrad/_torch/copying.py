"""Copy labels and masks to the device of the maps."""

import torch
from torch import Tensor


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Only CUDA has read a pageable source by the time it returns. MPS may read it once freed."""
    if tensor.device == device and dtype in (None, tensor.dtype):
        return tensor
    return tensor.to(device, dtype, non_blocking=tensor.is_cpu and device.type == "cuda")
