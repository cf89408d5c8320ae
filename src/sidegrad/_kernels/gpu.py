"""Whether the Triton kernel can run, and has proved itself on the device."""

import os
import warnings
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from sidegrad._kernels.form import COLD_BELOW, Form
from sidegrad._kernels.strips import contrast_in_strips
from sidegrad._torch.precision import autocast_off

INSTALLED = find_spec("triton") is not None


def can_launch(rows: Tensor) -> bool:
    return INSTALLED and (rows.is_cuda or os.environ.get("TRITON_INTERPRET") == "1")


def contrast_triton(
    rows: Tensor, labels: Tensor, form: Form, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    from sidegrad._kernels import triton_launch  # importing triton is slow

    with torch.cuda.device(rows.device.index if rows.is_cuda else -1):
        return triton_launch.contrast(rows, labels, form, with_gradient)


def trusted(rows: Tensor, form: Form) -> bool:
    """Whether the build for `rows` and `form` is right. Its first use waits for the device."""
    features = min(max(16, 1 << (rows.shape[1] - 1).bit_length()), 128)
    temperature = COLD_BELOW / 2 if form.temperature < COLD_BELOW else 0.1
    return proves_right(rows.device, rows.dtype, features, Form(67, temperature, *form[2:]))


@cache
@torch.no_grad()
def proves_right(device: torch.device, dtype: torch.dtype, features: int, form: Form) -> bool:
    """Compare one build of the kernel with plain torch in float64."""
    rows = torch.arange(70.0 * features, device=device).square().sin().view(70, -1).to(dtype)
    labels = torch.arange(70, device=device) % 9 - 100
    try:
        found = contrast_triton(rows, labels, form, True)
        with autocast_off(rows):
            expected = contrast_in_strips(rows.double(), labels, form, True)
        for ours, right in zip(found, expected, strict=True):
            if not (ours - right).norm() <= 1e-4 * right.norm():
                raise ArithmeticError("its result differs from plain torch's")
    except Exception as error:  # a compiler or a driver may raise anything
        warnings.warn(
            f"sidegrad's Triton kernel failed its check on {device} for {dtype} ({error}). The "
            'contrastive loss uses plain torch there. Pass kernel="strips" to skip the check.',
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True
