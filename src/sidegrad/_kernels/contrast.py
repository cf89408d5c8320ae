"""The contrastive loss over labelled rows: its options and its backward."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels import choice
from sidegrad._kernels.form import FLOAT64_BELOW, Form
from sidegrad._kernels.strips import contrast_in_strips
from sidegrad._torch.capture import outside_graphs
from sidegrad._torch.compiling import break_graph, changing, uncompiled
from sidegrad._torch.precision import at_least_float32, autocast_off
from sidegrad._torch.private import quick_apply, transforms_active, unwrapped
from sidegrad._torch.randomness import generator_on

MAX_ANCHORS = 2**18


@dataclass(frozen=True)
class Contrast:
    """One form of the loss. The public functions document the fields."""

    temperature: float
    sampled_anchors: int | None = None
    max_anchors: int = MAX_ANCHORS
    kernel: str | None = None
    reduction: str = "mean"
    positives_inside_log: bool = False
    positives_in_denominator: bool = True

    def __post_init__(self) -> None:
        _checks.positive(self.temperature, "temperature")
        _checks.count(self.max_anchors, "max_anchors")
        _checks.one_of(self.reduction, ("mean", "sum"), "reduction")
        if self.kernel is not None:
            _checks.one_of(self.kernel, choice.KERNELS, "kernel")
        if self.sampled_anchors is not None:
            _checks.count(self.sampled_anchors, "sampled_anchors")

    def allows(self, rows: int) -> bool:
        return min(rows, self.sampled_anchors or rows) * rows <= self.max_anchors**2

    def anchors(self, rows: int) -> int:
        """How many of `rows` rows are anchors. Refuses work beyond the limit."""
        anchors = rows if self.sampled_anchors is None else min(rows, self.sampled_anchors)
        if not self.allows(rows):
            fits = min(4096, max(1, self.max_anchors**2 // rows))
            raise ValueError(
                f"The contrastive loss is limited to the work of max_anchors={self.max_anchors:,} "
                f"anchors, found {anchors:,} anchors to compare with {rows:,} rows; time is "
                f"quadratic in anchors. Pass sampled_anchors={fits} to estimate the loss from a "
                "random sample, or raise max_anchors."
            )
        return anchors

    def kernel_for(self, rows: Tensor) -> str:
        """The name of the kernel for `rows`."""
        if transforms_active():
            return "strips"
        form = self._form(len(rows))
        name = choice.choose(rows, form, self.kernel)
        return name if torch.compiler.is_compiling() else choice.settled(name, form, rows)

    def loss(
        self, rows: Tensor, labels: Tensor, generator: torch.Generator | None, shared: bool = False
    ) -> tuple[Tensor, str | None]:
        """The loss of `rows` (n, features) with int64 `labels` beside them, and the kernel used.

        `shared` says that all ranks make this call with the same rows, so they can split the work.
        """
        form = self._form(self.anchors(len(rows)))
        if rows.numel() == 0:
            return at_least_float32(rows).sum(), None
        if form.anchors < len(rows):
            order = _shuffled(rows, generator)
            rows, labels, shared = rows.index_select(0, order), labels[order], False
        name, mean = self.kernel_for(rows), self.reduction == "mean"
        if transforms_active():
            return _differentiable_loss(rows, labels, form, mean), name
        with_gradient = rows.requires_grad and torch.is_grad_enabled()
        apply = _apply_uncompiled if shared else apply_loss
        if (temperature := None if shared else changing(self.temperature)) is not None:
            is_cold = self.temperature < FLOAT64_BELOW  # all that the graph needs to know of it
            form = form._replace(temperature=FLOAT64_BELOW / 2 if is_cold else 1.0)
        return apply(rows, labels, temperature, name, with_gradient, mean, shared, *form), name

    def _form(self, anchors: int) -> Form:
        options = self.positives_inside_log, self.positives_in_denominator
        return Form(anchors, float(self.temperature), *options)


def _shuffled(rows: Tensor, generator: torch.Generator | None) -> Tensor:
    if generator is not None:
        if torch.compiler.is_dynamo_compiling():
            break_graph(
                "sampled_anchors draws its random numbers outside compiled graphs. Use "
                "fullgraph=False."
            )
        generator = generator_on(rows, generator)
    device = rows.device if generator is None else generator.device
    return torch.randperm(len(rows), generator=generator, device=device).to(rows.device)


def _divisor(totals: Tensor, rows: Tensor, anchors: int, mean: bool) -> Tensor:
    """A sum over sampled anchors is scaled up to estimate the whole."""
    return totals[1].clamp(min=1) if mean else totals.new_full((), anchors / len(rows))


def _differentiable_loss(rows: Tensor, labels: Tensor, form: Form, mean: bool) -> Tensor:
    """The loss in plain torch operations, for transforms and higher derivatives."""
    with autocast_off(rows):
        totals, _ = contrast_in_strips(rows, labels, form, False)
    loss = totals[0] / _divisor(totals, rows, form.anchors, mean)
    return loss.to(torch.promote_types(rows.dtype, torch.float32))


def _run_on_all_ranks(
    name: str, with_gradient: bool, rows: Tensor, labels: Tensor, anchors: int, *options: Any
) -> tuple[Tensor, Tensor]:
    """Each rank takes its own equal part of the rows as anchors, and the results are added up."""
    own = anchors // dist.get_world_size()
    start = own * dist.get_rank()
    rolled = rows.roll(-start, 0), labels.roll(-start)
    totals, gradient = choice.run(name, with_gradient, *rolled, own, *options)
    both = torch.cat([totals, gradient.roll(start, 0).flatten()]) if with_gradient else totals
    dist.all_reduce(both)
    return both[:2], both[2:].view(rows.shape) if with_gradient else gradient


def _run(
    name: str,
    with_gradient: bool,
    rows: Tensor,
    labels: Tensor,
    changing: Tensor | None,
    anchors: int,
    temperature: float,
    inside_log: bool,
    in_denominator: bool,
) -> tuple[Tensor, Tensor]:
    form = anchors, temperature if changing is None else float(changing), inside_log, in_denominator
    return choice.run(name, with_gradient, rows, labels, *form)


# torch.compile would unroll the loops over tiles, so it sees the kernel as one operator.
_kernel_op = torch.library.custom_op("sidegrad::contrast", _run, mutates_args=())
# It reads a temperature that changes on the host, which a replay would not do again.
_scheduled_op = outside_graphs("sidegrad::scheduled_contrast", _run)


def _forms(name: str, with_gradient: bool, rows: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    dtype = Form(*rest[2:]).working_type(rows)
    return rows.new_empty((2,), dtype=dtype), rows.new_empty(rows.shape, dtype=dtype)


_kernel_op.register_fake(_forms)
_scheduled_op.register_fake(_forms)


class _Loss(torch.autograd.Function):
    """The kernels produce the gradient along with the loss, so no tile outlives the forward."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, labels: Tensor, temperature: object, *options: Any
    ) -> Tensor:
        name, with_gradient, mean, shared, *form = options
        if torch.compiler.is_compiling() and not shared:
            op = _kernel_op if temperature is None else _scheduled_op
            totals, gradient = op(name, with_gradient, rows, labels, temperature, *form)
        else:
            run: Any = _run_on_all_ranks if shared else choice.run
            totals, gradient = run(name, with_gradient, rows, labels, *form)
        divisor = _divisor(totals, rows, form[0], mean)
        ctx.save_for_backward(gradient, divisor, rows, labels)
        ctx.options = options
        loss: Tensor = totals[0] / divisor
        # If this were the same tensor again, torch 2.11 would compile its gradient to zero.
        return loss.to(torch.promote_types(rows.dtype, torch.float32), copy=True)

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradient, divisor, rows, labels = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph: the gradient needs a graph of its own
            _, _, mean, _, *form = ctx.options
            loss = _differentiable_loss(rows, labels, Form(*form), mean)
            (gradient,) = torch.autograd.grad(loss, rows, grad_loss, create_graph=True)
        else:
            gradient = (grad_loss / divisor * gradient).to(rows.dtype)
        return gradient, *[None] * (2 + len(ctx.options))


_apply_quickly = quick_apply(_Loss)


def apply_loss(rows: Tensor, *arguments: object) -> Any:
    return _apply_quickly(unwrapped(rows), *arguments)


@uncompiled("Gathering from other ranks runs outside compiled graphs. Use fullgraph=False.")
def _apply_uncompiled(*arguments: object) -> Any:
    return _Loss.apply(*arguments)
