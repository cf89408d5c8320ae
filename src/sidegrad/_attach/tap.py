"""Intercept a selected module's forward, on the instance, so that its class stays as it is."""

import threading
from collections.abc import Callable
from types import CodeType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from sidegrad._attach.call import Call, HeadCall, InjectingCall
from sidegrad._attach.isolation import ISOLATION_IS_EAGER
from sidegrad._attach.site import Site
from sidegrad._autograd.compiling import uncompiled
from sidegrad._routing.injection import save_as_inject
from sidegrad._torch_private import refuse_fullgraph, saving_is_hooked

_BLOCK_IS_EAGER = (
    'sidegrad compiles whole only on conv and linear layers or with reach="upstream", and outside '
    "checkpoints. Use that, or fullgraph=False."
)


class Current(threading.local):
    """The calls through one wrapper that this thread is in, innermost last."""

    def __init__(self) -> None:
        # A list, because at a graph break torch.compile loses assignments to a thread-local.
        self.calls: list[Call | None] = [None]


class InCall:
    """Has a wrapper's taps serve `call` for the length of a `with`."""

    def __init__(self, current: Current, call: Call | None) -> None:
        self.current, self.call = current, call

    def __enter__(self) -> None:
        self.current.calls.append(self.call)

    def __exit__(self, *_: Any) -> None:
        self.current.calls.pop()


class Tap:
    """Stands in for `module.forward`. Outside a call through the wrapper it changes no result."""

    def __init__(self, site: Site, current: Current) -> None:
        self.site = site
        self.current = current

    def install(self) -> None:
        vars(self.site.module)["forward"] = self

    def uninstall(self) -> None:
        attributes = vars(self.site.module)
        if attributes.get("forward") is not self:
            return  # someone has wrapped it since; it stays inside their wrapper, idle
        if self.site.own_forward is None:
            del attributes["forward"]
        else:
            attributes["forward"] = self.site.own_forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.current.calls[-1]
        if call is not None and not call.wants(self.site):
            call = None
        hooked = torch.is_grad_enabled() and saving_is_hooked()
        if call is None and not hooked:
            return self.site.forward(*args, **kwargs)
        if call is not None and self.site.reach == "isolated" and not isinstance(call, HeadCall):
            return self._run_isolated(call, args, kwargs)
        injects = isinstance(call, InjectingCall) and self.site.name in call.terms
        if injects or hooked or self.site.is_block:
            refuse_fullgraph(f"{self.site.label}: {_BLOCK_IS_EAGER}")
            return self._run_uncompiled(call, args, kwargs)
        return self._run(call, args, kwargs)

    def _run(self, call: Call | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if call is not None:
            return call.run(self.site, args, kwargs)
        # A checkpoint recomputes after the call has ended, and cannot tell whether there was one.
        # So inside a checkpoint the layer saves the same tensors with or without a call.
        run = self.site.run(args, kwargs, lambda weight: weight)
        if run.local is not None:
            save_as_inject(run.local, run.layer_input)
        return run.output

    _run_uncompiled = uncompiled(_BLOCK_IS_EAGER)(_run)
    _run_isolated = uncompiled(ISOLATION_IS_EAGER)(_run)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """What `inspect.signature` reads."""
        module = self.site.module
        return self.site.own_forward or MethodType(type(module).forward, module)

    @property
    def __code__(self) -> CodeType:
        """What `torch.export` reads."""
        return self.__wrapped__.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle of the bare model gets the ordinary forward, and needs no sidegrad."""
        if self.site.own_forward is not None:
            return getattr, (SimpleNamespace(forward=self.site.own_forward), "forward")
        return getattr, (self.site.module, "forward")  # read before the copy has its attributes


def own_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The forward that is set on the instance, unless it is only the class's."""
    forward = vars(module).get("forward")
    return None if forward == MethodType(type(module).forward, module) else forward
