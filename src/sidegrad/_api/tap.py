"""Intercept a selected module's forward, on the instance, so that its class stays as it is."""

import inspect
import weakref
from collections.abc import Callable, Collection
from contextlib import suppress
from inspect import Parameter
from itertools import groupby
from types import CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from sidegrad._compiled import parts
from sidegrad._compiled.frames import Frames, resumed, works_in_place
from sidegrad._engine.current import HEAD, Current
from sidegrad._engine.run import Run
from sidegrad._engine.site import Site, bare_site
from sidegrad._engine.step import Step, save_as_in_a_step
from sidegrad._loop.loop import Loop
from sidegrad._torch.compiling import Compiler, break_graph, entry_point, set_compiler
from sidegrad._torch.optimizers import stop_listening
from sidegrad._torch.private import backward_id, saving_is_hooked


class Bypass(NamedTuple):
    """In place of a step: a method of the model has been called through the wrapper."""

    name: str


class Attachment:
    """The taps of one wrapper. They can be removed when it is no longer at hand."""

    def __init__(self, current: Current, loop: Loop, is_in_place: bool, ended: str) -> None:
        self.current, self.frames, self.is_in_place = current, Frames(), is_in_place
        self.loop = weakref.ref(loop)
        self.taps: list[Tap] = []  # each module's innermost comes first
        self.ended = ended  # how, if it has

    def end(self, how: str) -> None:
        for tap in reversed(self.taps):
            tap.uninstall()
        self.taps.clear()
        self.ended, self.is_in_place = self.ended or how, False
        if (loop := self.loop()) is not None:
            stop_listening(id(loop))


