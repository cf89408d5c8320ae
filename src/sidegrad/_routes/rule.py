"""What all feedback rules share."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from sidegrad._text import add_context, label
from sidegrad._torch.randomness import private_generator
from sidegrad._torch.sizing import Late, has_no_size, unsized_buffer


class Rule(Late):
    """A rule for one layer. Its random values depend on the seed and on that layer's name."""

    _replaces_weight = True  # whether a conv or linear layer takes `_matrix` for its backward
    _stage: ClassVar[type[Any] | None] = None  # the stage that it adds to each step

    def __init__(self, seed: int | None, **buffers: torch.dtype | None) -> None:
        super().__init__()
        for name, dtype in buffers.items():
            self.register_buffer(name, unsized_buffer(dtype))
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int)):
            raise TypeError(f"seed must be an integer or None, found {seed!r}.")
        self.seed = seed
        self._layer = ""

    def _size(self, shape: tuple[int, ...], like: Tensor) -> None:
        """Get ready for a weight of `shape`, with the device and type of `like`."""

    def _matrix(self, weight: Tensor) -> Tensor:
        """The backward weight for one run of the layer."""
        raise NotImplementedError

    def _idle(self, weight: Tensor) -> Tensor:
        """The same, for a run whose input needs no gradient. The weight stands in, at no cost."""
        self._size(weight.shape, weight)
        return weight

    def _for_run(self, sends_back: bool) -> Callable[[Tensor], Tensor]:
        return partial(self._ask, self._matrix if sends_back else self._idle)

    def _ask(self, method: Callable[..., Any], *args: Any) -> Any:
        """Call a method, whose last argument is of the layer. Any error gains the layer's name."""
        try:
            for tensor in (*self.parameters(), *self.buffers()):
                if not has_no_size(tensor) and tensor.device != args[-1].device:
                    raise RuntimeError(
                        f"The layer is on {args[-1].device}, and its feedback matrix on "
                        f"{tensor.device}. Move the wrapper with net.to(device), or the model "
                        "before you attach."
                    )
            return method(*args)
        except Exception as error:
            add_context(error, f"Raised by the feedback rule of {label(self._layer)}.")
            raise

    def _generator(self) -> torch.Generator:
        return private_generator(zlib.crc32(f"feedback/{self._layer}".encode()), self.seed)
