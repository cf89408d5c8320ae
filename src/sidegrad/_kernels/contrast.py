"""The contrastive loss over labelled rows: its options and its backward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels import choice
from sidegrad._torch.precision import at_least_float32
from sidegrad._torch.private import refuse_fullgraph, transforms_active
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

    def anchors(self, rows: int) -> int:
        """How many of `rows` rows serve as anchors. Refuses work beyond the limit."""
        anchors = rows if self.sampled_anchors is None else min(rows, self.sampled_anchors)
        if anchors * rows > self.max_anchors**2:
            fits = min(4096, max(1, self.max_anchors**2 // rows))
            raise ValueError(
                f"Expected at most the work of max_anchors={self.max_anchors:,} anchors, found "
                f"{anchors:,} anchors to compare with {rows:,} rows; time is quadratic in anchors. "
                f"Pass sampled_anchors={fits} to estimate the loss from a random sample, or raise "
                "max_anchors."
            )
        return anchors

    def kernel_for(self, rows: Tensor) -> str:
        """The name of the kernel that serves `rows`."""
        if transforms_active():
            return "strips"
        whole = self.sampled_anchors is None or self.sampled_anchors >= len(rows)
        plain = whole and self.positives_in_denominator and not self.positives_inside_log
        name = choice.choose(rows, self.temperature, plain, self.kernel)
        return name if torch.compiler.is_compiling() else choice.settled(name, rows)

    def loss(
        self, rows: Tensor, labels: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, str | None]:
        """The loss of `rows` (n, features) with int64 `labels` beside them, and the kernel used."""
        anchors = self.anchors(len(rows))
        if rows.numel() == 0:
            return at_least_float32(rows).sum(), None
        sample = None if anchors == len(rows) else _sample(rows, anchors, generator)
        options = (self.positives_inside_log, self.positives_in_denominator)
        form = (labels, sample, float(self.temperature), self.reduction == "mean", *options)
        name = self.kernel_for(rows)
        if transforms_active():
            return choice.differentiable_loss(rows, *form), name
        with_gradient = rows.requires_grad and torch.is_grad_enabled()
        return _Loss.apply(rows, *form, name, with_gradient), name


def _sample(rows: Tensor, anchors: int, generator: torch.Generator | None) -> Tensor:
    if generator is not None:
        refuse_fullgraph("sampled_anchors draws outside compiled graphs. Use fullgraph=False.")
        generator = generator_on(rows.device, generator)
    device = rows.device if generator is None else generator.device
    chosen = torch.randperm(len(rows), generator=generator, device=device)[:anchors]
    return chosen.to(rows.device)


# torch.compile would unroll the loops over tiles, so it sees the kernel as one operator.
_kernel_op = torch.library.custom_op(
    "sidegrad::contrast", choice.loss_and_gradient, mutates_args=()
)


@_kernel_op.register_fake
def _(rows: Tensor, *form: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(rows.dtype, torch.float32)
    return rows.new_empty((), dtype=dtype), rows.new_empty(rows.shape, dtype=dtype)


class _Loss(torch.autograd.Function):
    """The kernels produce the gradient along with the loss, so no tile outlives the forward."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, labels: Tensor, sample: Tensor | None, *form: Any
    ) -> Tensor:
        kernel = _kernel_op if torch.compiler.is_compiling() else choice.loss_and_gradient
        loss: Tensor
        loss, gradient = kernel(rows, labels, sample, *form)
        ctx.save_for_backward(gradient, rows, labels, sample)
        ctx.form = form
        return loss

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        gradient, rows, labels, sample = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph: the gradient needs a graph of its own
            loss = choice.differentiable_loss(rows, labels, sample, *ctx.form[:-2])
            (gradient,) = torch.autograd.grad(loss, rows, create_graph=True)
        return (grad_loss * gradient).to(rows.dtype), *[None] * (2 + len(ctx.form))
