"""One call of a selected module. Its reach decides how it is run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sidegrad._compiled.frames import Frames, resumed, undivided, works_in_place
from sidegrad._compiled.tracing import follow_side_effects
from sidegrad._engine import injection, share
from sidegrad._engine.call import Call
from sidegrad._engine.site import Site
from sidegrad._engine.term import Term
from sidegrad._protocol import arranged
from sidegrad._reach import any_module
from sidegrad._reach.conv_linear import BackwardWeight, Wiring
from sidegrad._reach.intercepting import intercepting
from sidegrad._reach.packing import packed
from sidegrad._text import add_context
from sidegrad._torch import trees
from sidegrad._torch.axis_tags import mark_output
from sidegrad._torch.compiling import Compiler, entry_point, repeatable, set_compiler
from sidegrad._torch.precision import autocast_dtype
from sidegrad._torch.private import is_compiled, modules_in

_SPLIT = {False: Wiring(), True: Wiring(copies=True)}


class Run:
    """Only its own methods assign to its fields.

    None of them reads the site's name, so that layers of one kind can share a compiled graph.
    """

    output: Any = None  # what the model goes on with
    picked: Tensor  # the tensor in `output` that the objective is about
    sources: list[Tensor]  # that one, or the several that it is packed from
    unpack: Callable[[Tensor], Any] | None = None
    local: Tensor | None = None  # an alias of `picked`, whose gradient goes where the reach says
    is_copy = False  # whether `local` has values of its own
    was_eager = False  # whether the compiler has left its route out
    layer_input: Tensor | None = None
    backward_weight: BackwardWeight | None = None  # in place of the rule's own
    _entry: any_module.Entry | None = None
    share: Any = None
    joint: Any = None  # where g and h meet, if it has a Share
    autocast: torch.dtype | None = None
    tracks = False  # whether the axes are being tracked
    had_grad = True
    is_cut_off = False  # whether its output has a graph that `local` does not lead into
    captured: list[Any]  # for each source that the site feeds
    loss: Tensor | None = None  # if one compiled graph holds the module and its objective
    before: "Run"  # the run that a compiled part has left before this one

    def __init__(
        self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any], follows_rule: bool = True
    ) -> None:
        self.site, self.args, self.kwargs, self.follows_rule = site, args, kwargs, follows_rule
        self.stock = site.stock_route()
        self.confines = site.reach == "layer" and (self.stock is None or site.pick is not None)
        self.shrink = getattr(site.objective, "shrink_local", None) if site.may_shrink else None
        self.shrinks = self.shrink is not None
        if site.replaces_weight and self.stock is None and site.projection_route() is None:
            raise TypeError(
                f"{site.label} has become a {type(site.module).__name__} since attach, and its "
                "feedback rule needs a conv or linear layer. Call net.remove(), and attach again."
            )

    def begin(self, share: Any, tracks: bool) -> None:
        self.share, self.tracks = share, tracks

    def send_back_through(self, backward_weight: BackwardWeight) -> None:
        self.backward_weight = backward_weight

    def replace_output(self, output: Any) -> None:
        self.output = output

    def map_arguments(self, change: Callable[[Tensor], Tensor]) -> None:
        self.args = tuple([change(v) if isinstance(v, Tensor) else v for v in self.args])
        self.kwargs = {k: change(v) if isinstance(v, Tensor) else v for k, v in self.kwargs.items()}

    @entry_point
    def route(self) -> None:
        """Run the module. If no one graph can hold all of this, only its forward is compiled."""
        if is_dynamo_compiling():
            return self.route_with(None)
        compiler, self.was_eager = set_compiler(None), True
        try:
            return self.route_with(compiler)
        finally:
            set_compiler(compiler)

    def route_with(self, compiler: Compiler) -> None:
        site, args, kwargs = self.site, self.args, self.kwargs
        if site.wants_input or self.confines:
            self.enter()
        matrix = self._backward_weight() if site.replaces_weight else None
        splits = site.reach == "layer" and not self.confines
        if self.stock is not None and (splits or matrix is not None):
            self.is_copy = matrix is None and not self.shrinks and not is_dynamo_compiling()
            wiring = _SPLIT[self.is_copy] if matrix is None else Wiring(splits, matrix)
            self.output, self.local = self.stock(site.module, wiring, *args, **kwargs)
            return self.leave()
        forward = site.forward
        if matrix is not None or site.calls_out_proj:
            route = site.projection_route()
            forward = forward if route is None else partial(_explained, site, route, matrix)
        if compiler is not None and not self.confines:  # a compiled part takes only one backward
            output = resumed(compiler, forward, *args, **kwargs)
        elif self.confines and not is_dynamo_compiling():
            # A checkpoint's recomputation is not intercepted, so compiled modules would recompile.
            with repeatable() if is_compiled(modules_in(site.module)) else intercepting():
                output = forward(*args, **kwargs)
        else:
            output = forward(*args, **kwargs)
        if is_dynamo_compiling():
            follow_side_effects()
        self.output = output
        return self.leave()

    def route_for_checkpoint(self, compiler: Compiler, frames: Frames) -> None:
        """Run it as a checkpoint's recomputation will: with no step, and no feedback rule."""
        if compiler is None or self.site.rule is not None or works_in_place(self.site.module):
            self.route_with(None)
        else:
            with undivided():
                frames.call(compiler, self.site.kind, _route, self, self.args, self.kwargs)

    def for_objective(self) -> Tensor:
        """`local`, as the objective asks for it."""
        objective, local = self.site.objective, self.local
        assert local is not None
        local = local.detach() if self.site.sends_nothing else local
        return arranged(objective, local) if self.site.needs_axes and self.unpack is None else local

    def save_as_placeholder(self) -> None:
        if self.local is not None and not self.shrinks:
            injection.save_as_placeholder(self.for_objective(), self.layer_input)

    def enter(self) -> None:
        if self.site.wants_input:
            tensors = trees.tensors((self.args, self.kwargs))
            if not tensors:
                raise TypeError(
                    f"{self.site.label}: its objective asks for layer_input, but it was called "
                    "with no tensor. Remove the objective's parameter layer_input, or select "
                    "another module."
                )
            self.layer_input = tensors[0].detach().clone()
        if self.confines:
            self._entry = any_module.enter((self.args, self.kwargs) if self.kwargs else self.args)

    def leave(self) -> None:
        site = self.site
        if self.tracks and (site.needs_axes or site.feeds):
            input = trees.tensors((self.args, self.kwargs))[0] if self.stock is not None else None
            for tensor in trees.tensors((self.output, self.local)):
                mark_output(tensor, site.sequence_first, input, site.label if site.pairs_samples else "")
        if site.reach is None:
            return
        picked = self.output if self.local is not None else site.picked(self.output, several=True)
        if isinstance(picked, Tensor):
            self.picked, self.sources = picked, [picked]
        else:
            self.picked, self.sources, self.unpack = packed(picked)
        if self._entry is not None:
            parts = [site.module, *site.inner_rules]
            self.local = any_module.leave(site, parts, self._entry, self.picked)
        elif self.local is None:  # upstream and isolated are ordinary autograd
            self.local = self.picked.clone() if is_dynamo_compiling() else self.picked

    def note(self, call: Call) -> None:
        """Record what must be read right after the module has run, in the same compiled graph."""
        self.had_grad = torch.is_grad_enabled()
        if self.site.feeds:
            self.captured = [source._capture(call, self.output) for source in self.site.feeds]
        if self.local is not None:
            self.autocast = autocast_dtype(self.local)
            self.is_cut_off = not self.local.requires_grad and self.picked.requires_grad
            if self.share is not None:
                self.output, self.local, self.joint = share.join(self, call.view)

    def evaluate(self, function: Callable[..., Tensor], term: Term) -> None:
        local = self.for_objective().clone()  # the objective may work in place
        self.loss = function(term, local, self.layer_input, self.unpack)

    def follow(self, before: "Run", keeps_local: bool) -> None:
        """Join the chain of runs that compiled parts leave for their step."""
        self.before, self.local = before, self.local if keeps_local else None

    def release(self) -> Any:
        """Return the output, and keep no more than the objective needs."""
        output = self.output
        self.args = self.kwargs = self.output = self.picked = self.sources = None  # type: ignore[assignment]
        self._entry = None
        return output

    def _backward_weight(self) -> BackwardWeight:
        if self.backward_weight is not None:
            return self.backward_weight
        if not self.follows_rule or self.site.rule is None:  # a recomputation must save the same
            return _the_weight
        inputs = trees.tensors((self.args, self.kwargs))
        return self.site.rule._for_run(any(tensor.requires_grad for tensor in inputs))


def _route(run: Run, *tensors_at_hand: Any) -> None:
    run.route()


def _explained(site: Site, route: Callable[..., Any], matrix: Any, /, *args: Any, **kw: Any) -> Any:
    try:
        return route(site.module, matrix, *args, **kw)
    except TypeError as error:
        add_context(error, f"Raised by {site.label}, which has a feedback rule.")
        raise


def _the_weight(weight: Tensor) -> Tensor:
    return weight
