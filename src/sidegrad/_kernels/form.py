"""What every kernel is asked for.

A kernel takes rows, their int64 labels and a `Form`. It returns the totals, which are the anchors'
summed loss and how many anchors count, and the gradient of that sum if asked.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# From here up, no maximum is subtracted. Terms lie within exp(+-1/t), which is 5e21 at this
# temperature and leaves float32 ample room for their sums and reciprocals.
COLD_BELOW = 0.02

# A float32 cosine is off by about 1e-7, and the temperature divides that error.
FLOAT64_BELOW = 0.01

WIDEST = 128  # features that a GPU's registers hold
LEAN_FROM = 1024  # rows; fewer are bound by launches, and sorting the labels would add some


class Build(NamedTuple):
    """What a build of the Triton kernels is compiled for."""

    width: int  # features at a time
    kept: bool  # the rows are wider, so their products are kept
    split: bool  # products have float32's accuracy, and not float16's
    lean: bool  # the positives are summed by label
    cold: bool
    inside_log: bool
    in_denominator: bool


class Form(NamedTuple):
    anchors: int  # the first so many rows
    temperature: float
    inside_log: bool = False
    in_denominator: bool = True

    def working_type(self, rows: Tensor) -> torch.dtype:
        least = torch.float64 if self.temperature < FLOAT64_BELOW else torch.float32
        return torch.promote_types(rows.dtype, least)

    def build(self, rows: Tensor) -> Build:
        width = min(max(16, 1 << (rows.shape[1] - 1).bit_length()), WIDEST)
        kept, cold = rows.shape[1] > width, self.temperature < COLD_BELOW
        default = self.in_denominator and not (self.inside_log or cold)
        lean = default and not kept and len(rows) >= LEAN_FROM
        split = cold or rows.dtype == torch.float32
        return Build(width, kept, split, lean, cold, self.inside_log, self.in_denominator)


def scores_to_keep(rows: Tensor) -> int:
    """How many scores a fused kernel may keep between its passes: 64 MiB, or the input's size."""
    return max(2**24, rows.numel())
