"""Stacks of invertible blocks that store no activations."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from sidegrad._autograd.compiling import uncompiled
from sidegrad._autograd.precision import at_least_float32, autocast_dtype
from sidegrad._autograd.tape import Tape
from sidegrad._text import describe
from sidegrad._torch_private import transforms_active


class Coupling(nn.Module):
    """An invertible block from any two modules: split dim 1 into a, b; a += f(b); b += g(a).

    >>> block, x = Coupling(nn.Linear(2, 2), nn.Tanh()), torch.randn(3, 4)
    >>> torch.allclose(block.inverse(block(x)), x, atol=1e-6)
    True
    """

    def __init__(self, f: nn.Module, g: nn.Module) -> None:
        super().__init__()
        for name, part in (("f", f), ("g", g)):
            if not isinstance(part, nn.Module):
                raise TypeError(f"Expected {name} as an nn.Module, found {describe(part)}.")
        self.f, self.g = f, g

    def forward(self, input: Tensor) -> Tensor:
        a, b = _halves(input)
        a = a + self._shift("f", b)
        return torch.cat([a, b + self._shift("g", a)], 1)

    def inverse(self, output: Tensor) -> Tensor:
        a, b = _halves(output)
        b = b - self._shift("g", a)
        return torch.cat([a - self._shift("f", b), b], 1)

    def _shift(self, name: str, half: Tensor) -> Tensor:
        shift = getattr(self, name)(half.clone())  # the module may work in place
        if not isinstance(shift, Tensor) or shift.shape != half.shape:
            raise ValueError(
                f"Expected Coupling's {name} to return its input's shape {tuple(half.shape)}, "
                f"found {describe(shift)}. f and g each take and return half of the channels."
            )
        return shift


class Reversible(nn.Module):
    """Run `blocks` in order, and keep only the last output. Backward rebuilds the rest from it.

    A block is any module that maps a tensor to a tensor and has a method `inverse`. `check=True`
    inverts each block during forward, and raises if that does not give its input back.

    >>> stack = Reversible(*(Coupling(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(3)))
    >>> stack(torch.randn(5, 4)).sum().backward()
    >>> stack[0].f.weight.grad.shape
    torch.Size([2, 2])
    """

    def __init__(self, *blocks: nn.Module, check: bool = False) -> None:
        super().__init__()
        self.check, self._length = check, len(blocks)
        for i, block in enumerate(blocks):
            if not isinstance(block, nn.Module) or not callable(getattr(block, "inverse", None)):
                raise TypeError(
                    f"Expected block {i} of Reversible as a module with a method inverse, found "
                    f"{describe(block)}. Use Coupling(f, g), or move it out of the stack."
                )
            self.add_module(str(i), block)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor):
            raise TypeError(f"Expected a tensor as Reversible's input, found {describe(input)}.")
        if autocast_dtype(input) is not None and input.is_floating_point():
            input = at_least_float32(input)  # a sum in half precision cannot be undone
        if torch.is_grad_enabled() and not transforms_active():
            return self._taped(input)
        output = input.clone()
        for block in self:
            output = block(output)
        return output

    def inverse(self, output: Tensor) -> Tensor:
        """The input that gives `output`, by ordinary calls of the blocks' inverses."""
        input = output.clone()
        for block in reversed(list(self)):
            input = block.inverse(input)  # type: ignore[operator]
        return input

    @uncompiled("Reversible runs outside compiled graphs. Use fullgraph=False.")
    def _taped(self, stream: Tensor) -> Tensor:
        tape = Tape(self.check)
        for block in self:
            stream = tape.run(block, stream, coupling=type(block) is Coupling)
        return stream.clone()  # the tape's copy must survive in-place ops

    def __iter__(self) -> Iterator[nn.Module]:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> nn.Module:
        return self.get_submodule(str(range(len(self))[index]))


def _halves(tensor: Tensor) -> tuple[Tensor, ...]:
    if tensor.ndim < 2 or tensor.shape[1] % 2:
        raise ValueError(
            f"Expected an even size along dim 1 of Coupling's input, found shape "
            f"{tuple(tensor.shape)}. Give the layer before it an even number of channels."
        )
    return tensor.tensor_split(2, 1)
