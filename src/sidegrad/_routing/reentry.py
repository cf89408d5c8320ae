"""Re-enter autograd from inside a backward."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._torch_private import hooks_muted

_thread = threading.local()  # like grad mode: a flag of one thread, for the length of a `with`


def nested_grad(
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    grads: Sequence[Tensor],
    *,
    parameters: Sequence[Tensor],
    **options: bool,
) -> tuple[Tensor | None, ...]:
    """`autograd.grad`, for results that the outer backward hands on to `parameters`.

    Their hooks run then, on the whole gradient, so they must not run here as well.
    """
    with hooks_muted(parameters):
        return torch.autograd.grad(outputs, inputs, grads, allow_unused=True, **options)


@contextmanager
def second_pass(recomputable: nn.Module) -> Iterator[None]:
    """Mark a pass through nodes that the outer backward runs too, and undo its side effects.

    Those nodes inject only in the outer pass. A checkpoint recomputes once for every pass, which
    would update BatchNorm's statistics once too often; such buffers are put back.
    """
    with ExitStack() as undo:
        undo.callback(setattr, _thread, "second_pass", in_second_pass())
        _thread.second_pass = True

        def remember(module: nn.Module, _: Any) -> None:
            if in_second_pass():  # else another thread is running a true forward
                for name, buffer in module.named_buffers(recurse=False):
                    undo.callback(_restore, module, name, buffer, buffer.clone())

        for module in recomputable.modules():
            if next(module.buffers(recurse=False), None) is not None:
                undo.enter_context(module.register_forward_pre_hook(remember, prepend=True))
        yield


def in_second_pass() -> bool:
    return getattr(_thread, "second_pass", False)


def _restore(module: nn.Module, name: str, buffer: Tensor, values: Tensor) -> None:
    if 0 not in buffer.stride():  # an expanded tensor cannot have been written to
        buffer.data.copy_(values)  # through .data, since pending backwards have saved the buffer
    setattr(module, name, buffer)
