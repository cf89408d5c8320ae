"""The fused CPU kernel of `native.cpp`, if the install could compile it."""

import ctypes
from ctypes import c_double, c_int, c_int64, c_void_p
from importlib.util import find_spec

import torch
from torch import Tensor

from sidegrad._kernels.form import Form, scores_to_keep

INSTRUCTIONS = {"avx512": 2, "avx2": 1, "portable": 0}  # fastest first


def _load() -> ctypes.CDLL | None:
    # torch is loaded by now, so the library shares its OpenMP threads.
    spec = find_spec("sidegrad._kernels._native")
    try:
        library = ctypes.CDLL(spec.origin) if spec and spec.origin else None
    except OSError:  # built for another machine
        return None
    if library is not None:
        sizes, options = [c_int64] * 3, (c_double, c_int, c_int, c_int64, c_int)
        pointers = (c_void_p, c_void_p)
        library.sidegrad_contrast.argtypes = (c_int, *pointers, *sizes, *options, *pointers)
    return library


_LIBRARY = _load()

SUPPORTED = tuple(
    name for name, code in INSTRUCTIONS.items() if _LIBRARY and _LIBRARY.sidegrad_supports(code)
)


def contrast_native(
    name: str, rows: Tensor, labels: Tensor, form: Form, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    assert _LIBRARY is not None
    rows, labels = rows.float().resolve_neg().contiguous(), labels.contiguous()
    totals, gradient = rows.new_empty(2), torch.empty_like(rows)
    kept = scores_to_keep(rows)
    failed = _LIBRARY.sidegrad_contrast(
        INSTRUCTIONS[name],
        rows.data_ptr(),
        labels.data_ptr(),
        *rows.shape,
        *form,
        kept if 32 * kept >= form.anchors * len(rows) else 0,  # a small share saves next to no time
        torch.get_num_threads(),
        totals.data_ptr(),
        gradient.data_ptr() if with_gradient else None,
    )
    if failed:
        raise MemoryError(f"The contrastive loss ran out of memory on {tuple(rows.shape)} rows.")
    return totals, gradient
