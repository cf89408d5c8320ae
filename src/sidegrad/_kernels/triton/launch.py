"""Launch the kernels of the contrastive loss in their order, and tune them."""

import math
import warnings
from typing import Any

import torch
import triton
from torch import Tensor

from sidegrad._kernels.form import Build, Form, scores_to_keep
from sidegrad._kernels.triton import layout, linear, passes
from sidegrad._torch.capture import is_capturing

PADDED_ROWS = 128  # every block of rows divides this
PROGRAMS = 528  # at least so many for a pass: four for each multiprocessor of an H100
TUNED_FROM = 2048  # rows; fewer are bound by launches
SETTLED_ROWS = 1024
_TOLERANCE = 5e-3

_fastest: dict[tuple[Any, ...], Any] = {}  # facts about the device, found once


def configs(kernel: object, values: dict[str, Any]) -> list[Any]:
    """The block sizes to try. The first is used where nothing is tuned, and fits any GPU."""
    if kernel is passes.keep_products or (kernel is passes.add_push and values["KEPT"]):
        sizes = [(64, 32, 4, 3), (128, 32, 8, 3), (128, 64, 8, 3)]
    elif values["WIDTH"] > 64 or values["COLD"]:
        sizes = [(64, 32, 4, 2), (128, 32, 8, 3), (128, 64, 8, 2)]
    else:
        sizes = [(64, 64, 4, 3), (128, 64, 8, 3), (128, 64, 4, 3)]
    return [
        triton.Config({"ROWS": rows, "COLUMNS": columns}, num_warps=warps, num_stages=stages)
        for rows, columns, warps, stages in sizes
    ]


