"""Prepare the calls inside a selected module for its nested pass.

Conv and linear calls take their own route, so that `merging.py` can merge their weight gradients.
And each call gets its parameters through a node of its own. A pass that asks for a parameter itself
has autograd search the whole graph for other uses; one that asks for such a node ends where the
module begins.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sidegrad._reach import conv_linear
from sidegrad._reach.conv_linear import Routed, Wiring
from sidegrad._torch.compiling import repeatable, traced_or_eager
from sidegrad._torch.private import (
    is_compiled,
    modules_in,
    quick_apply,
    saving_is_hooked,
    transforms_active,
)


def intercepting(module: nn.Module) -> AbstractContextManager[Any]:
    """A context for the forward of `module`."""
    # A checkpoint's recomputation is not intercepted, so compiled modules would recompile.
    if is_compiled(modules_in(module)):
        return repeatable()
    return nullcontext() if transforms_active() else _Intercepting()


def lifted_by(node: Any) -> int:
    """How many of `node`'s first inputs are parameters that it only hands on."""
    count: int = node.count if type(node).__name__ == "_LiftBackward" else 0
    return count


def _conv(rank: int, wiring: Wiring, *args: Any) -> Routed:
    defaults = (1, 0, 1, 1)  # stride, padding, dilation, groups
    return conv_linear.conv(rank, wiring, *args, *defaults[len(args) - 3 :])


_ROUTES: dict[Any, Callable[..., Routed]] = {
    F.linear: conv_linear.linear,
    F.conv1d: partial(_conv, 1),
    F.conv2d: partial(_conv, 2),
    F.conv3d: partial(_conv, 3),
}


class _Intercepting(TorchFunctionMode):
    @traced_or_eager
    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        values = (*args, *kwargs.values())
        trained = [v for v in values if type(v) is nn.Parameter and v.requires_grad]
        if not trained or not torch.is_grad_enabled() or transforms_active():
            return func(*args, **kwargs)
        merges = func in _ROUTES and not kwargs and _suits(*args)
        parameters = frozenset([id(p) for p in args[1:3] if p is not None])
        flowing = [v for v in values if type(v) is Tensor and v.grad_fn is not None]
        # Calls such as `to` and `expand_as` read only the form of the other tensor.
        if flowing and not getattr(func, "__name__", "to").endswith(("to", "_as")):
            lifts = _lift(len(trained), *trained, *flowing)
            partners = dict(zip(map(id, trained), lifts, strict=True))
            args = [partners.get(id(value), value) for value in args]
            kwargs = {key: partners.get(id(value), value) for key, value in kwargs.items()}
        if merges:
            return _ROUTES[func](Wiring(False, parameters=parameters), *args)[0]
        return func(*args, **kwargs)


def _suits(input: object = None, weight: object = None, *rest: object) -> bool:
    """Whether torch's module makes this call. A checkpoint would recompute it the plain way."""
    return (
        type(input) is Tensor
        and type(weight) is nn.Parameter
        and weight.requires_grad
        and bool(rest)
        and (rest[0] is None or type(rest[0]) is nn.Parameter)
        and not saving_is_hooked()
    )


class _Lift(torch.autograd.Function):
    """Aliases of the first `count` tensors. The others are inputs only for the order of nodes."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.count, ctx.main_inputs = count, count
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, tensors[:count]))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *grads, *[None] * (len(ctx.needs_input_grad) - 1 - len(grads))


_lift = quick_apply(_Lift)
