"""AugLocal's heads: residual blocks that are as wide as later layers."""

import math
from typing import Any

from torch import Tensor, nn

from sidegrad._text import label
from sidegrad._torch.axis_tags import UNKNOWN, tag_of
from sidegrad.heads._mlp import MLP

_CONVS: Any = nn.Conv1d, nn.Conv2d, nn.Conv3d
_NORMS: Any = nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d


def residual_heads(outputs: dict[str, Tensor], classes: int, depth: int) -> dict[str, nn.Module]:
    """`outputs` has the form of each layer's output, in their order."""
    names, forms = list(outputs), list(outputs.values())
    for name, form in outputs.items():
        is_maps = 3 <= form.ndim <= 5 and (tag_of(form) or UNKNOWN)[1] == 1
        if not is_maps or form.ndim != forms[0].ndim:
            raise ValueError(
                f'form="auglocal" needs maps of one rank with their channels first, and '
                f'{label(name)} gives {tuple(form.shape)}. Leave it out, or pass form="copies".'
            )
    if len(names) <= depth + 1:
        raise ValueError(
            f"The last {depth + 1} layers train together, which leaves none of {len(names)} for a "
            "head. Pass a lower depth."
        )
    heads: dict[str, nn.Module] = {}
    for i, name in enumerate(names[: -depth - 1]):
        count = math.ceil(depth - (depth - 1) / 2 * i / (len(names) - 2))
        (width, side), blocks = forms[i].shape[1:3], []
        for k in range(1, count + 1):
            later = forms[i + round(k * (len(names) - 1 - i) / count)]
            stride = 2 if side > later.shape[2] else 1  # a second stride waits for the next block
            blocks.append(Residual(width, later.shape[1], stride, later.ndim - 2))
            width, side = later.shape[1], -(-side // stride)
        heads[name] = nn.Sequential(*blocks, MLP(classes, (), cells=1, channel_dim=1))
    return heads


class Residual(nn.Module):
    def __init__(self, before: int, after: int, stride: int, rank: int) -> None:
        super().__init__()

        def unit(inputs: int, kernel: int, stride: int) -> nn.Module:
            conv = _CONVS[rank - 1](inputs, after, kernel, stride, kernel // 2, bias=False)
            return nn.Sequential(conv, _NORMS[rank - 1](after))

        self.first, self.second = unit(before, 3, stride), unit(after, 3, 1)
        self.shortcut = nn.Identity() if (before, stride) == (after, 1) else unit(before, 1, stride)

    def forward(self, maps: Tensor) -> Tensor:
        total: Tensor = self.second(self.first(maps).relu_()) + self.shortcut(maps)
        return total.relu_()