def contrast(
    rows: Tensor, labels: Tensor, form: Form, build: Build, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    """A call that tunes checks the winners against the first block sizes, which are proved."""
    inputs = rows, labels, form, build, with_gradient
    tuned: dict[Any, Any] = {}
    found = _contrast(*inputs, tuned)
    if not tuned:
        return found
    winners = {key: _fastest.pop(key) for key in tuned}
    _fastest.update(tuned)
    expected = _contrast(*inputs, {})
    _fastest.update(winners)
    pairs = list(zip(_contrast(*inputs, {}), expected, strict=True))[: 1 + with_gradient]
    if all((ours - right).norm() <= _TOLERANCE * right.norm() for ours, right in pairs):
        return found
    if all(right.isfinite().all() for _, right in pairs):
        message = "sidegrad's tuned Triton kernel failed its check, so it keeps the first blocks."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        _fastest.update(tuned)
    else:  # such rows prove nothing, so a later call tunes again
        for key in tuned:
            del _fastest[key]
    return expected


def _contrast(
    rows: Tensor,
    labels: Tensor,
    form: Form,
    build: Build,
    with_gradient: bool,
    untuned: dict[Any, Any],
) -> tuple[Tensor, Tensor]:
    """`untuned` receives the first block sizes of each kernel that this call tunes."""
    labels = labels.contiguous()
    values = arguments(rows.resolve_neg().contiguous(), labels, form, build)
    count, span, slices = values["count"], values["span"], values["FEATURES"] // values["WIDTH"]
    strips = [{"start": s, "stop": min(s + span, len(rows))} for s in range(0, count, span)]

    def launch(kernel: Any, height: int, times: int = 1, **more: Any) -> None:
        """One program for each block of `height` rows, so many `times`."""
        given = values | more
        given = {key: given[key] for key in kernel.arg_names if key in given}
        given["enable_fp_fusion"] = True

        def grid(sizes: dict[str, Any]) -> tuple[int]:
            across = times // sizes["ROWS"] if kernel is passes.keep_products else times
            return (-(-height // sizes["ROWS"]) * across,)

        if "ROWS" in given:
            kernel[grid](**given)
            return
        key = kernel.__name__, rows.device, build, count.bit_length(), slices.bit_length()
        if key not in _fastest and _tunes(rows):
            # This is the first strip, so the trials overwrite and add nothing.
            tuner = triton.autotune(configs(kernel, values), [])(kernel)
            try:
                tuner[grid](**given)
            except torch.OutOfMemoryError:  # its timer needs 256 MB to clear the cache
                _fastest[key] = configs(kernel, values)[0]
            else:
                _fastest[key], untuned[key] = tuner.best_config, configs(kernel, values)[0]
                return
        tuned = None if torch.are_deterministic_algorithms_enabled() else _fastest.get(key)
        kernel[grid](**given, **(tuned or configs(kernel, values)[0]).all_kwargs())

    def split(buffer: Tensor) -> dict[str, int]:
        return {"length": _padded(-(-span // len(buffer)))}

    sums, push = values["sums"], values["push"][: len(values["push"]) - build.lean]
    launch(linear.prepare, count, ROWS=16)
    if build.lean:
        values["ranked"], values["order"] = labels.sort(stable=True)
        launch(linear.sum_labels, len(rows), ROWS=32)
        launch(linear.pull_labels, count, ROWS=16)
    for strip in strips:
        if values["KEPT"]:
            launch(passes.keep_products, count, _padded(strip["stop"] - strip["start"]), **strip)
        launch(passes.add_sums, form.anchors, len(sums), **strip, **split(sums))
    launch(linear.settle, count, parts=len(sums), ROWS=SETTLED_ROWS)
    if with_gradient:
        for strip in strips:
            columns = _padded(strip["stop"] - strip["start"])
            if len(strips) > 1:
                launch(passes.keep_products, count, columns, **strip)
            if values["KEPT"]:
                launch(passes.keep_weights, count, columns // 64, **strip, ROWS=32, COLUMNS=64)
            launch(passes.add_push, count, len(push) * slices, **strip, **split(push))
        launch(linear.finish, len(rows), parts=len(values["push"]), ROWS=16)
    totals = values["totals"]
    return totals[0] if len(totals) == 1 else totals.sum(0), values["gradient"]


def arguments(rows: Tensor, labels: Tensor, form: Form, build: Build) -> dict[str, Any]:
    """What the kernels take, by name."""
    given, features = rows.shape
    count, padded = _padded(given), features + -features % build.width
    fitting = scores_to_keep(rows) * (1 if build.split else 2) // count // PADDED_ROWS * PADDED_ROWS
    span = min(count, max(PADDED_ROWS, fitting)) if build.kept else count

    def new(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return rows.new_empty(shape, dtype=dtype)

    def parts(programs: int) -> int:
        """Into how many parts a strip's columns go. Each has at least two blocks."""
        wanted = max(1, min(-(-PROGRAMS // programs), span // (2 * PADDED_ROWS)))
        return -(-span // _padded(-(-span // wanted)))

    high, kind = new(count, padded, dtype=torch.half), torch.float32 if build.split else torch.half
    push = new(parts(count // PADDED_ROWS * padded // build.width) + build.lean, count, padded)
    sums = new(parts(_padded(form.anchors) // PADDED_ROWS), layout.SUM_LINES.value, count)
    values = {
        **{"rows": rows, "labels": labels, "given": given, "features": features},
        **{"high": high, "low": torch.empty_like(high) if build.split else high},
        **{"groups": labels.new_empty(count), "state": new(layout.STATE_LINES, count)},
        **{
            "sums": sums,
            "push": push,
            "kept": new(count, span, dtype=kind) if build.kept else high,
        },
        **{"totals": new(-(-count // SETTLED_ROWS), 2), "gradient": new(given, features)},
        **{"count": count, "span": span, "anchors": form.anchors, "temperature": form.temperature},
        **{"scale": math.log2(math.e) / form.temperature / layout.UNIT.value**2},
        **{name.upper(): value for name, value in build._asdict().items()},
        "FEATURES": padded,
    }
    if build.lean:
        values |= {"leaders": new(count, dtype=torch.int32), "sizes": new(count), "pull": push[-1]}
        values["together"] = new(2, count, padded)
    return values


def _padded(rows: int) -> int:
    return rows + -rows % PADDED_ROWS


def _tunes(rows: Tensor) -> bool:
    """Another run may find other blocks fastest, and so add in another order."""
    free = not torch.are_deterministic_algorithms_enabled() and not is_capturing(rows)
    return free and rows.is_cuda and len(rows) >= TUNED_FROM
