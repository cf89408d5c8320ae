"""Tell `torch.compile` what to leave alone. The rest of its support is in `_compiled`."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
Compiler = Any  # Dynamo's callback for the next Python frame; None outside torch.compile

COMPILED = "CompiledFunctionBackward"  # the class name of a compiled graph's node

_frames: Any = torch._C._dynamo.eval_frame

# Eager mode needs none of these, and must keep working if torch renames one.
_NEEDED = "set_eval_frame", "set_code_exec_strategy", "_FrameAction", "_FrameExecStrategy"
CAN_COMPILE = all(hasattr(_frames, name) for name in _NEEDED)

# Returns the one before. A helper around this would itself be compiled.
set_compiler: Callable[[Compiler], Compiler] = getattr(_frames, "set_eval_frame", lambda _: None)


def uncompiled(advice: str) -> Callable[[F], F]:
    """`torch.compiler.disable`, with types. Under `fullgraph=True` the error shows `advice`."""
    return cast(Callable[[F], F], torch.compiler.disable(reason=advice))


def break_graph(advice: str) -> None:
    """Have the entry point around the caller run eagerly. `fullgraph=True` shows `advice`."""
    torch._dynamo.graph_break(msg=advice)


def entry_point(function: F) -> F:
    """`function` may be traced into its caller's graph, but is never compiled by itself."""
    return _skipped(function, "DEFAULT")


def traced_or_eager(function: F) -> F:
    """The same, also for all that it calls. This costs no time in a call."""
    return _skipped(function, "SKIP")


def _skipped(function: F, below: str) -> F:
    if CAN_COMPILE:
        actions = _frames._FrameAction.SKIP, getattr(_frames._FrameAction, below)
        _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(*actions))
    return function


def while_tracing(function: Callable[..., Any], *args: object) -> None:
    """Nothing, in an eager call. The compiler calls `function` at once, outside its graph.

    Each argument then comes as a function that gives it. A tensor is given as zeros of its form.
    """


def changing(number: float) -> Tensor | None:
    """None, in an eager call. The compiler gives a tensor for a number that it takes as a variable.

    Most operators would make that number a constant.
    """
    return None


@contextmanager
def never_compiled() -> Iterator[None]:
    """Run even compiled modules eagerly, in this thread alone."""
    before, home = set_compiler(None), torch._dynamo.eval_frame
    stance = vars(home)["_stance"] = _EagerInThread(vars(home).get("_stance"))
    try:
        yield
    finally:
        stance.thread = None
        while isinstance(top := home._stance, _EagerInThread) and top.thread is None:
            home._stance = top.other
        set_compiler(before)


class _EagerInThread:
    """`torch.compiler.set_stance("force_eager")` would act on all threads. They see `other`."""

    def __init__(self, other: Any) -> None:
        self.other = other
        self.thread: int | None = threading.get_ident()

    @traced_or_eager
    def __getattr__(self, name: str) -> Any:
        is_eager = name == "stance" and self.thread == threading.get_ident()
        return "force_eager" if is_eager else getattr(self.other, name)


def repeatable() -> AbstractContextManager[Any]:
    """Keep the backward of what is compiled meanwhile from writing over what it has saved."""
    return switched_off(torch._functorch.config, "donated_buffer")


@contextmanager
def switched_off(config: object, name: str) -> Iterator[None]:
    """`config.patch` would leave a new class to the cycle collector in every step."""
    before = getattr(config, name, None)
    if before:
        setattr(config, name, False)
    try:
        yield
    finally:
        if before:
            setattr(config, name, before)


def allow_repeats(node: Any) -> None:
    """Mark a node that was compiled under `repeatable`. torch would read the current setting."""
    if (metadata := node._forward_cls.metadata).bw_donated_idxs is None:
        metadata.bw_donated_idxs = []
