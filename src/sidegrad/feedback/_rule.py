"""What all feedback rules share."""

import zlib

import torch
from torch import Tensor

from sidegrad._randomness import private_generator
from sidegrad._sizing import Late, has_no_size, unsized_buffer


class Rule(Late):
    """A rule for one layer. Its random values depend on the seed and on that layer's name."""

    def __init__(self, seed: int | None, **buffers: torch.dtype | None) -> None:
        super().__init__()
        for name, dtype in buffers.items():
            self.register_buffer(name, unsized_buffer(dtype))
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int)):
            raise TypeError(f"seed must be an integer or None, found {seed!r}.")
        self.seed = seed
        self._layer = ""

    def _bind(self, layer: str) -> None:
        self._layer = layer

    def _check_device(self, layer: Tensor) -> None:
        for tensor in (*self.parameters(), *self.buffers()):
            if not has_no_size(tensor) and tensor.device != layer.device:
                raise RuntimeError(
                    f"The layer is on {layer.device}, and its feedback matrix on {tensor.device}. "
                    "Move the wrapper with net.to(device), or the model before you attach."
                )

    def _generator(self) -> torch.Generator:
        return private_generator(zlib.crc32(f"feedback/{self._layer}".encode()), self.seed)


class WeightRule(Rule):
    """A rule that gives a conv or linear layer a backward weight of its own weight's shape."""

    def _size(self, shape: tuple[int, ...], like: Tensor) -> None:
        """Get ready for a weight of `shape`, with the device and type of `like`."""

    def _matrix(self, weight: Tensor) -> Tensor:
        """The backward weight for one run of the layer."""
        raise NotImplementedError

    def _beside(self, weight: Tensor, sends_back: bool) -> Tensor:
        """The backward weight for one run of the layer, once it is seen to be on its device."""
        self._check_device(weight)
        return self._matrix(weight) if sends_back else self._idle(weight)

    def _idle(self, weight: Tensor) -> Tensor:
        """The same, for a run whose input needs no gradient. The weight stands in, at no cost."""
        self._size(weight.shape, weight)
        return weight
