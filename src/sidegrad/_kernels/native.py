"""The fused CPU kernel of `native.cpp`, if the install could compile it."""

import ctypes
from ctypes import c_double, c_int, c_int64, c_void_p
from importlib.util import find_spec

import torch
from torch import Tensor

INSTRUCTIONS = {"avx512": 2, "avx2": 1, "portable": 0}  # fastest first


def _load() -> ctypes.CDLL | None:
    # torch is loaded by now, so the library shares its OpenMP threads.
    spec = find_spec("sidegrad._kernels._native")
    try:
        library = ctypes.CDLL(spec.origin) if spec and spec.origin else None
    except OSError:  # built for another machine
        return None
    if library is not None:
        sizes, options = (c_int64, c_int64), (c_double, c_int, c_int)
        pointers = (c_void_p, c_void_p)
        library.sidegrad_contrast.argtypes = (c_int, *pointers, *sizes, *options, *pointers)
    return library


_LIBRARY = _load()

SUPPORTED = tuple(
    name for name, code in INSTRUCTIONS.items() if _LIBRARY and _LIBRARY.sidegrad_supports(code)
)


def contrast_native(
    name: str, rows: Tensor, labels: Tensor, temperature: float, mean: bool, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Return the loss of `rows` and, if asked, its gradient."""
    assert _LIBRARY is not None
    rows, labels = rows.float().resolve_neg().contiguous(), labels.contiguous()
    loss, gradient = rows.new_empty(()), torch.empty_like(rows)
    failed = _LIBRARY.sidegrad_contrast(
        INSTRUCTIONS[name],
        rows.data_ptr(),
        labels.data_ptr(),
        *rows.shape,
        temperature,
        mean,
        torch.get_num_threads(),
        loss.data_ptr(),
        gradient.data_ptr() if with_gradient else None,
    )
    if failed:
        raise MemoryError(f"The contrastive loss ran out of memory on {tuple(rows.shape)} rows.")
    return loss, gradient
