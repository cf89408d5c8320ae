"""Choose a kernel for the contrastive loss, and run it."""

import torch
from torch import Tensor

from sidegrad._kernels import gpu, native
from sidegrad._kernels.form import COLD_BELOW, FLOAT64_BELOW, Form
from sidegrad._kernels.strips import contrast_in_strips
from sidegrad._kernels.tiled import contrast_tiled
from sidegrad._torch.precision import autocast_off

KERNELS = (*native.INSTRUCTIONS, "triton", "tiled", "strips")  # fastest first

# Formatted here, since torch.compile may make these floats symbolic.
_NOT_DEFAULT = f"supports only the default options, with temperature >= {COLD_BELOW}"
_TOO_COLD = f"computes in float32, which needs temperature >= {FLOAT64_BELOW}"


def choose(rows: Tensor, form: Form, forced: str | None) -> str:
    """The kernel for `rows`."""
    if forced is not None:
        if (obstacle := _obstacle(forced, rows, form)) is not None:
            raise ValueError(f'kernel="{forced}" {obstacle}. Pass kernel=None to have one chosen.')
        return forced
    for name in KERNELS:
        if (name != "triton" or gpu.is_quick(rows)) and _obstacle(name, rows, form) is None:
            break
    return name


def settled(name: str, form: Form, rows: Tensor, *more: Tensor) -> str:
    """`name`, or plain torch if it cannot be trusted with `rows`."""
    if name in ("tiled", "strips"):
        return name
    # A subclass may have no memory of its own.
    plain = all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in (rows, *more))
    if plain and (name != "triton" or gpu.trusted(rows, form)):
        return name
    return "strips" if _obstacle("tiled", rows, form) else "tiled"


def _obstacle(name: str, rows: Tensor, form: Form) -> str | None:
    if name == "strips":
        return None
    if name == "tiled":
        if form.inside_log or not form.in_denominator or form.temperature < COLD_BELOW:
            return _NOT_DEFAULT
        return None
    if rows.dtype == torch.float64:
        return "computes in float32, and the input is float64"
    if form.temperature < FLOAT64_BELOW:
        return _TOO_COLD
    if name == "triton":
        return None if gpu.can_launch(rows) else "needs the triton package and a CUDA tensor"
    if not rows.is_cpu:
        return "needs a tensor on the CPU"
    if not native.SUPPORTED:
        return "was not built, since the install found no C++17 compiler"
    return None if name in native.SUPPORTED else "needs instructions that this CPU lacks"


def run(
    name: str,
    with_gradient: bool,
    rows: Tensor,
    labels: Tensor,
    anchors: int,
    temperature: float,
    inside_log: bool,
    in_denominator: bool,
) -> tuple[Tensor, Tensor]:
    """The totals and the gradient from the kernel `name`, both in the working type."""
    form = Form(anchors, temperature, inside_log, in_denominator)
    name = settled(name, form, rows, labels)
    if name in native.INSTRUCTIONS:
        return native.contrast_native(name, rows, labels, form, with_gradient)
    if name == "triton":
        return gpu.contrast_triton(rows, labels, form, with_gradient)
    plain = contrast_tiled if name == "tiled" else contrast_in_strips
    with autocast_off(rows):
        return plain(rows, labels, form, with_gradient)
