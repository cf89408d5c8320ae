"""Refuse the step of a `GradScaler` whose factor the local gradient lacks."""

import math
from typing import NamedTuple

from torch import Tensor
from torch.amp import GradScaler

from sidegrad._loop.report import BackwardReport
from sidegrad._text import OTHER_WAY
from sidegrad._torch import private
from sidegrad._torch.capture import is_capturing


class _Unscaled(NamedTuple):
    report: BackwardReport
    factor: float | Tensor
    passes: int  # of the step, so far


class ScalerCheck:
    def __init__(self) -> None:
        self.call: _Unscaled | None = None  # one of the latest pass that was given no scaler
        self.ratio: float | None = None  # of its factor to the scaler's, when it last was right

    def begin_pass(self) -> None:
        self.call = None

    def in_backward(self, report: BackwardReport, factor: float | Tensor, passes: int) -> None:
        if not report.has_scaler and (self.call is None or not report.has_number):
            self.call = _Unscaled(report, factor, passes)

    def before_step(self) -> None:
        if self.call is None or (scaler := private.stepping_scaler()) is None:
            return
        if not (self.call.report.has_number and self._holds_factor(self.call, scaler)):
            raise RuntimeError(
                f"{self.call.report.layer}: a GradScaler has unscaled the gradients, but its "
                "factor is not in the call's local_scale. Call net(..., local_scale=scaler), or "
                f"with accumulation net(..., local_scale=(scaler, 1 / batches)). {OTHER_WAY}"
            )

    def _holds_factor(self, call: _Unscaled, scaler: GradScaler) -> bool:
        """Over a step, the factors add up to about the scaler's, or else to about 1.

        A float that holds it has come from `get_scale()`, which waits for the device anyway. A
        tensor is read once.
        """
        if isinstance(call.factor, Tensor) and (
            self.ratio is not None or is_capturing(call.factor)
        ):
            return True
        factor, scale = abs(float(call.factor)), scaler.get_scale()
        if factor == 0:
            return True
        is_nearer = (factor * call.passes) ** 2 >= scale and (factor > 1 or scale <= call.passes)
        if is_nearer or scale == 1 or math.isclose(factor / scale, self.ratio or 0):
            self.ratio = factor / scale
            return True
        return False
