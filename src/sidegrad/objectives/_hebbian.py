"""Rules that change a weight by the activity on its two sides."""

from typing import Any

import torch
from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._masks import valid_in, valid_mean, zeroed
from sidegrad._torch.private import without_bias

_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d


class Hebbian(nn.Module):
    """A loss for a conv or linear layer, whose gradient is minus a Hebbian update.

        dw = mean over samples and positions of y (x - u w)

    `w` is a unit's weights, `x` an input patch and `u = <w, x>`. For `rule="oja"`, `y = u` (Oja
    1982). For `"soft"`, `y` is the softmax of `u / temperature` over the units, with its sign
    reversed for all but the winner (SoftHebb, Journé et al. 2023). The rule needs no labels,
    and changes the weight alone: with any reach, the bias and earlier layers get nothing.

    >>> layer, x = nn.Linear(2, 1, bias=False), torch.tensor([[1.0, 1.0]])
    >>> _ = layer.weight.data.copy_(torch.tensor([[1.0, 0.0]]))
    >>> Hebbian()(layer(x), layer=layer, layer_input=x).backward()
    >>> 0 - layer.weight.grad
    tensor([[0., 1.]])
    """

    sends_nothing = True  # through its output

    def __init__(self, rule: str = "oja", *, temperature: float = 1.0) -> None:
        super().__init__()
        _checks.one_of(rule, ("oja", "soft"), "rule")
        self.rule, self.temperature = rule, _checks.positive(temperature, "temperature")

    def forward(
        self,
        output: Tensor,
        target: Any = None,
        *,
        layer: Any,
        layer_input: Tensor,
        mask: Any = None,
    ) -> Tensor:
        if not any(isinstance(layer, k) and type(layer).forward is k.forward for k in _LAYERS):
            raise TypeError(
                f"Hebbian needs a conv or linear layer with torch's own forward, found "
                f"{type(layer).__name__}. Select the layers themselves, as in {{nn.Conv2d: ...}}."
            )
        x, weight = layer_input.detach(), layer.weight.to(layer_input.dtype)
        x = x[None] if x.ndim < weight.ndim else x
        if is_linear := weight.ndim == 2:
            valid = valid_in(x.movedim(-1, 1), mask)
            x = zeroed(x.movedim(-1, 1), valid).movedim(1, -1)
        u = without_bias(layer, x, weight)
        u = u.movedim(-1, 1) if is_linear else u
        valid = valid_in(u, mask)
        y = fixed = zeroed(u.detach(), valid)
        if self.rule == "soft":
            y = (fixed / self.temperature).softmax(1)
            y = y * torch.full_like(y, -1).scatter(1, fixed.argmax(1, keepdim=True), 1)
        squares = weight.flatten(1).square().sum(1).view(-1, *[1] * (u.ndim - 2))
        terms = (y * (fixed * squares / 2 - zeroed(u, valid))).sum(1, keepdim=True)
        return valid_mean(terms, valid)

    def extra_repr(self) -> str:
        return f'rule="{self.rule}"'
