"""Launch the kernels of `triton_kernel.py`, and tune them. Only `gpu.py` imports this file."""

import math
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from sidegrad._kernels import triton_kernel as kernels
from sidegrad._kernels.form import COLD_BELOW, Form, scores_to_keep

PADDED_ROWS = 128  # every block of rows divides this
WIDEST = 64  # features in registers. The products of wider rows are kept, a strip at a time
TUNED_FROM = 2048  # rows; fewer are bound by launches

# The first of each list serves where nothing is tuned. None spills: see benchmarks/spills.py.
_PASSES = [(64, 32, 4), (64, 16, 4), (128, 32, 8)]  # rows, columns and warps
_PRODUCTS = [(64, 32, 4), (64, 32, 8), (128, 16, 8)]  # rows, features and warps
CONFIGS = {
    name: [triton.Config({"ROWS": r, other: n}, num_warps=w, num_stages=2) for r, n, w in sizes]
    for name, other, sizes in (
        ("keep_products", "DEPTH", _PRODUCTS),
        ("add_sums", "COLUMNS", _PASSES),
        ("add_push", "COLUMNS", _PASSES),
    )
}
_ADDS_TO = {"keep_products": [], "add_sums": ["state"], "add_push": ["push"]}
_KEYS = ("size", "span", "FEATURES", "COLD", "INSIDE_LOG", "IN_DENOMINATOR")


def contrast(
    rows: Tensor, labels: Tensor, form: Form, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    values = arguments(rows.resolve_neg().contiguous(), labels.contiguous(), form)
    count, span, tune = values["count"], values["span"], _tunes(rows)
    strips = [{"start": s, "stop": min(s + span, len(rows))} for s in range(0, count, span)]

    def launch(name: str, height: int, width: int = 1, **more: Any) -> None:
        """One program for each block of `height` rows, times `width`."""
        kernel, given = getattr(kernels, name), values | more
        given = {key: given[key] for key in kernel.arg_names if key in given}
        if name in CONFIGS and tune:
            kernel = _tuned(name)
        elif name in CONFIGS:
            given |= CONFIGS[name][0].all_kwargs()

        def grid(sizes: dict[str, Any]) -> tuple[int, int]:
            across = (
                -(-width // PADDED_ROWS) * PADDED_ROWS // sizes["ROWS"]
                if name == "keep_products"
                else width
            )
            return -(-height // sizes["ROWS"]), across

        kernel[grid](**given, enable_fp_fusion=True)

    launch("prepare", count, ROWS=16)
    for strip in strips:
        if values["KEPT"]:
            launch("keep_products", count, strip["stop"] - strip["start"], **strip)
        launch("add_sums", form.anchors, **strip)
    launch("settle", 1, ROWS=PADDED_ROWS)
    if with_gradient:
        for strip in strips:
            if len(strips) > 1:
                launch("keep_products", count, strip["stop"] - strip["start"], **strip)
            launch("add_push", len(rows), values["FEATURES"] // values["WIDTH"], **strip)
        launch("finish", len(rows), ROWS=16)
    return values["totals"], values["gradient"]


def arguments(rows: Tensor, labels: Tensor, form: Form) -> dict[str, Any]:
    """What the kernels take, by name."""
    given, features = rows.shape
    width = min(max(16, 1 << (features - 1).bit_length()), WIDEST)
    count, padded = given + -given % PADDED_ROWS, features + -features % width
    kept, fitting = padded > width, scores_to_keep(rows) // count // PADDED_ROWS * PADDED_ROWS
    span = min(count, max(PADDED_ROWS, fitting)) if kept else count

    def floats(*shape: int) -> Tensor:
        return rows.new_empty(shape, dtype=torch.float32)

    return {
        **{"rows": rows, "labels": labels, "given": given, "features": features},
        **{"totals": floats(2), "gradient": floats(given, features)},
        **{"z": rows.new_empty(count, padded), "groups": labels.new_empty(count)},
        **{"state": floats(kernels.LINES, count), "push": floats(count, padded)},
        **{"kept": floats(count if kept else 1, span), "span": span, "KEPT": kept},
        **{"count": count, "size": 16 << count.bit_length(), "anchors": form.anchors},
        **{"temperature": form.temperature, "scale": math.log2(math.e) / form.temperature},
        **{"FEATURES": padded, "WIDTH": width, "COLD": form.temperature < COLD_BELOW},
        **{"INSIDE_LOG": form.inside_log, "IN_DENOMINATOR": form.in_denominator},
    }


def _tunes(rows: Tensor) -> bool:
    """Another run may find other blocks fastest, and so add in another order."""
    free = not torch.are_deterministic_algorithms_enabled()
    return free and rows.is_cuda and len(rows) >= TUNED_FROM


@cache
def _tuned(name: str) -> Any:
    kernel = getattr(kernels, name)
    keys = [key for key in _KEYS if key in kernel.arg_names]
    return triton.autotune(CONFIGS[name], keys, restore_value=_ADDS_TO[name])(kernel)
