"""Run an extra backward pass, inside the user's or ahead of it."""

import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial, update_wrapper
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from sidegrad._torch.graph import Edge, walk
from sidegrad._torch.private import backward_id, gradient_hooks, run_backward, saving_is_hooked
from sidegrad._torch.sparing import protect_saved

T = TypeVar("T")

REENTRANT = "CheckpointFunctionBackward"  # the class name of such a checkpoint's node


class _Around(NamedTuple):
    """What the extra passes around the caller have set."""

    is_second: bool = False
    running: tuple[object, ...] = ()
    muted: Container[int] = ()  # the ids of the dicts of some parameters' hooks


_NO_PASSES = _Around()
_passes = ContextVar("sidegrad.passes", default=_NO_PASSES)


def _within(passes: _Around, action: Callable[[], T]) -> T:
    """`Context.run` puts the earlier value back in C, so that no interrupt can leave this one."""
    context = copy_context()
    context.run(_passes.set, passes)
    return context.run(action)


def nested_grad(
    outputs: Sequence[object],
    inputs: Sequence[object],
    grads: Sequence[Tensor],
    *,
    parameters: Sequence[Tensor],
    retain_graph: bool = False,
    create_graph: bool = False,
) -> tuple[Tensor | None, ...]:
    """`autograd.grad`, for results that the outer backward hands on to `parameters`.

    Their hooks run then, on the whole gradient, so they must not run here as well. The pass stays
    on this thread, whose flags a device's own thread would not have.
    """
    hooked = list(filter(None, map(gradient_hooks, parameters)))
    if not hooked and not _passes.get().muted:
        return run_backward(outputs, inputs, grads, retain_graph, create_graph)
    for hooks in hooked:  # they stay in place, since another thread's pass may need them
        for key, hook in list(hooks.items()):
            if not isinstance(hook, _Mutable):
                hooks[key] = _Mutable(hook, id(hooks))
    run = partial(run_backward, outputs, inputs, grads, retain_graph, create_graph)
    return _within(_passes.get()._replace(muted=set(map(id, hooked))), run)


class _Mutable:
    """A parameter's hook, which does nothing in this thread's nested pass."""

    def __init__(self, hook: Callable[[Tensor], Any], owner: int) -> None:
        update_wrapper(self, hook)
        self.hook, self.owner = hook, owner

    def __call__(self, grad: Tensor) -> Any:
        return None if self.owner in _passes.get().muted else self.hook(grad)


def extra_pass(
    nodes: Iterable[Node], ends: Iterable[Edge], action: Callable[[], T], second: bool = False
) -> T:
    """Run `action`, a pass through `nodes` that a later pass needs too. It stops at `ends`.

    In a `second` pass, nodes leave their side effects to the outer backward, which runs them too.
    """
    around, undo = _passes.get(), [protect_saved(nodes)]

    def stop(node: Node, slot: int, grads: tuple[Tensor | None, ...]) -> object:
        if not any(each is undo for each in _passes.get().running):
            return None
        # The pass runs on, with no gradient, to an earlier use of its parameters.
        undo.append(protect_saved(walk([node])))
        return tuple(None if i == slot else grad for i, grad in enumerate(grads))

    try:
        for node, slot in ends:
            if node.next_functions:  # a leaf's node leads nowhere, and other graphs share it
                undo.append(node.register_prehook(partial(stop, node, slot)).remove)
        passes = _Around(second or around.is_second, (*around.running, undo), around.muted)
        return _within(passes, action)
    finally:
        while undo:
            undo.pop()()


def in_a_backward(action: Callable[[], T]) -> T:
    """Run `action` in a backward pass, where a module's run counts as a repeat."""
    if backward_id() is not None:
        return action()
    results = []
    with torch.inference_mode(False), torch.enable_grad():
        leaf = torch.zeros((), device="cpu", requires_grad=True)
        root = leaf.clone()
        root.register_hook(lambda _: results.append(action()))
        torch.autograd.grad(root, leaf)
    return results[0]


@contextmanager
def buffers_kept(recomputable: nn.Module) -> Iterator[None]:
    """Put back the buffers of the modules that a checkpoint recomputes for an extra pass.

    Otherwise BatchNorm's statistics would be updated once too often.
    """
    thread = threading.get_ident()
    with ExitStack() as undo:

        def remember(buffers: dict[str, Tensor], module: nn.Module, _: Any) -> None:
            if threading.get_ident() == thread:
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
    if any(type(node).__name__ == REENTRANT for node in nodes):
        raise RuntimeError(
            f"{holder} contains a reentrant checkpoint, whose parameters its local gradient "
            "cannot reach. Pass use_reentrant=False to checkpoint."
        )


def in_second_pass() -> bool:
    return _passes.get().is_second


def _restore(module: nn.Module, name: str, buffer: Tensor, values: Tensor) -> None:
    if 0 not in buffer.stride():  # an expanded tensor cannot have been written to
        buffer.data.copy_(values)  # through .data, since pending backwards have saved the buffer
    setattr(module, name, buffer)
