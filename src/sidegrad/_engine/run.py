"""One call of a selected module. Its route decides how it is run."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidegrad._engine import share
from sidegrad._engine.call import Call
from sidegrad._engine.plan import route_of
from sidegrad._engine.site import Site
from sidegrad._protocol import arranged
from sidegrad._reach import any_module
from sidegrad._reach.conv_linear import BackwardWeight, Wiring
from sidegrad._reach.intercepting import intercepting
from sidegrad._reach.packing import packed
from sidegrad._text import add_context
from sidegrad._torch import trees
from sidegrad._torch.axis_tags import mark_output
from sidegrad._torch.precision import autocast_dtype

Caller = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_SPLIT = Wiring()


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
    is_pooled = False  # whether those are already as small as the objective would make them
    layer_input: Tensor | None = None
    joint: share.Joint | None = None  # where g and h meet, if it has a Share
    autocast: torch.dtype | None = None
    had_grad = True
    is_cut_off = False  # whether its output has a graph that `local` does not lead into
    captured: list[Any]  # for each source that the site feeds

    def __init__(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.site, self.route, self.args, self.kwargs = site, route_of(site), args, kwargs

    def call_module(
        self, wiring: Wiring | None = None, tracks: bool = False, caller: Caller | None = None
    ) -> None:
        """A conv or linear layer takes `wiring`. A `caller` may compile any other forward."""
        site, route = self.site, self.route
        entry = self.enter() if route.confines or site.needs.wants_input else None
        matrix = self._backward_weight() if route.replaces_weight else None
        if matrix is not None:
            wiring = Wiring(route.splits, matrix)
        elif wiring is None and route.splits:
            wiring = _SPLIT
        if route.stock is not None and wiring is not None:
            layer, self.is_copy = site.module, wiring.copies
            self.output, self.local = route.stock(
                layer, route.op, wiring, *self.args, **self.kwargs
            )
            if wiring.grid_for is not None and self.local is not None:
                self.is_pooled = self.local.shape != self.output.shape
                self.picked, self.sources = self.output, [self.output]
                return None
            return self.leave(entry, tracks)
        forward = site.forward
        if matrix is not None or site.place.calls_out_proj:
            projection = site.projection_route()
            if projection is not None:
                forward = partial(_explained, site, projection, matrix)
        if route.confines:  # a compiled part would take only one backward
            with intercepting(site.module):
                output = call_forward(forward, self.args, self.kwargs)
        else:
            output = (call_forward if caller is None else caller)(forward, self.args, self.kwargs)
        self.output = output
        return self.leave(entry, tracks)

    def enter(self) -> any_module.Entry | None:
        """Keep what the module may yet change in place."""
        if self.site.needs.wants_input:
            tensors = trees.tensors((self.args, self.kwargs))
            if not tensors:
                raise TypeError(
                    f"{self.site.label}: its objective asks for layer_input, but it was called "
                    "with no tensor. Remove the objective's parameter layer_input, or select "
                    "another module."
                )
            self.layer_input = tensors[0].detach().clone()
        if not self.route.confines:
            return None
        return any_module.enter((self.args, self.kwargs) if self.kwargs else self.args)

    def leave(self, entry: any_module.Entry | None, tracks: bool) -> None:
        """Make `local`, unless the layer has."""
        site = self.site
        if tracks:
            self._mark_axes()
        if site.reach is None:
            return
        picked = self.output if self.local is not None else site.picked(self.output, several=True)
        if isinstance(picked, Tensor):
            self.picked, self.sources = picked, [picked]
        else:
            self.picked, self.sources, self.unpack = packed(picked)
        if entry is not None:
            parts = [site.module, *site.place.inner_rules]
            self.local = any_module.leave(site, parts, entry, self.picked)
        elif self.local is None:
            self.local = as_it_is(self.picked)

    def note(self, call: Call, weight: share.Weight | None) -> None:
        """Record what must be read right after the module has run, in the same compiled graph."""
        self.had_grad = torch.is_grad_enabled()
        if self.site.feeds:
            self.captured = [source._capture(call, self.output) for source in self.site.feeds]
        if self.local is not None:
            self.autocast = autocast_dtype(self.local)
            self.is_cut_off = not self.local.requires_grad and self.picked.requires_grad
            if isinstance(weight, share.Share):
                self.output, self.local, self.joint = share.join(self, weight, call)

    def _mark_axes(self) -> None:
        """Tag the outputs, so that an unknown axis raises and does not get a default."""
        site = self.site
        if site.needs.needs_axes or site.feeds:
            is_stock = self.route.stock is not None
            input = trees.tensors((self.args, self.kwargs))[0] if is_stock else None
            layer = site.label if site.needs.pairs_samples else ""
            for tensor in trees.tensors((self.output, self.local)):
                mark_output(tensor, site.place.sequence_first, input, layer)

    def for_objective(self) -> Tensor:
        """`local`, as the objective asks for it."""
        needs, local = self.site.needs, self.local
        assert local is not None
        local = local.detach() if needs.sends_nothing else local
        if needs.needs_axes and self.unpack is None:
            local = arranged(self.site.objective, local)
        return local

    def drop_local(self) -> None:
        self.local = None

    def send_back_through(self, backward_weight: BackwardWeight) -> None:
        self.route = self.route._replace(backward_weight=backward_weight)

    def send_upstream(self) -> None:
        """Let the local gradient go on to earlier layers, whatever the reach."""
        self.route = self.route._replace(splits=False, confines=False)

    def replace_output(self, output: object) -> None:
        self.output = output

    def map_arguments(self, change: Callable[[Tensor], Tensor]) -> None:
        self.args = tuple([change(v) if isinstance(v, Tensor) else v for v in self.args])
        if self.kwargs:
            given = self.kwargs.items()
            self.kwargs = {k: change(v) if isinstance(v, Tensor) else v for k, v in given}

    def release(self) -> Any:
        """Return the output, and keep no more than the objective needs."""
        output = self.output
        self.args = self.kwargs = self.output = self.picked = self.sources = None  # type: ignore[assignment]
        return output

    def _backward_weight(self) -> BackwardWeight:
        if self.route.backward_weight is not None:
            return self.route.backward_weight
        assert self.site.rule is not None
        inputs = trees.tensors((self.args, self.kwargs))
        return self.site.rule._for_run(any(tensor.requires_grad for tensor in inputs))


def call_forward(
    forward: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, Any]
) -> Any:
    return forward(*args, **kwargs)


def as_it_is(picked: Tensor) -> Tensor:
    """The reaches "upstream" and "isolated" are ordinary autograd. The compiler takes a copy."""
    return picked


def _explained(
    site: Site,
    route: Callable[..., Any],
    matrix: BackwardWeight | None,
    /,
    *args: object,
    **kw: object,
) -> Any:
    try:
        return route(site.module, matrix, *args, **kw)
    except TypeError as error:
        add_context(error, f"Raised by {site.label}, which has a feedback rule.")
        raise
