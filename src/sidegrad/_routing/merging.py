"""Let the conv and linear layers in a block take one weight gradient for both of its passes.

A block's local pass would compute each weight gradient from h, and the user's pass again from g.
Run along the affine route, a layer can keep h, and add it to g; `deferral.py` says when.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sidegrad._routing import affine
from sidegrad._torch_private import saving_is_hooked, transforms_active


def merging_gradients() -> AbstractContextManager[Any]:
    return nullcontext() if transforms_active() else _Merging()


def _conv(
    rank: int,
    wiring: affine.Wiring,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *options: Any,
) -> affine.Routed:
    defaults = (1, 0, 1, 1)  # stride, padding, dilation, groups
    return affine.conv(rank, wiring, input, weight, bias, *options, *defaults[len(options) :])


_ROUTES: dict[Any, Callable[..., affine.Routed]] = {
    F.linear: affine.linear,
    F.conv1d: partial(_conv, 1),
    F.conv2d: partial(_conv, 2),
    F.conv3d: partial(_conv, 3),
}


class _Merging(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling() or kwargs or func not in _ROUTES or not _suits(*args):
            return func(*args, **(kwargs or {}))
        parameters = frozenset(id(p) for p in args[1:3] if p is not None)
        return _ROUTES[func](affine.Wiring(local=False, parameters=parameters), *args)[0]


def _suits(input: Any = None, weight: Any = None, *rest: Any) -> bool:
    """Whether torch's module makes this call. A checkpoint would recompute it the plain way."""
    return (
        type(input) is Tensor
        and type(weight) is nn.Parameter
        and weight.requires_grad
        and bool(rest)
        and (rest[0] is None or type(rest[0]) is nn.Parameter)
        and torch.is_grad_enabled()
        and not saving_is_hooked()
    )
