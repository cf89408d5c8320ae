"""Choose a kernel for the contrastive loss, and run it."""

import torch
from torch import Tensor

from sidegrad._kernels import gpu, native
from sidegrad._kernels.labels import label_groups
from sidegrad._kernels.rows import gradient_before_scaling, unit_rows
from sidegrad._kernels.strips import contrast_in_strips
from sidegrad._kernels.symmetric import MIN_TEMPERATURE, Passes, TiledPasses, contrast_symmetric
from sidegrad._torch.precision import at_least_float32, autocast_off

KERNELS = (*native.INSTRUCTIONS, "triton", "tiled", "strips")  # fastest first

# A float32 cosine is off by about 1e-7, and the temperature divides that error.
_FLOAT64_BELOW_TEMPERATURE = 0.01

_ONLY_PLAIN = f"serves only the default form, with all anchors and temperature >= {MIN_TEMPERATURE}"


def choose(rows: Tensor, temperature: float, plain: bool, forced: str | None) -> str:
    """The kernel for `rows`. `plain` means the default form of the loss, over all anchors."""
    if forced is not None:
        if (obstacle := _obstacle(forced, rows, temperature, plain)) is not None:
            raise ValueError(f'kernel="{forced}" {obstacle}. Pass kernel=None to have one chosen.')
        return forced
    for name in KERNELS:
        # Triton computes all scores again for each slice of features, so it takes at most two.
        suits = name != "triton" or (rows.is_cuda and rows.shape[1] <= 2 * gpu.WIDEST)
        if suits and _obstacle(name, rows, temperature, plain) is None:
            break
    return name


def settled(name: str, rows: Tensor) -> str:
    """`name`, or its fallback if it fails its check on this device."""
    if name != "triton":
        return name
    width = gpu.block_sizes(rows.shape[1])["WIDTH"]
    return name if gpu.proves_right(rows.device, rows.dtype, width) else "tiled"


def _obstacle(name: str, rows: Tensor, temperature: float, plain: bool) -> str | None:
    if name == "strips":
        return None
    if not plain or temperature < MIN_TEMPERATURE:
        return _ONLY_PLAIN
    if name == "tiled":
        return None
    if rows.dtype == torch.float64:
        return "computes in float32, and the input is float64"
    if name == "triton":
        return None if gpu.can_launch(rows) else "needs the triton package and a CUDA tensor"
    if not rows.is_cpu:
        return "needs a tensor on the CPU"
    if not native.SUPPORTED:
        return "was not built, since the install found no C++17 compiler"
    return None if name in native.SUPPORTED else "needs instructions that this CPU lacks"


def loss_and_gradient(
    rows: Tensor,
    labels: Tensor,
    sample: Tensor | None,
    temperature: float,
    mean: bool,
    inside_log: bool,
    in_denominator: bool,
    name: str,
    with_gradient: bool,
) -> tuple[Tensor, Tensor]:
    """The loss, and its gradient for `rows` if asked, both in at least float32."""
    if name in native.INSTRUCTIONS:
        if type(rows) is Tensor and type(labels) is Tensor:
            return native.contrast_native(name, rows, labels, temperature, mean, with_gradient)
        name = "tiled"  # a subclass may have no memory of its own
    with autocast_off(rows):
        groups = label_groups(labels)
        kept = _kept(rows, groups, temperature)
        z = unit_rows(kept)
        if name == "strips":
            form = (temperature, inside_log, in_denominator)
            total, counted, gradient = _in_strips(z, groups, sample, *form, with_gradient)
        else:
            passes: Passes
            if settled(name, rows) == "triton":
                passes = gpu.TritonPasses(rows, z, groups, temperature)
            else:
                passes = TiledPasses(z, groups, temperature, scores_at_once=_scores_at_once(z))
            total, counted, gradient = contrast_symmetric(
                z, groups, temperature, passes, with_gradient=with_gradient
            )
        divisor = _divisor(rows, sample, counted, mean)
        if with_gradient:
            gradient = gradient_before_scaling(gradient, kept, z).div_(divisor)
    dtype = torch.promote_types(rows.dtype, torch.float32)
    return (total / divisor).to(dtype), gradient.to(dtype).contiguous()


def differentiable_loss(
    rows: Tensor,
    labels: Tensor,
    sample: Tensor | None,
    temperature: float,
    mean: bool,
    inside_log: bool,
    in_denominator: bool,
) -> Tensor:
    """The loss in plain torch operations, for transforms and higher derivatives."""
    with autocast_off(rows):
        groups = label_groups(labels)
        z = unit_rows(_kept(rows, groups, temperature))
        form = (temperature, inside_log, in_denominator)
        total, counted, _ = _in_strips(z, groups, sample, *form, False)
    loss = total / _divisor(rows, sample, counted, mean)
    return loss.to(torch.promote_types(rows.dtype, torch.float32))


def _kept(rows: Tensor, groups: Tensor, temperature: float) -> Tensor:
    rows = rows.double() if temperature < _FLOAT64_BELOW_TEMPERATURE else at_least_float32(rows)
    return rows.where(groups[:, None] >= 0, 0)


def _divisor(rows: Tensor, sample: Tensor | None, counted: Tensor, mean: bool) -> Tensor | float:
    """A sum over sampled anchors is scaled up to estimate the whole."""
    if mean:
        return counted.clamp(min=1)
    return 1.0 if sample is None else len(sample) / len(rows)


def _scores_at_once(z: Tensor) -> int:
    """A host wants work that stays in cache; an accelerator wants few launches."""
    return 8 * 320**2 if z.is_cpu else 2**24


def _in_strips(
    z: Tensor,
    groups: Tensor,
    sample: Tensor | None,
    temperature: float,
    inside_log: bool,
    in_denominator: bool,
    with_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    anchors = torch.arange(len(z), device=z.device) if sample is None else sample
    form = (temperature, inside_log, in_denominator)
    return contrast_in_strips(
        z, groups, anchors, *form, scores_at_once=_scores_at_once(z), with_gradient=with_gradient
    )
