"""Heads that size themselves on the first output they see."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import UninitializedParameter

from sidegrad._autograd.compiling import uncompiled
from sidegrad._torch_private import convert_lazy
from sidegrad.objectives._layout import channels_first
from sidegrad.objectives._randomness import private_generator

_GRID = 3
_WIDTH = 128
_POOLS = (F.adaptive_avg_pool1d, F.adaptive_avg_pool2d, F.adaptive_avg_pool3d)


class PooledProjection(LazyModuleMixin, nn.Module):
    """Average each position axis down to 3 cells, then project linearly to 128 features."""

    def __init__(self, channel_dim: int | None) -> None:
        super().__init__()
        self.channel_dim = channel_dim
        self.weight = UninitializedParameter()
        self.bias = UninitializedParameter()

    def initialize_parameters(self, output: Tensor) -> None:
        """Size the projection for `output`, or check that its size fits."""
        maps = channels_first(output, self.channel_dim)
        if maps.ndim - 2 > len(_POOLS):
            raise ValueError(
                f"The default head pools at most {len(_POOLS)} position axes, found an output of "
                f"shape {tuple(output.shape)}. Pass a head of your own."
            )
        features = maps.shape[1] * _GRID ** (maps.ndim - 2)
        if isinstance(self.weight, UninitializedParameter):
            self._materialize(features, output)
        elif self.weight.shape[1] != features:
            raise ValueError(
                f"The head was sized for {self.weight.shape[1]} pooled features, found {features} "
                f"in an output of shape {tuple(output.shape)}. Use one objective for each width."
            )

    @uncompiled("A head is not sized yet. Call the net once before compiling.")
    def _materialize(self, features: int, output: Tensor) -> None:
        # Drawn on the generator's device, so that a seed gives one head on every device.
        generator = private_generator(purpose=2)
        dtype = torch.float64 if output.dtype == torch.float64 else self.weight.dtype
        with torch.inference_mode(False), torch.no_grad():
            for parameter, shape in ((self.weight, (_WIDTH, features)), (self.bias, (_WIDTH,))):
                if output.is_meta:  # torch cannot materialize there from elsewhere
                    convert_lazy(parameter, lambda tensor: tensor.to(output.device))
                parameter.materialize(shape, output.device, dtype)
                values = torch.rand(shape, generator=generator, device=generator.device)
                parameter.copy_((2 * values - 1) * features**-0.5)  # nn.Linear's distribution

    def forward(self, output: Tensor) -> Tensor:
        maps = channels_first(output, self.channel_dim)
        if maps.ndim > 2:
            maps = _POOLS[maps.ndim - 3](maps, _GRID)
        return F.linear(maps.flatten(1).to(self.weight.dtype), self.weight, self.bias)

    def extra_repr(self) -> str:
        return f"grid={_GRID}, out_features={_WIDTH}"
