"""The contrastive loss over grouped rows: its options, the choice of kernel, and its backward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._autograd.precision import at_least_float32, autocast_off
from sidegrad._kernels.strips import contrast_in_strips
from sidegrad._kernels.symmetric import MIN_TEMPERATURE, contrast_symmetric
from sidegrad._torch_private import transforms_active

MAX_ANCHORS = 2**18

# A float32 cosine is off by about 1e-7, and the temperature divides that error.
_FLOAT64_BELOW_TEMPERATURE = 0.01


@dataclass(frozen=True)
class Contrast:
    """One form of the loss. The public functions document the fields."""

    temperature: float
    sampled_anchors: int | None = None
    max_anchors: int = MAX_ANCHORS
    reduction: str = "mean"
    positives_inside_log: bool = False
    positives_in_denominator: bool = True

    def __post_init__(self) -> None:
        _checks.positive(self.temperature, "temperature")
        _checks.count(self.max_anchors, "max_anchors")
        _checks.one_of(self.reduction, ("mean", "sum"), "reduction")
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

    def loss(self, rows: Tensor, groups: Tensor, generator: torch.Generator | None) -> Tensor:
        """The loss of `rows` (n, features), whose `groups` lie in [0, n) or are -1 to ignore."""
        anchors = self.anchors(len(rows))
        rows = at_least_float32(rows)
        if rows.numel() == 0:
            return rows.sum()
        temperature = float(self.temperature)
        sample = None if anchors == len(rows) else _sample(rows, anchors, generator)
        form = (groups, sample, temperature, self.positives_inside_log)
        with autocast_off(rows):
            precise = rows.double() if temperature < _FLOAT64_BELOW_TEMPERATURE else rows
            z = _unit(precise.where(groups[:, None] >= 0, 0))
            total, counted = _summed(z, *form, self.positives_in_denominator)
        if self.reduction == "mean":
            return (total / counted.clamp(min=1)).to(rows.dtype)
        return (total * (len(rows) / anchors)).to(rows.dtype)


def _sample(rows: Tensor, anchors: int, generator: torch.Generator | None) -> Tensor:
    device = rows.device if generator is None else generator.device
    chosen = torch.randperm(len(rows), generator=generator, device=device)[:anchors]
    return chosen.to(rows.device, non_blocking=chosen.is_cpu)


def _unit(rows: Tensor) -> Tensor:
    """Scale rows to length 1. A zero row stays zero and gets a zero gradient."""
    largest = rows.detach().abs().amax(1, keepdim=True)
    alive = largest != 0
    scaled = (rows / largest.where(alive, 1)).where(alive, 1)  # squares cannot overflow or vanish
    return (scaled / scaled.square().sum(1, keepdim=True).sqrt()).where(alive, 0).contiguous()


def _summed(z: Tensor, *form: Any) -> tuple[Tensor, Tensor]:
    if transforms_active():
        return _in_strips(z, *form, with_gradient=False)[:2]
    total, counted = _Summed.apply(z, z.requires_grad and torch.is_grad_enabled(), *form)
    return total, counted


def _scores_at_once(z: Tensor) -> int:
    """A host wants work that stays in cache; an accelerator wants few launches."""
    return 8 * 320**2 if z.is_cpu else 2**24


def _in_strips(
    z: Tensor, groups: Tensor, sample: Tensor | None, *form: Any, with_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    anchors = torch.arange(len(z), device=z.device) if sample is None else sample
    return contrast_in_strips(
        z, groups, anchors, *form, scores_at_once=_scores_at_once(z), with_gradient=with_gradient
    )


def _kernel(
    z: Tensor,
    with_gradient: bool,
    groups: Tensor,
    sample: Tensor | None,
    temperature: float,
    inside_log: bool,
    in_denominator: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if sample is None and in_denominator and not inside_log and temperature >= MIN_TEMPERATURE:
        return contrast_symmetric(
            z, groups, temperature, scores_at_once=_scores_at_once(z), with_gradient=with_gradient
        )
    form = (temperature, inside_log, in_denominator)
    return _in_strips(z, groups, sample, *form, with_gradient=with_gradient)


# torch.compile would unroll the loops over tiles, so it sees the kernel as one operator.
_kernel_op = torch.library.custom_op("sidegrad::contrast", _kernel, mutates_args=())


@_kernel_op.register_fake
def _(z: Tensor, with_gradient: bool, groups: Tensor, *form: Any) -> tuple[Tensor, Tensor, Tensor]:
    return z.new_empty(()), groups.new_empty(()), torch.empty_like(z)


class _Summed(torch.autograd.Function):
    """The kernels produce the gradient along with the loss, so no tile outlives the forward."""

    @staticmethod
    def forward(
        ctx: Any, z: Tensor, with_gradient: bool, groups: Tensor, sample: Tensor | None, *form: Any
    ) -> tuple[Tensor, Tensor]:
        kernel = _kernel_op if torch.compiler.is_compiling() else _kernel
        total, counted, gradient = kernel(z, with_gradient, groups, sample, *form)
        ctx.save_for_backward(gradient, z, groups, sample)
        ctx.mark_non_differentiable(counted)
        ctx.form = form
        return total, counted

    @staticmethod
    def backward(ctx: Any, grad_total: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradient, z, groups, sample = ctx.saved_tensors
        if torch.is_grad_enabled():  # create_graph: the gradient needs a graph of its own
            with autocast_off(z):
                gradient = _differentiable_gradient(z, groups, sample, *ctx.form)
        return grad_total * gradient, *[None] * (3 + len(ctx.form))


def _differentiable_gradient(z: Tensor, *form: Any) -> Tensor:
    total, _, _ = _in_strips(z, *form, with_gradient=False)
    return torch.autograd.grad(total, z, create_graph=True)[0]
