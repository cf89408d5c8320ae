"""The additive coupling, and the stream of tensors between reversible layers."""

import torch
from torch import Tensor, nn

from sidegrad._text import describe
from sidegrad._torch.private import copy_on_write

Stream = tuple[Tensor, ...]  # one whole tensor, or its two halves


class Coupling(nn.Module):
    """An invertible layer from any two modules: split dim 1 into a, b; a += f(b); b += g(a).

    >>> layer, x = Coupling(nn.Linear(2, 2), nn.Tanh()), torch.randn(3, 4)
    >>> torch.allclose(layer.inverse(layer(x)), x, atol=1e-6)
    True
    """

    def __init__(self, f: nn.Module, g: nn.Module) -> None:
        super().__init__()
        for name, part in (("f", f), ("g", g)):
            if not isinstance(part, nn.Module):
                raise TypeError(f"Expected {name} as an nn.Module, found {describe(part)}.")
        self.f, self.g = f, g

    def forward(self, input: Tensor) -> Tensor:
        return joined(self._add(*_halves(input)))

    def inverse(self, output: Tensor) -> Tensor:
        return joined(self._subtract(*_halves(output)))

    def _add(self, a: Tensor, b: Tensor) -> Stream:
        a = a + self._shift("f", b)
        return a, b + self._shift("g", a)

    def _subtract(self, a: Tensor, b: Tensor) -> Stream:
        b = b - self._shift("g", a)
        return a - self._shift("f", b), b

    def _shift(self, name: str, half: Tensor) -> Tensor:
        shift = getattr(self, name)(copy_on_write(half))  # the module may work in place
        if not isinstance(shift, Tensor) or shift.shape != half.shape:
            raise ValueError(
                f"Expected Coupling's {name} to return its input's shape {tuple(half.shape)}, "
                f"found {describe(shift)}. f and g each take and return half of the channels."
            )
        return shift


def split(stream: Stream) -> Stream:
    return stream if len(stream) == 2 else _halves(*stream)


def joined(stream: Stream) -> Tensor:
    """The whole tensor, as a copy that may be changed in place."""
    return torch.cat(stream, 1) if len(stream) == 2 else stream[0].clone()


def _halves(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.ndim < 2 or tensor.shape[1] % 2:
        raise ValueError(
            f"Expected an even size along dim 1 of Coupling's input, found shape "
            f"{tuple(tensor.shape)}. Give the layer before it an even number of channels."
        )
    return tensor.chunk(2, 1)
