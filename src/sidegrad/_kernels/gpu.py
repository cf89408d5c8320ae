"""Launch the Triton kernel, once it has proved itself on the device."""

import math
import os
import warnings
from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from sidegrad._kernels.rows import unit_rows
from sidegrad._kernels.symmetric import TiledPasses, contrast_symmetric

INSTALLED = find_spec("triton") is not None

# Each further slice of this many features computes all scores again.
WIDEST = 128


def can_launch(rows: Tensor) -> bool:
    return INSTALLED and (rows.is_cuda or os.environ.get("TRITON_INTERPRET") == "1")


def block_sizes(features: int) -> dict[str, int]:
    width = min(max(16, 1 << (features - 1).bit_length()), WIDEST)
    return {"BLOCK": 64, "DEPTH": min(width, 32), "WIDTH": width}


class TritonPasses:
    """The passes for `z = unit_rows(rows)`, computed from `rows` if they are in half precision."""

    def __init__(self, rows: Tensor, z: Tensor, groups: Tensor, temperature: float) -> None:
        self.groups, self.scale = groups.contiguous(), math.log2(math.e) / temperature
        self.rows, self.inverse_lengths = z, z.new_ones(len(z))
        if rows.element_size() == 2:
            wide = rows.float().where(groups[:, None] >= 0, 0)
            if rows.dtype == torch.bfloat16:  # an exact scaling, after which no product overflows
                exponents = wide.abs().amax(1, keepdim=True).frexp().exponent
                wide = wide.ldexp(-exponents.clamp(-120, 120))
            lengths = wide.norm(dim=1)
            self.rows = wide.to(rows.dtype).contiguous()
            self.inverse_lengths = lengths.reciprocal().where(lengths != 0, 0)

    def sums(self) -> Tensor:
        return self._launch(None, torch.empty_like(self.inverse_lengths))

    def push(self, shares: Tensor) -> Tensor:
        return self._launch(shares.contiguous(), shares.new_empty(self.rows.shape))

    def _launch(self, shares: Tensor | None, result: Tensor) -> Tensor:
        from sidegrad._kernels.triton_kernel import contrast_pass  # importing triton is slow

        count, features = self.rows.shape
        sizes = block_sizes(features)
        slices = 1 if shares is None else math.ceil(features / sizes["WIDTH"])
        inputs = (
            self.rows,
            self.inverse_lengths,
            self.groups,
            result if shares is None else shares,
        )
        with torch.cuda.device(result.device.index if result.is_cuda else -1):
            contrast_pass[math.ceil(count / sizes["BLOCK"]), slices](
                *inputs, result, count, features, self.scale, GRADIENT=shares is not None, **sizes
            )
        return result


@cache
def proves_right(device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Compare one build of the kernel with the tiled path. This waits for the device, once."""
    rows = torch.arange(70.0 * (width - 1), device=device).square().sin().view(70, -1).to(dtype)
    groups = torch.arange(70, device=device) % 9 - 1
    z = unit_rows(rows.float().where(groups[:, None] >= 0, 0))
    try:
        passes = TritonPasses(rows, z, groups, 0.1)
        found = contrast_symmetric(z, groups, 0.1, passes, with_gradient=True)
        passes64 = TiledPasses(z.double(), groups, 0.1, scores_at_once=2**24)
        expected = contrast_symmetric(z.double(), groups, 0.1, passes64, with_gradient=True)
        for ours, right in zip(found[::2], expected[::2], strict=True):
            if not (ours - right).norm() <= 1e-4 * right.norm():
                raise ArithmeticError("its result differs from the tiled kernel's")
    except Exception as error:  # a compiler or a driver may raise anything
        warnings.warn(
            f"sidegrad's Triton kernel failed its check on {device} for {dtype} ({error}). The "
            'contrastive loss uses the tiled kernel there. Pass kernel="tiled" to skip the check.',
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True
