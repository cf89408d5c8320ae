"""Hand single functions to the compiler, from an entry point that has paused it."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from types import FunctionType
from typing import Any

import torch
import torch._dynamo
import torch._inductor.config
from torch import nn

from sidegrad._torch.compiling import Compiler, set_compiler, switched_off


def resumed(
    compiler: Compiler, function: Callable[..., Any], *args: object, **kwargs: object
) -> Any:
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


class Frames:
    """Copies of functions. torch keeps at most 8 graphs for one, and a net has more layers."""

    def __init__(self) -> None:
        self.copies: dict[Hashable, Callable[..., Any]] = {}

    def call(self, compiler: Compiler, kind: Hashable, function: Any, *args: object) -> Any:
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
    return switched_off(torch._dynamo.config, "optimize_ddp")
