"""How the engine meets `torch.compile`, with every private name that this takes.

An entry point of the engine is either traced whole, as a part of its caller's graph, or it runs
eagerly. Then it pauses the compiler, and hands it only the user's own code.
"""

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch import nn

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


def resumed(compiler: Compiler, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` with the compiler switched on again."""
    if compiler is None:
        return function(*args, **kwargs)
    before = set_compiler(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        set_compiler(before)


def makes_cuda_graphs(compiler: Compiler) -> bool:
    """Whether it is inductor with `mode="reduce-overhead"`, or another setting that does so."""
    while (inner := getattr(compiler, "_torchdynamo_orig_backend", None)) is not None:
        compiler = inner
    if getattr(compiler, "compiler_name", None) != "inductor":
        return getattr(compiler, "compiler_name", None) == "cudagraphs"
    return bool(compiler.config.get("triton.cudagraphs", torch._inductor.config.triton.cudagraphs))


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


class Frames:
    """Copies of functions. torch keeps at most 8 graphs for one, and a net has more layers."""

    def __init__(self) -> None:
        self.copies: dict[Hashable, Callable[..., Any]] = {}

    def call(self, compiler: Compiler, kind: Hashable, function: Any, *args: Any) -> Any:
        """Compile `function(*args)`. The calls of one `kind` share their graphs.

        torch skips a function that has no tensor among its arguments.
        """
        if (function, kind) not in self.copies:
            name = f"{function.__name__}_{len(self.copies)}"  # torch tracks sizes by the name
            code = function.__code__.replace(co_name=name)
            self.copies[function, kind] = FunctionType(code, function.__globals__)
        return resumed(compiler, self.copies[function, kind], *args)


@torch.compiler.assume_constant_result
def ddp_divides_graphs() -> bool:
    return torch._dynamo.utils.get_optimize_ddp_mode().startswith("ddp_optimizer")


def works_in_place(module: nn.Module) -> bool:
    """Whether it starts with an in-place activation, on which torch's compiled backward fails."""
    while isinstance(module, nn.Sequential) and len(module):
        module = module[0]
    return getattr(module, "inplace", False) is True and not isinstance(module, nn.ReLU)


def undivided() -> AbstractContextManager[Any]:
    """Keep DDP's graph optimizer from splitting what is compiled meanwhile."""
    if torch.nn.parallel.DistributedDataParallel._active_ddp_module is None:
        return nullcontext()
    return _switched_off(torch._dynamo.config, "optimize_ddp")


def repeatable() -> AbstractContextManager[Any]:
    """Keep the backward of what is compiled meanwhile from writing over what it has saved."""
    return _switched_off(torch._functorch.config, "donated_buffer")


@contextmanager
def _switched_off(config: Any, name: str) -> Iterator[None]:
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
