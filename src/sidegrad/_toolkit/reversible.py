"""Stacks of invertible layers that store no activations."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from sidegrad._text import describe
from sidegrad._toolkit.coupling import Coupling, Stream, joined
from sidegrad._toolkit.tape import Tape
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.precision import at_least_float32, autocast_dtype
from sidegrad._torch.private import transforms_active


class Reversible(nn.Module):
    """Run `layers` in order, and keep only the last output. Backward rebuilds the rest from it.

    A layer is any module that maps a tensor to a tensor and has a method `inverse`. The first call
    inverts each layer during forward, and raises if that does not give its input back. With
    `check=True`, every call does.

    >>> stack = Reversible(*(Coupling(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(3)))
    >>> stack(torch.randn(5, 4)).sum().backward()
    >>> stack[0].f.weight.grad.shape
    torch.Size([2, 2])
    """

    def __init__(self, *layers: nn.Module, check: bool = False) -> None:
        super().__init__()
        self.check, self._length, self._is_checked = check, len(layers), False
        for i, layer in enumerate(layers):
            if not isinstance(layer, nn.Module) or not callable(getattr(layer, "inverse", None)):
                raise TypeError(
                    f"Expected layer {i} of Reversible as a module with a method inverse, found "
                    f"{describe(layer)}. Use Coupling(f, g), or move it out of the stack."
                )
            self.add_module(str(i), layer)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError(f"Expected a tensor as Reversible's input, found {describe(input)}.")
        if autocast_dtype(input) is not None and input.is_floating_point():
            input = at_least_float32(input)  # a sum in half precision cannot be undone
        if torch.is_grad_enabled() and not transforms_active():
            return self._taped(input)
        output = input.clone()
        for layer in self:
            output = layer(output)
        return output

    def inverse(self, output: Tensor) -> Tensor:
        """The input that gives `output`, by ordinary calls of the layers' inverses."""
        input = output.clone()
        for layer in reversed(list(self)):
            input = layer.inverse(input)  # type: ignore[operator]
        return input

    @uncompiled("Reversible runs outside compiled graphs. Use fullgraph=False.")
    def _taped(self, input: Tensor) -> Tensor:
        tape = Tape(
            self.check or not (self._is_checked or input.is_meta or self._has_only_couplings())
        )
        stream: Stream = (input,)
        for layer in self:
            stream = tape.run(layer, stream)
        self._is_checked = True
        return joined(stream)

    def _has_only_couplings(self) -> bool:
        """Their inverse is ours."""
        return all(type(layer) is Coupling for layer in self)

    def __iter__(self) -> Iterator[nn.Module]:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> nn.Module:
        return self.get_submodule(str(range(len(self))[index]))
