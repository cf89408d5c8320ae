"""Whether the Triton kernels can run, and have passed their check on the device."""

import os
import warnings
from collections.abc import Callable, Hashable, Iterable
from importlib.util import find_spec

import torch
from torch import Tensor

from sidegrad._kernels.form import COLD_BELOW, Build, Form
from sidegrad._kernels.rows import logit_errors
from sidegrad._kernels.strips import contrast_in_strips
from sidegrad._torch.capture import is_capturing
from sidegrad._torch.precision import autocast_off

INSTALLED = find_spec("triton") is not None

verdicts: dict[Hashable, bool] = {}  # facts about the device, found once


def can_launch(rows: Tensor) -> bool:
    return INSTALLED and (rows.is_cuda or os.environ.get("TRITON_INTERPRET") == "1")


def is_quick(rows: Tensor) -> bool:
    """Whether Triton uses tensor cores there. Older GPUs also lack the shared memory."""
    return rows.is_cuda and _capability(rows.device.index) >= 8


@torch.compiler.assume_constant_result
def _capability(index: int) -> int:
    return torch.cuda.get_device_capability(index)[0]


def contrast_triton(
    rows: Tensor, labels: Tensor, form: Form, with_gradient: bool, build: Build | None = None
) -> tuple[Tensor, Tensor]:
    from sidegrad._kernels.triton import launch  # importing triton is slow

    with torch.cuda.device(rows.device.index if rows.is_cuda else -1):
        return launch.contrast(rows, labels, form, build or form.build(rows), with_gradient)


def logit_errors_triton(
    logits: Tensor, labels: Tensor, teacher: Tensor | None, temperature: float, boost: float
) -> tuple[Tensor, Tensor]:
    from sidegrad._kernels.triton.logits import errors

    with torch.cuda.device(logits.device.index if logits.is_cuda else -1):
        return errors(logits, labels, teacher, temperature, boost)


def trusted(rows: Tensor, form: Form) -> bool:
    """Whether the contrastive kernels' build for `rows` and `form` is right."""
    build = form.build(rows)

    def results() -> Iterable[tuple[Tensor, Tensor]]:
        trial = _numbers(rows, rows.dtype, 70, build.width * (1 + build.kept))
        labels = torch.arange(70, device=rows.device) % 9 - 100
        small = Form(67, COLD_BELOW / 2 if build.cold else 0.1, *form[2:])
        found = contrast_triton(trial, labels, small, True, build)
        return zip(found, contrast_in_strips(trial.double(), labels, small, True), strict=True)

    advice = 'The contrastive loss uses plain torch there. Pass kernel="strips" to skip the check.'
    return _proved(rows, rows.dtype, build, results, 1e-4 if build.split else 5e-3, advice)


def fuses_logits(rows: Tensor, dtype: torch.dtype, teacher: Tensor | None) -> bool:
    """Whether `logit_errors_triton` supports logits of `dtype` on the device of `rows`."""
    if not (INSTALLED and _is_plain_cuda(rows)) or dtype == torch.float64:
        return False
    kind = None if teacher is None else teacher.dtype

    def results() -> Iterable[tuple[Tensor, Tensor]]:
        logits, labels = _numbers(rows, dtype, 3, 5001), torch.arange(3, device=rows.device) * 100
        rest = labels - 100, None if kind is None else logits.flip(1).to(kind), 1.0, 256.0
        expected = logit_errors(logits.double(), *rest)
        return zip(logit_errors_triton(logits, *rest), expected, strict=True)

    tolerance = max(1e-4, 2 * torch.finfo(dtype).eps)
    return _proved(rows, dtype, kind, results, tolerance, "Logits use plain torch there.")


def _is_plain_cuda(rows: Tensor) -> bool:
    return rows.is_cuda and type(rows) in (Tensor, torch.nn.Parameter)


def _numbers(like: Tensor, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
    steps = torch.arange(rows * columns, dtype=torch.float32, device=like.device)
    return steps.square().sin().view(rows, columns).to(dtype)


def _proved(
    rows: Tensor,
    dtype: torch.dtype,
    build: Hashable,
    results: Callable[[], Iterable[tuple[Tensor, Tensor]]],
    tolerance: float,
    advice: str,
) -> bool:
    """Compare a build with plain torch in float64, once. That waits for the device."""
    key = rows.device, dtype, build
    if key in verdicts or is_capturing(rows):
        return verdicts.get(key, False)
    try:
        with torch.no_grad(), autocast_off(rows):
            for ours, right in results():
                if not (ours - right).norm() <= tolerance * right.norm():
                    raise ArithmeticError("its result differs from plain torch's")
    except torch.OutOfMemoryError:  # which says nothing of the build, so it is tried again
        return False
    except Exception as error:  # a compiler or a driver may raise anything
        verdicts[key] = False
        where = f"on {rows.device} for {dtype} ({error})"
        message = f"sidegrad's Triton kernel failed its check {where}. {advice}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return verdicts.setdefault(key, True)