class Tap:
    """Replaces `module.forward`. Outside a call of the wrapper it gives the ordinary result."""

    def __init__(self, site: Site, attachment: Attachment) -> None:
        self.site, self.attachment, self.current = site, attachment, attachment.current
        vars(site.module)["forward"] = self._as_forward()

    def is_replaced(self) -> bool:
        """Whether the module has another forward, which its objective can simply follow."""
        site = self.site
        is_plain = site.rule is None and not site.place.calls_out_proj and type(self) is Tap
        return is_plain and own_forward(site.module) is not self and not site.has_new_parameters()

    def renewed(self) -> "Tap":
        """A tap around the new forward. If that still calls this one, it gets the old forward."""
        site = self.site
        self.site = bare_site(site.name, site.model, site.module, site.state.own_forward)
        site.state.own_forward = own_forward(site.module)
        return Tap(site, self.attachment)

    def _as_forward(self) -> MethodType:
        """A method, since torch.compile guards on a callable's identity, but not on `self`."""
        function: Any = self._function()
        with suppress(ValueError):  # a builtin has none
            signature, first = inspect.signature(self), Parameter("_tap", Parameter.POSITIONAL_ONLY)
            parameters = [first, *signature.parameters.values()]
            function.__signature__ = signature.replace(parameters=parameters)
        return MethodType(function, self)

    def _function(self) -> Callable[..., Any]:
        return FunctionType(_as_method.__code__, globals(), _as_method.__name__)

    def uninstall(self) -> None:
        attributes = vars(self.site.module)
        if own_forward(self.site.module) is not self:
            return  # another library has wrapped it; the tap stays inside, and does nothing
        if self.site.state.own_forward is None:
            del attributes["forward"]
        else:
            attributes["forward"] = self.site.state.own_forward

    @entry_point
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        site, step = self.site, self.current.steps[-1]
        if is_dynamo_compiling():
            return self._traced(step, args, kwargs)
        compiler = set_compiler(None)
        try:
            if not (isinstance(step, Step) and step.wants(site)):
                return self._outside(step, args, kwargs, compiler, saving_is_hooked())
            if compiler is None:
                return step.run(site, args, kwargs)
            return parts.run_compiled(
                step, Run(site, args, kwargs), compiler, self.attachment.frames
            )
        finally:
            set_compiler(compiler)

    def _traced(self, step: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        site, in_part = self.site, not (isinstance(step, Step) and step.is_traced)
        if in_part and torch.is_grad_enabled() and saving_is_hooked():
            break_graph(
                f"{site.label} is in a checkpoint, so it must run outside compiled graphs. Use "
                "fullgraph=False."
            )
        if not (isinstance(step, Step) and step.wants(site)):
            return self._outside(step, args, kwargs, None, False)
        return (
            parts.run_in_part(step, site, args, kwargs) if in_part else step.run(site, args, kwargs)
        )

    def _outside(
        self,
        step: object,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        compiler: Compiler,
        is_hooked: bool,
    ) -> Any:
        """A run that no step takes."""
        site, has_grad = self.site, torch.is_grad_enabled()
        if type(step) is Bypass and site.module.training and site.is_attached and has_grad:
            raise RuntimeError(
                f"net.{step.name} is the model's own method, so it would train with no objective "
                f"on {site.label}. Call the net itself, or attach to a module whose forward calls "
                f"that method. To run without objectives, call net.model.{step.name}."
            )
        if has_grad and self.attachment.is_in_place and len(self.current.steps) == 1:
            _refuse_outside_call(site)
        has_rule = site.rule is not None or site.place.calls_out_proj
        in_head = has_rule and step == HEAD and has_grad
        if in_head and site.rule is not None and not site.replaces_weight:
            raise RuntimeError(
                f"{site.label} is also used in a head, but its {type(site.rule).__name__} "
                "feedback lets no gradient pass through it. Give the head a layer of its own, or "
                "use another rule there."
            )
        # A checkpoint recomputes after the step, and must save the same tensors.
        if in_head or (is_hooked and has_grad):
            run = Run(site, args, kwargs)
            if not in_head:
                run.send_back_through(_the_weight)
            if compiler is None:
                run.call_module()
            else:
                parts.call_as_in_checkpoint(run, compiler, self.attachment.frames)
            if is_hooked:
                save_as_in_a_step(run, self.current)
            return run.output
        if compiler is None or works_in_place(site.module):
            return site.forward(*args, **kwargs)
        return self._compiled(args, kwargs, compiler)

    def _compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Compiler) -> Any:
        return self.attachment.frames.call(
            compiler, self.site.kind, _forward, self.site, args, kwargs
        )

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """What `inspect.signature` reads."""
        module = self.site.module
        return self.site.state.own_forward or MethodType(type(module).forward, module)

    @property
    def __code__(self) -> CodeType:
        """What `torch.export` reads."""
        return self.__wrapped__.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle of the bare model gets the ordinary forward, and needs no sidegrad."""
        if self.site.state.own_forward is not None:
            return getattr, (SimpleNamespace(forward=self.site.state.own_forward), "forward")
        return getattr, (self.site.module, "forward")  # read before the copy has its attributes


class SequenceTap(Tap):
    """For an `nn.Sequential` with a cut in it, which torch would not compile at all."""

    def __init__(self, site: Site, attachment: Attachment, with_cuts: set[nn.Module]) -> None:
        super().__init__(site, attachment)
        self.with_cuts = with_cuts

    def _compiled(self, args: tuple[Any, ...], kwargs: dict[str, Any], compiler: Compiler) -> Any:
        (x,) = (*args, *kwargs.values())
        for has_cut, group in groupby(self.site.module, self.with_cuts.__contains__):  # type: ignore[call-overload]
            layers = list(group)
            if has_cut:
                for layer in layers:
                    x = resumed(compiler, layer, x)
                continue
            while layers and works_in_place(layers[0]):
                x = layers.pop(0)(x)
            if layers:
                x = self.attachment.frames.call(compiler, tuple(layers), _chain, layers, x)
        return x


@entry_point
def _as_method(tap: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return tap(*args, **kwargs)


_as_method.__name__ = "__call__"  # a pickle reads this attribute of the ordinary forward


def _forward(site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return site.forward(*args, **kwargs)


def _refuse_outside_call(site: Site) -> None:
    acts = site.state.weight_to_trace is not None or site.changes_task_gradient
    if acts and backward_id() is None:  # in backward, a checkpoint is recomputing it
        raise RuntimeError(
            f"{site.label} ran with grad outside a call of the model, as through a method other "
            f"than forward, so its {site.purpose} would be lost. Call the model itself, or attach "
            "to a module whose forward calls that method. If this trains nothing, use "
            "torch.no_grad()."
        )


def _the_weight(weight: torch.Tensor) -> torch.Tensor:
    return weight


def _chain(layers: list[nn.Module], x: Any) -> Any:
    for layer in layers:
        x = layer(x)
    return x


def own_forward(module: nn.Module) -> Callable[..., Any] | None:
    """The forward that is set on the instance, unless it is only the class's."""
    forward = vars(module).get("forward")
    if getattr(forward, "__name__", None) == "__call__":  # a tap as a method, or a copy of one
        forward = getattr(forward, "__self__", forward)
    return None if forward == MethodType(type(module).forward, module) else forward


def taps_on(module: nn.Module) -> list[Tap]:
    """From the outermost inwards. Another library's forward may lie between them."""
    taps: list[Tap] = []
    forward = vars(module).get("forward")
    while forward is not None:
        if isinstance(tap := getattr(forward, "__self__", forward), Tap):
            taps.append(tap)
            forward = tap.site.state.own_forward
        else:
            forward = getattr(getattr(forward, "__func__", forward), "__wrapped__", None)
    return taps


def forward_without(module: nn.Module, ending: Collection[Attachment]) -> Callable[..., Any] | None:
    """What `own_forward` will give once these have ended."""
    forward = own_forward(module)
    while isinstance(forward, Tap) and forward.attachment in ending:
        forward = forward.site.state.own_forward
    return forward
