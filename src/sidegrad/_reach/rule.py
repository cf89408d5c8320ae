"""What all feedback rules share."""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from sidegrad._text import add_context, describe, label
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.randomness import private_generator
from sidegrad._torch.sizing import SIZE_FIRST, LazyModule, has_no_size


class Rule(LazyModule):
    """The base of feedback rules. Define `matrix`, and `initialize` if the rule has state.

    Each layer gets its own copy. Buffers and parameters move and are saved with the wrapper. Where
    the matrix is made from parameters of the rule, it receives the weight's gradient.

    >>> class Half(Rule):
    ...     def matrix(self, weight):
    ...         return weight / 2
    """

    _replaces_weight = True  # whether a conv or linear layer takes `matrix` for its backward
    _stage: ClassVar[type[Any] | None] = None  # the stage that it adds to each step

    def __init__(self, *, seed: int | None = None) -> None:
        super().__init__()
        if seed is not None and (isinstance(seed, bool) or not isinstance(seed, int)):
            raise TypeError(f"seed must be an integer or None, found {seed!r}.")
        self.seed = seed
        self._layer, self._is_initialized = "", False

    def initialize(self, weight: Tensor) -> None:
        """Make the rule's state. It runs once: in `attach`, or when a lazy layer first runs."""

    def matrix(self, weight: Tensor) -> Tensor:
        """What one run of the layer sends its gradient back through. `weight` is detached."""
        raise NotImplementedError

    def _size(self, shape: tuple[int, ...], like: Tensor) -> None:
        """Get ready for a weight of `shape`. `like` is that weight, if it can be had."""
        if not self._is_initialized and like.shape == shape:
            self._initialize(like.detach())

    @uncompiled(SIZE_FIRST)
    def _initialize(self, weight: Tensor) -> None:
        with torch.inference_mode(False), torch.no_grad():
            self.initialize(weight)
        self._is_initialized = True

    def _for_run(self, sends_back: bool) -> Callable[[Tensor], Tensor]:
        return partial(self._ask, self._checked, sends_back)

    def _checked(self, sends_back: bool, weight: Tensor) -> Tensor:
        self._size(weight.shape, weight)
        if not sends_back and not list(self.parameters()):  # no gradient is sent back
            return weight
        matrix = self.matrix(weight.detach())
        if not isinstance(matrix, Tensor) or matrix.shape != weight.shape:
            raise ValueError(
                f"Expected matrix() to return the weight's shape {tuple(weight.shape)}, "
                f"found {describe(matrix)}."
            )
        return matrix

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
        """Its values depend on the seed and on the layer's name."""
        return private_generator(zlib.crc32(f"feedback/{self._layer}".encode()), self.seed)
