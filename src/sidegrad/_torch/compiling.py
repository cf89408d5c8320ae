"""How the engine meets `torch.compile`, with every private name that this takes.

An entry point of the engine is either traced whole, as a part of its caller's graph, or it runs
eagerly. Then it pauses the compiler, and hands it only the user's own code.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from types import FunctionType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._dynamo import variables
from torch._dynamo.comptime import comptime
from torch._dynamo.types import FrameAction, FrameExecStrategy

F = TypeVar("F", bound=Callable[..., Any])
Compiler = Any  # what waits to compile the next Python frame; None if nothing does

_WRITERS = ("setitem", "iadd", "isub", "imul", "itruediv", "ipow")
_frames: Any = torch._C._dynamo.eval_frame

# Returns the one before. A helper around this would itself be compiled.
set_compiler: Callable[[Compiler], Compiler] = _frames.set_eval_frame


def uncompiled(advice: str) -> Callable[[F], F]:
    """`torch.compiler.disable`, with types. Under `fullgraph=True` the error shows `advice`."""
    return cast(Callable[[F], F], torch.compiler.disable(reason=advice))


def break_graph(advice: str) -> None:
    """Have the entry point around the caller run eagerly. `fullgraph=True` shows `advice`."""
    torch._dynamo.graph_break(msg=advice)


def entry_point(function: F) -> F:
    """Let a caller's graph hold `function`, but give it no graph of its own."""
    return _skipped(function, FrameAction.DEFAULT)


def traced_or_eager(function: F) -> F:
    """The same, and give none to anything that it calls. This costs no time in a call."""
    return _skipped(function, FrameAction.SKIP)


def _skipped(function: F, below: Any) -> F:
    _frames.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, below))
    return function


def resumed(compiler: Compiler, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `function` with `compiler` waiting again."""
    if compiler is None:
        return function(*args, **kwargs)
    before = set_compiler(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        set_compiler(before)


@contextmanager
def never_compiled() -> Iterator[None]:
    """Run even compiled modules eagerly."""
    before = set_compiler(None)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        set_compiler(before)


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


def while_tracing(function: Callable[..., Any], *args: Any) -> None:
    """Call `function` now, outside the graph. Each argument comes as a function that gives it.

    A tensor is given as zeros of its form. If the call fails, tracing goes on.
    """
    comptime(_call_now)


def break_unless_repeatable(start: Tensor, parameters: list[Tensor]) -> None:
    """Break the graph unless it takes two backward passes, back to `start` and `parameters`."""
    comptime(_check_repeatable)


def _check_repeatable(context: Any) -> None:
    parameters = [each.realize().as_proxy().node for each in _tracker(context, "parameters").items]
    uses = [user for parameter in parameters for user in parameter.users]
    node = min([_tracker(context, "start").as_proxy().node, *uses]).prev
    while (node := node.next).op != "root":
        name = getattr(node.target, "__name__", "")
        if name == "autograd_function_apply":
            backward = _tracer(context).output.nn_modules[node.args[1].target]
            name = "writes" if any(map(_writes, backward.graph.nodes)) else name
        if name in ("writes", "tag_activation_checkpoint"):
            context.graph_break(
                'With reach="layer", a module that holds a checkpoint, or a Function whose '
                "backward works in place, needs fullgraph=False."
            )


def _writes(node: Any) -> bool:
    name = node.target if node.op == "call_method" else getattr(node.target, "__name__", "")
    in_place = name.endswith(("_", "mutation")) or name in _WRITERS or "out" in node.kwargs
    return bool(in_place or getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def _tracer(context: Any) -> Any:
    return context._i_will_not_complain_if_bc_breaks_InstructionTranslator()


@torch.compiler.assume_constant_result
def ddp_divides_graphs() -> bool:
    return torch._dynamo.utils.get_optimize_ddp_mode().startswith("ddp_optimizer")


def works_in_place(module: nn.Module) -> bool:
    """Whether it starts with an in-place activation, on which torch's compiled backward fails."""
    while isinstance(module, nn.Sequential) and len(module):
        module = module[0]
    return getattr(module, "inplace", False) is True and not isinstance(module, nn.ReLU)


def undivided() -> AbstractContextManager[Any]:
    """Keep DDP from dividing what is compiled meanwhile."""
    if torch.nn.parallel.DistributedDataParallel._active_ddp_module is None:
        return nullcontext()
    return torch._dynamo.config.patch(optimize_ddp=False)  # type: ignore[no-any-return]


def _call_now(context: Any) -> None:
    function, args = (_tracker(context, name) for name in ("function", "args"))
    with suppress(Exception):  # the graph then breaks, and the eager call meets any real error
        function.get_function()(*(partial(_real, each) for each in args.items))


def _tracker(context: Any, name: str) -> Any:
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().realize()


def _real(tracker: Any) -> Any:
    tracker = tracker.realize()
    if isinstance(tracker, variables.TensorVariable):
        form = tracker.as_proxy().node.meta["example_value"]
        shape = [size if isinstance(size, int) else size.node.hint for size in form.shape]
        return torch.zeros(shape, dtype=form.dtype, device=form.device)
    if isinstance(tracker, variables.SymNodeVariable):
        return tracker.sym_num.node.hint
    if isinstance(tracker, variables.BaseListVariable):
        kind, items = tracker.python_type(), map(_real, tracker.items)
        return getattr(kind, "_make", kind)(items)
    if isinstance(tracker, variables.ConstDictVariable):
        return {_real(key.vt): _real(value) for key, value in tracker.items.items()}
    if isinstance(tracker, variables.UserDefinedObjectVariable):
        return tracker.value
    return tracker.as_python_constant()
