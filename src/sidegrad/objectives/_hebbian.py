"""Rules that change a weight by the activity on its two sides."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.grad import conv1d_weight, conv2d_weight, conv3d_weight

from sidegrad import _checks
from sidegrad._masks import valid_in, zeroed
from sidegrad._torch import private
from sidegrad._torch.precision import at_least_float32, autocast_off
from sidegrad._torch.weight_calls import CONVS, with_weight_call

_CORRELATIONS = conv1d_weight, conv2d_weight, conv3d_weight


class Hebbian(nn.Module):
    """A loss for a conv or linear layer, whose gradient is minus a Hebbian update.

        dw = mean over samples and positions of y (x - u w)

    `w` is a unit's weights, `x` an input patch and `u = <w, x>`. For `rule="oja"`, `y = u` (Oja
    1982). For `"soft"`, `y` is the softmax of `u / temperature` over the units, with its sign
    reversed for all but the winner (SoftHebb, Journé et al. 2023). The rule needs no labels,
    and changes the weight alone: with any reach, the bias and earlier layers get nothing.

    SoftHebb's recipe rescales `dw` in two steps. `normalize` divides it by its largest absolute
    entry. Then each unit's update is multiplied by `abs(norm(w) - 1) ** norm_power`, so a unit
    slows down as it converges. Both apply to each call's update, before any accumulation.

    If the layer has a forward of its own, `w` is the weight that this applies, such as a
    standardised one. That forward then runs a second time.

    >>> layer, x = nn.Linear(2, 1, bias=False), torch.tensor([[1.0, 1.0]])
    >>> _ = layer.weight.data.copy_(torch.tensor([[1.0, 0.0]]))
    >>> Hebbian()(layer(x), layer=layer, layer_input=x).backward()
    >>> 0 - layer.weight.grad
    tensor([[0., 1.]])
    """

    sends_nothing = True  # through its output
    needs_whole_output = True

    def __init__(
        self,
        rule: str = "oja",
        *,
        temperature: float = 1.0,
        normalize: bool = False,
        norm_power: float = 0.0,
    ) -> None:
        super().__init__()
        _checks.one_of(rule, ("oja", "soft"), "rule")
        self.rule, self.temperature = rule, _checks.positive(temperature, "temperature")
        self.normalize = normalize
        self.norm_power = _checks.positive(norm_power, "norm_power") if norm_power else 0.0

    def forward(
        self,
        output: Tensor,
        target: Any = None,
        *,
        layer: Any,
        layer_input: Tensor,
        mask: Any = None,
    ) -> Tensor:
        if not isinstance(layer, (nn.Linear, *CONVS)):
            raise TypeError(
                f"Hebbian needs a conv or linear layer, found {type(layer).__name__}. Select the "
                "layers themselves, as in {nn.Conv2d: ...}."
            )
        x, weight, u, options = _sides(layer, layer_input.detach(), output.detach())
        if x.ndim < weight.ndim:
            x, u = x[None], u[None]
        u = u.movedim(-1, 1) if weight.ndim == 2 else u
        valid = valid_in(u, mask)
        y = zeroed(self._activity(u), valid)
        with autocast_off(y):
            if weight.ndim == 2:
                rows = zeroed(x.movedim(-1, 1), valid).movedim(1, -1).flatten(0, -2)
                products = y.movedim(1, -1).flatten(0, -2).T @ rows
            else:
                products = _CORRELATIONS[weight.ndim - 3](x, weight.shape, y, *options)
        count = max(u[:, 0].numel(), 1) if valid is None else valid.sum().clamp(min=1)
        # Summed over positions, y u is <products, w> for each unit.
        weight, products = at_least_float32(weight), at_least_float32(products)
        axes = list(range(1, weight.ndim))
        if not self.normalize and not self.norm_power:
            pulls = (products * weight).sum(axes)
            return (pulls.detach() * weight.square().sum(axes) / 2 - pulls).sum() / count
        fixed = weight.detach()
        descent = (fixed * (products * fixed).sum(axes, keepdim=True)).sub_(products)
        factors = (torch.linalg.vector_norm(fixed, dim=axes, keepdim=True) - 1).abs()
        if self.normalize:
            largest = descent.abs().amax()
            count = largest.where(largest > 0, 1)
        factors = factors**self.norm_power / count
        return (descent.mul_(factors) * weight).sum()  # whose gradient is the rescaled update

    def _activity(self, u: Tensor) -> Tensor:
        if self.rule == "oja":
            return u
        axis = 1 if u.is_contiguous() else -1  # the softmax is quick along the memory's own order
        u = u.movedim(1, axis)
        y = (u if self.temperature == 1 else u / self.temperature).softmax(axis).neg_()
        winner = u.max(axis, keepdim=True).indices
        return y.scatter_(axis, winner, -y.gather(axis, winner)).movedim(axis, 1)

    def extra_repr(self) -> str:
        return f'rule="{self.rule}"'


def _sides(layer: Any, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor, Tensor, Any]:
    """The padded input, the weight, their product, and a conv's options."""
    stock = next(kind for kind in (nn.Linear, *CONVS) if isinstance(layer, kind))
    is_conv = stock is not nn.Linear
    if type(layer).forward is stock.forward and (
        not is_conv or private.has_stock_conv_forward(layer, stock)
    ):
        weight, bias, options = layer.weight, layer.bias, []
        if is_conv:
            options = [layer.stride, layer.padding, layer.dilation, layer.groups]
            if layer.padding_mode != "zeros":
                x, options[1] = F.pad(x, private.mode_padding(layer), layer.padding_mode), 0
        u = output if bias is None else output - bias.detach().view(-1, *[1] * (weight.ndim - 2))
    else:
        found: list[Any] = []
        again = partial(type(layer).forward, layer, x.to(next(layer.parameters()).dtype))
        with_weight_call(layer, partial(_noted, found), again)
        x, weight, u, *options = found
    if is_conv and isinstance(options[1], str):
        dilation = [options[2]] * (weight.ndim - 2) if isinstance(options[2], int) else options[2]
        spans = [
            d * (k - 1) * (options[1] == "same")
            for d, k in zip(dilation, weight.shape[2:], strict=True)
        ]
        x, options[1] = (
            F.pad(x, [n for span in spans[::-1] for n in (span // 2, span - span // 2)]),
            0,
        )
    return x.to(output.dtype), weight, u.to(output.dtype), options


def _noted(
    found: list[Any], function: Any, x: Tensor, weight: Tensor, _: object, *options: object
) -> Any:
    u = function(x.detach(), weight.detach(), None, *options)
    found += [x.detach(), weight, u, *options]
    return u.clone()
