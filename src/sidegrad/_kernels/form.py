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


class Form(NamedTuple):
    anchors: int  # the first so many rows
    temperature: float
    inside_log: bool = False
    in_denominator: bool = True

    def working_type(self, rows: Tensor) -> torch.dtype:
        least = torch.float64 if self.temperature < FLOAT64_BELOW else torch.float32
        return torch.promote_types(rows.dtype, least)


def scores_to_keep(rows: Tensor) -> int:
    """How many scores a fused kernel may keep between its passes: 64 MiB, or the input's size."""
    return max(2**24, rows.numel())
