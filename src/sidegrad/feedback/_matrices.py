"""The rules that send the gradient back through B in place of the weight W."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._reach.rule import Rule
from sidegrad._text import describe
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.private import transforms_active
from sidegrad._torch.randomness import xavier_scale, xavier_uniform
from sidegrad._torch.sizing import SIZE_FIRST, UnsizedParameter, fill, has_no_size, unsized_buffer

# A multiplier for 32-bit multiplicative congruential generators (L'Ecuyer 1999).
_MULTIPLIER = 741103597


class _Stored(Rule):
    """A rule that keeps B as `backward_weight`."""

    backward_weight: Tensor

    def _size(self, shape: tuple[int, ...], like: Tensor) -> None:
        if has_no_size(self.backward_weight):
            self._draw(shape, like)
        elif self.backward_weight.shape != shape:
            raise ValueError(
                f"Expected a backward weight of the weight's shape {tuple(shape)}, found "
                f"{tuple(self.backward_weight.shape)}. Lay it out as the weight, not transposed."
            )

    @uncompiled(SIZE_FIRST)
    def _draw(self, shape: tuple[int, ...], like: Tensor) -> None:
        fill(self.backward_weight, xavier_uniform(shape, self._generator()), like)

    def matrix(self, weight: Tensor) -> Tensor:
        return self.backward_weight


class Fixed(_Stored):
    """B is a copy of `backward_weight`, which has the shape of the layer's weight.

    >>> import sidegrad as sg
    >>> layer, x = torch.nn.Linear(1, 1), torch.ones(1, requires_grad=True)
    >>> sg.attach(layer, feedback=Fixed(torch.tensor([[5.0]])))(x).backward()
    >>> x.grad
    tensor([5.])
    """

    def __init__(self, backward_weight: Tensor) -> None:
        super().__init__()
        if not isinstance(backward_weight, Tensor) or backward_weight.ndim < 2:
            raise TypeError(
                "Expected backward_weight as a tensor of the layer's weight's shape, found "
                f"{describe(backward_weight)}."
            )
        self.register_buffer("backward_weight", backward_weight.detach().clone())


class Random(_Stored):
    """Feedback alignment (Lillicrap et al. 2016): B is fixed, and Xavier uniform."""

    def __init__(self, *, seed: int | None = None) -> None:
        super().__init__(seed=seed)
        self.register_buffer("backward_weight", unsized_buffer())


class KolenPollack(_Stored):
    """B starts random, and is a parameter that receives W's gradient.

    An optimizer that treats both alike gives B the update and the decay of W, so W - B shrinks by
    the weight decay at each step.
    """

    def __init__(self, *, seed: int | None = None) -> None:
        super().__init__(seed=seed)
        self.backward_weight = UnsizedParameter()
        self.backward_weight.rank = 2

    def _size(self, shape: tuple[int, ...], like: Tensor) -> None:
        fresh = has_no_size(self.backward_weight)
        super()._size(shape, like)
        if fresh:
            self.backward_weight.requires_grad_(like.requires_grad)


class SignSymmetric(Rule):
    """B has the signs of W (Liao et al. 2016). With R Xavier uniform, `variant` sets the sizes.

    "uSF"    B = sqrt(2 / (fan_in + fan_out)) sign(W)
    "frSF"   B = abs(R) sign(W), with R fixed
    "brSF"   B = abs(R) sign(W), with R drawn anew at each run
    """

    magnitudes: Tensor
    streams: Tensor

    def __init__(
        self, variant: Literal["uSF", "frSF", "brSF"] = "uSF", *, seed: int | None = None
    ) -> None:
        _checks.one_of(variant, ("uSF", "frSF", "brSF"), "variant")
        buffers: Any = {"uSF": {}, "frSF": {"magnitudes": None}, "brSF": {"streams": torch.int32}}
        super().__init__(seed=seed)
        for name, dtype in buffers[variant].items():
            self.register_buffer(name, unsized_buffer(dtype))
        self.variant = variant

    def _size(self, shape: tuple[int, ...], like: Tensor) -> None:
        for buffer in self.buffers():
            if has_no_size(buffer):
                self._draw(shape, like)
            elif buffer.shape != shape:
                raise ValueError(
                    f"The rule was sized for a weight of shape {tuple(buffer.shape)}, found "
                    f"{tuple(shape)}. Pass a new rule."
                )

    @uncompiled(SIZE_FIRST)
    def _draw(self, shape: tuple[int, ...], like: Tensor) -> None:
        if self.variant == "frSF":
            fill(self.magnitudes, xavier_uniform(shape, self._generator()).abs(), like)
        else:
            fill(self.streams, self._starts(shape), like)

    def _starts(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(2**31, shape, generator=self._generator(), device="cpu").int() | 1

    def _restart(self) -> None:
        if self.variant == "brSF":
            self.streams.copy_(self._starts(self.streams.shape))

    def matrix(self, weight: Tensor) -> Tensor:
        signs, scale = weight.sgn(), xavier_scale(weight.shape)
        if self.variant == "uSF":
            return signs.mul_(scale)
        if self.variant == "frSF":
            return signs.mul_(self.magnitudes)
        # Each element has a generator of its own. As a buffer, their state stays on the device, is
        # saved, and is made equal across ranks.
        if torch.is_grad_enabled() and not transforms_active():
            self.streams.mul_(_MULTIPLIER)
        sizes = self.streams.to(torch.promote_types(weight.dtype, torch.float32)).abs_()
        return signs.mul_(sizes.mul_(3**0.5 * scale / 2**31))

    def _converted(self, tensor: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        new = super()._converted(tensor, convert)
        # `.type()` converts integers too, which would ruin the generators.
        return tensor.to(new.device) if tensor.dtype == torch.int32 != new.dtype else new

    def extra_repr(self) -> str:
        return repr(self.variant)
