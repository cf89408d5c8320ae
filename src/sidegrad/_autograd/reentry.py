"""Run an extra backward pass, inside the user's or ahead of it."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from sidegrad._torch_private import backward_id, hooks_muted, saving_is_hooked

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


def in_a_backward(action: Callable[[], None]) -> None:
    """Run `action` in a backward pass of its own, where a module's run counts as a repeat."""
    leaf = torch.zeros((), device="cpu", requires_grad=True)
    root = leaf.clone()
    root.register_hook(lambda _: action())
    torch.autograd.grad(root, leaf)


@contextmanager
def second_pass(recomputable: nn.Module) -> Iterator[None]:
    """Mark a pass through nodes that the outer backward runs too, and undo its side effects.

    Those nodes inject only in the outer pass.
    """
    before, _thread.second_pass = in_second_pass(), True
    try:
        with buffers_kept(recomputable):
            yield
    finally:
        _thread.second_pass = before


@contextmanager
def buffers_kept(recomputable: nn.Module) -> Iterator[None]:
    """Put back the buffers of the modules that a checkpoint recomputes for an extra pass.

    Otherwise BatchNorm's statistics would be updated once too often.
    """
    with ExitStack() as undo:

        def remember(buffers: dict[str, Tensor], module: nn.Module, _: Any) -> None:
            if backward_id() is not None:  # else another thread is running a true forward
                for name, buffer in buffers.items():
                    if getattr(module, name) is buffer:  # else a replay has put a copy there
                        undo.callback(_restore, module, name, buffer, buffer.clone())

        for module in recomputable.modules():
            if buffers := dict(module.named_buffers(recurse=False)):
                hook = partial(remember, buffers)
                undo.enter_context(module.register_forward_pre_hook(hook, prepend=True))
        yield


def unhooked() -> AbstractContextManager[Any]:
    """Keep what is saved for backward from a checkpoint, whose recomputation will not repeat it."""
    if not saving_is_hooked():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


def refuse_reentrant_checkpoint(nodes: Iterable[Node], holder: str) -> None:
    """A reentrant checkpoint hides its parameters from the graph, so a nested pass misses them."""
    if any(node.name() == "CheckpointFunctionBackward" for node in nodes):
        raise RuntimeError(
            f"{holder} contains a reentrant checkpoint, whose parameters its local gradient "
            "cannot reach. Pass use_reentrant=False to checkpoint."
        )


def in_second_pass() -> bool:
    return getattr(_thread, "second_pass", False)


def _restore(module: nn.Module, name: str, buffer: Tensor, values: Tensor) -> None:
    if 0 not in buffer.stride():  # an expanded tensor cannot have been written to
        buffer.data.copy_(values)  # through .data, since pending backwards have saved the buffer
    setattr(module, name, buffer)
