"""A step that one compiled graph holds. Its losses are evaluated in forward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sidegrad._compiled import outputs
from sidegrad._compiled.overwriting import keep_overwritten_inputs
from sidegrad._compiled.tracing import follow_side_effects
from sidegrad._engine import term
from sidegrad._engine.local_loss import LocalLoss
from sidegrad._engine.run import Run
from sidegrad._engine.scale import Factor, Weighted, mean_of, seeds
from sidegrad._engine.share import Weight
from sidegrad._engine.site import Site
from sidegrad._engine.step import Step
from sidegrad._engine.ties import total
from sidegrad._loop.loop import loops_of_weights
from sidegrad._loop.report import BackwardReport
from sidegrad._torch.capture import outside_graphs
from sidegrad._torch.compiling import break_graph


class TracedStep(Step):
    """`handle` is a tensor through which the compiled backward finds the loop."""

    is_traced = True

    def __init__(self, handle: Tensor, *args: Any) -> None:
        super().__init__(*args)
        self.handle, self.number = handle, outputs.begin_call()

    def enter(self, run: Run) -> None:
        follow_side_effects()
        super().enter(run)

    def end_view(self, output: Any) -> Any:
        follow_side_effects()
        return super().end_view(output)

    def finish(self, output: Any) -> Any:
        for site in self.sites:
            if (
                site.place.may_skip
                and site.place.may_run_in_pieces
                and site.name not in self.totals
            ):
                break_graph(
                    f"{site.label} was not called, but the model may have called its layers one "
                    "by one, which only an eager call can see. Use fullgraph=False."
                )
        output = super().finish(output)
        outputs.end_call(self.number)
        return output

    def weight_of(self, site: Site) -> Weight | None:
        weights = self.options.weights
        if weights is None or site.reach is None:
            return site.state.weight_to_trace
        return weights.get(site.name)

    def _wiring(self, run: Run, weight: Weight) -> None:
        """The compiler decides what to copy."""

    def _pass_over(self, run: Run) -> None:
        """The compiler decides what to save."""

    def _keep(self, loss: LocalLoss, run: Run) -> None:
        """The run has made a copy."""

    def _wait_or_evaluate(self) -> tuple[list[Tensor], list[Weighted]]:
        return self._evaluate_all()

    def _evaluate(self, loss: LocalLoss) -> Tensor:
        value = term.evaluate(loss.prepared(), loss.local, loss.layer_input, loss.unpack)
        follow_side_effects()
        return value

    def _end_tracking(self) -> None:
        keep_overwritten_inputs()

    def _reporting(self, loss: Tensor) -> Tensor:
        return delivered([loss], None, 1.0, self.handle, self._report(), self.number)[0]

    def _leaks(self, loss: LocalLoss) -> bool:
        """The graph cannot be read yet."""
        return bool(loss.local.requires_grad)

    def _tied(
        self,
        outputs: list[Tensor],
        placeholders: list[Tensor],
        losses: list[Weighted],
        report: BackwardReport,
    ) -> Sequence[Tensor]:
        loss = total(self.losses, self.losses[-1].device), 1.0, report.layer
        multiplier = self.gate.multiplier
        factor = None if multiplier.is_late and self.findings.count else multiplier.value
        return delivered(outputs, loss, factor, self.handle, report, self.number)


def delivered(
    tensors: list[Tensor],
    loss: Weighted | None,
    factor: Factor | None,
    handle: Tensor,
    report: BackwardReport,
    number: int,
) -> Sequence[Tensor]:
    """Copies of `tensors`, whose backward reports to the loop, and starts any `loss`, once.

    With no `factor`, they are the model's own losses, and their gradient gives it.
    """
    is_late, factor = factor is None, 1.0 if factor is None else factor
    start = None if loss is None else seeds([loss], factor)[0]
    value = None if loss is None else loss[0]
    scale = handle.new_ones((), dtype=torch.float32).detach() * factor
    return _Delivered.apply((is_late, number, *report), handle, scale, start, value, *tensors)  # type: ignore[no-any-return]


class _Delivered(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        about: object,
        handle: Tensor,
        scale: Tensor,
        start: Tensor | None,
        loss: Tensor | None,
        *tensors: Tensor,
    ) -> Any:
        ctx.about = about
        ctx.save_for_backward(handle, scale, start)
        return tuple([tensor.clone() for tensor in tensors])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        handle, scale, start = ctx.saved_tensors
        is_late, *about = ctx.about
        first = grads[0] if start is None else start
        if is_late:
            first = first * mean_of(grads).to(first)
        reported = _report_op(list(grads), first, handle, scale, *about)
        if start is None:
            return None, None, None, None, None, reported
        return None, None, None, None, reported, *grads


def _tell_loops(
    grads: list[Tensor],
    start: Tensor,
    handle: Tensor,
    scale: Tensor,
    number: int,
    layer: str,
    has_number: bool,
    has_scaler: bool,
    has_open_input: bool,
    leaking: str,
    stacked: str,
    is_awaited: bool,
) -> Tensor:
    """`start`, after the checks of the training loop.

    `handle` is a wrapper's, or else a layer's weight.
    """
    if outputs.is_unused(number):  # check the gradients too, since that test misses in-place writes
        return start * torch.stack([grad.any().to(start.device) for grad in grads]).any()
    known = vars(handle).get("loop")
    with torch.inference_mode(False):
        loops = [known()] if known is not None else loops_of_weights(handle)
    flags = has_number, has_scaler, has_open_input, leaking, stacked, is_awaited
    for loop in filter(None, loops):
        loop.in_backward(BackwardReport(layer, *flags), scale.clone())
    return start.clone()


_report_op = outside_graphs("sidegrad::report_backward", _tell_loops)
_report_op.register_fake(lambda grads, start, *_: torch.empty_like(start))
