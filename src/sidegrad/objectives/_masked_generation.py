"""Generate a teacher's features from a part of the student's."""

from typing import Any

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels.closed_forms import mean_squared_error
from sidegrad._masks import zeroed
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.randomness import StoredGenerator, generator_on
from sidegrad.heads._layer import Connector, LazyLayer, head_maps
from sidegrad.objectives._matching import Matching


class MaskedGeneration(Matching):
    """Masked generative distillation (Yang et al. 2022).

        loss = mean((conv(relu(conv(m * r(output)))) - target)^2)

    r is linear at each position, and absent if the output has the target's channels. m is zero at
    a random `ratio` of the positions, and the convs have kernels of 3. The authors sum over each
    sample, so their weight is ours divided by a sample's number of elements.

    >>> MaskedGeneration()(torch.ones(2, 3, 4, 4), torch.zeros(2, 8, 4, 4)).shape
    torch.Size([])
    """

    follows_autocast = True
    scheduled = ("ratio",)

    def __init__(
        self,
        ratio: float = 0.5,
        *,
        channel_dim: int | None = None,
        target_channel_dim: int | None = None,
    ) -> None:
        super().__init__(channel_dim, target_channel_dim)
        self.ratio = _checks.fraction(ratio, "ratio")
        self.connector, self.first, self.last = Connector(), LazyLayer(12), LazyLayer(13)
        self.draws = StoredGenerator()

    def prepare_local(self, output: Tensor, target: Any) -> None:
        maps, goal = self._both_maps(output, target)
        self.connector.size_for_width(head_maps(maps, 1), width := goal.shape[1])
        for conv in (self.first, self.last):
            conv.size_for(maps, width, width)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        found, goal, valid = self._connected(output, target, mask, self.connector)
        shown = self._draw(found) if valid is None else self._draw(found) & valid
        hidden = self.first.transform(found.where(shown, 0)).relu_()
        return mean_squared_error(self.last.transform(zeroed(hidden, valid)), goal, valid)

    @uncompiled(
        "MaskedGeneration draws its random numbers outside compiled graphs. Use fullgraph=False."
    )
    def _draw(self, maps: Tensor) -> Tensor:
        generator, shape = generator_on(maps, self.draws.generator), (len(maps), 1, *maps.shape[2:])
        return (
            torch.rand(shape, generator=generator, device=maps.device, dtype=torch.float32)
            >= self.ratio
        )

    def extra_repr(self) -> str:
        return f"ratio={self.ratio}"
