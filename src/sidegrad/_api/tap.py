"""Intercept a selected module's forward, on the instance, so that its class stays as it is."""

import threading
from collections.abc import Callable
from types import CodeType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch import nn

from sidegrad._isolation.stage import ISOLATION_IS_EAGER
from sidegrad._routes.site import Run, Site
from sidegrad._step.step import Step, run_outside_step
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.private import compiler_is_off, refuse_fullgraph, saving_is_hooked

_MODULE_IS_EAGER = (
    'sidegrad compiles whole only on conv and linear layers or with reach="upstream", and outside '
    "checkpoints. Use that, or fullgraph=False."
)
HEAD = "head"  # in place of a step: an objective is running, and may call parts of the model


class Current(threading.local):
    """The steps of one wrapper that this thread is in, innermost last."""

    def __init__(self) -> None:
        # A list, because at a graph break torch.compile loses assignments to a thread-local.
        self.steps: list[Step | str | None] = [None]


class Serving:
    """Has a wrapper's taps serve `step` for the length of a `with`."""

    def __init__(self, current: Current, step: Step | str | None) -> None:
        self.current, self.step = current, step

    def __enter__(self) -> None:
        self.current.steps.append(self.step)

    def __exit__(self, *_: Any) -> None:
        self.current.steps.pop()


class Tap:
    """Stands in for `module.forward`. Outside a call of the wrapper it changes no result."""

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
        site, step = self.site, self.current.steps[-1]
        wanted = isinstance(step, Step) and step.wants(site)
        if wanted and compiler_is_off():
            return step.run(Run(site, args, kwargs))  # type: ignore[union-attr]
        grad_enabled = torch.is_grad_enabled()
        hooked = grad_enabled and saving_is_hooked()
        serve: Callable[[Run], Any] = run_outside_step
        reasons = [_MODULE_IS_EAGER] if hooked else []
        if isinstance(step, Step) and wanted:
            if site.reach == "isolated":
                return _isolated(step.run, Run(site, args, kwargs))
            serve = step.run
            asked = step.stages if site.name in step.objectives else ()
            reasons += [why for why in [stage.needs_eager(site.name) for stage in asked] if why]
        elif step == HEAD and (site.rule is not None or site.calls_out_proj) and grad_enabled:
            serve = _run_in_head
        elif not hooked:
            return site.forward(*args, **kwargs)
        run = Run(site, args, kwargs)
        if not (reasons or run.confines):
            return serve(run)
        refuse_fullgraph(f"{site.label}: {reasons[0] if reasons else _MODULE_IS_EAGER}")
        return _eagerly(serve, run)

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


def _call(serve: Callable[[Run], Any], run: Run) -> Any:
    return serve(run)


_eagerly, _isolated = uncompiled(_MODULE_IS_EAGER)(_call), uncompiled(ISOLATION_IS_EAGER)(_call)


def _run_in_head(run: Run) -> Any:
    """A part of the model serves in a head. Its rule applies, and its objective does not."""
    if run.backward_weight is None and run.site.rule is not None:
        raise RuntimeError(
            f"{run.site.label} takes {type(run.site.rule).__name__} feedback, which lets no "
            "gradient pass, and also serves in a head. Give the head a layer of its own, or use "
            "another rule there."
        )
    run.use_rule()
    return run_outside_step(run)


def own_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The forward that is set on the instance, unless it is only the class's."""
    forward = vars(module).get("forward")
    return None if forward == MethodType(type(module).forward, module) else forward
