"""A selected module, and one run of it along its route."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._protocol import Pick, part_of
from sidegrad._routes import any_module
from sidegrad._routes.conv_linear import BackwardWeight, Wiring
from sidegrad._routes.intercepting import intercepting
from sidegrad._routes.packing import packed
from sidegrad._routes.projections import projection_route
from sidegrad._routes.rule import Rule
from sidegrad._routes.torch_layers import stock_route
from sidegrad._text import describe, label
from sidegrad._torch import trees
from sidegrad._torch.precision import can_have_gradient
from sidegrad._torch.private import child, copy_on_write

REACHES = ("layer", "upstream", "isolated")

_SPLIT = Wiring()


@dataclass
class Site:
    """What `attach` has decided about one module."""

    name: str
    module: nn.Module
    model: nn.Module
    own_forward: Callable[..., Any] | None  # set on the instance by someone else
    reach: str | None = None  # None if it has no objective
    pick: Pick | None = None
    wants_input: bool = False
    may_skip: bool = False
    check_axes: Callable[[Tensor], None] | None = None
    rule: Rule | None = None
    calls_out_proj: bool = False  # an attention layer whose out_proj has a rule
    inner_rules: list[Rule] = field(default_factory=list)  # they learn with the module

    def __post_init__(self) -> None:
        self.label = label(self.name)
        path, _, self._key = self.name.rpartition(".")
        self._parent = self.model.get_submodule(path) if self.name else None
        self._known = set(dict(self.module.named_parameters()))
        # Whether it acts even when its objective's weight is zero.
        self.changes_task_gradient = self.rule is not None or self.reach == "isolated"
        self.changes_task_gradient |= self.calls_out_proj
        self.attachment = "an objective" if self.rule is None else "a feedback rule"
        self.purpose = "local gradient" if self.rule is None else "feedback"
        self.how_to_skip = f'set net.weights["{self.name}"] = 0 or select another module'
        if self.changes_task_gradient:
            self.how_to_skip = "leave it out of the selection"

    def stock_route(self) -> Callable[..., Any] | None:
        """The route of a conv or linear layer with torch's own forward, if this is one."""
        return stock_route(self.module) if self.own_forward is None else None

    def projection_route(self) -> Callable[..., Any] | None:
        return projection_route(self.module) if self.own_forward is None else None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The module's ordinary forward."""
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def refuse_adapters(self) -> None:
        """Refuse a layer that has gained trainable parts around its tap, which `h` would miss."""
        outer = None if self._parent is None else child(self._parent, self._key)
        if outer is self.module and hasattr(vars(outer).get("forward"), "site"):
            return
        if outer is None or all(part is not self.module for part in outer.modules()):
            return
        known = {id(p) for name, p in self.module.named_parameters() if name in self._known}
        for name, parameter in outer.named_parameters():
            if parameter.requires_grad and id(parameter) not in known:
                raise RuntimeError(
                    f'{self.label} was wrapped after attach, and gained the parameter "{name}", '
                    f"which its {self.purpose} would miss. Call net.remove(), add the adapters, "
                    "and then attach."
                )

    def picked(self, output: Any, several: bool = False) -> Any:
        """The tensor in `output` that the objective or the rule is about, or `several`."""
        try:
            picked = part_of(output, self.pick)
        except (LookupError, TypeError, AttributeError) as error:
            raise TypeError(
                f"{self.label} returned {describe(output)}, on which pick={self.pick!r} failed "
                f"({error}). Give this layer a pick that fits, or none."
            ) from error
        found = [picked]
        if several and self.pick is not None and not isinstance(picked, Tensor):
            found = [t for t in trees.tensors(picked) if can_have_gradient(t)] or found
        if not isinstance(found[0], Tensor):
            raise TypeError(
                f"{self.label}: expected a tensor for its objective, found {describe(picked)}. "
                f"Choose one with an index, a key or a function: attach(..., "
                f'pick={{"{self.name}": 0}}). A tuple of those chooses several.'
            )
        for tensor in found:
            if tensor.is_nested or not can_have_gradient(tensor):
                raise TypeError(
                    f"{self.label}: expected a dense floating-point tensor for its objective, "
                    f"found {describe(tensor)}. Select another module or output; in a "
                    "TransformerEncoder, pass enable_nested_tensor=False."
                )
        return picked


class Run:
    """One run of a site: `enter`, `forward` and `leave`. With no objective it has no copy."""

    output: Any = None  # what the model goes on with
    picked: Tensor  # the tensor in `output` that the objective is about
    sources: list[Tensor]  # that one, or the several that it is packed from
    unpack: Callable[[Tensor], Any] | None = None
    local: Tensor | None = None  # its copy on the route
    layer_input: Tensor | None = None
    backward_weight: BackwardWeight | None = None
    _entry: any_module.Entry | None = None

    def __init__(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.site, self.args, self.kwargs = site, args, kwargs
        self.stock = site.stock_route()
        self.confines = site.reach == "layer" and (self.stock is None or site.pick is not None)
        if site.rule is not None and site.rule._replaces_weight:
            if self.stock is None and site.projection_route() is None:
                raise TypeError(
                    f"{site.label} has become a {type(site.module).__name__} since attach, and its "
                    "feedback rule needs torch's own forward. Call net.remove(), and attach again."
                )
            self.backward_weight = _the_weight  # a recomputation must take the same route

    def map_arguments(self, change: Callable[[Tensor], Tensor]) -> None:
        self.args = tuple([change(v) if isinstance(v, Tensor) else v for v in self.args])
        self.kwargs = {k: change(v) if isinstance(v, Tensor) else v for k, v in self.kwargs.items()}

    def use_rule(self) -> None:
        if self.site.rule is not None and self.backward_weight is not None:
            inputs = trees.tensors((self.args, self.kwargs))
            sends_back = any(tensor.requires_grad for tensor in inputs)
            self.backward_weight = self.site.rule._for_run(sends_back)

    def enter(self) -> None:
        if self.site.wants_input:
            tensors = trees.tensors((self.args, self.kwargs))
            if not tensors:
                raise TypeError(
                    f"{self.site.label}: its objective asks for layer_input, but it was called "
                    "with no tensor. Remove that parameter, or select another module."
                )
            self.layer_input = tensors[0].detach().clone()
        if self.confines:
            self._entry = any_module.enter((self.args, self.kwargs) if self.kwargs else self.args)

    def forward(self) -> None:
        site, args, kwargs = self.site, self.args, self.kwargs
        splits = site.reach == "layer" and not self.confines
        if self.stock is not None and (splits or self.backward_weight is not None):
            wiring = (
                _SPLIT if self.backward_weight is None else Wiring(splits, self.backward_weight)
            )
            self.output, self.local = self.stock(site.module, wiring, *args, **kwargs)
            return
        forward = site.forward
        if self.backward_weight is not None or site.calls_out_proj:
            route = site.projection_route()
            forward = (
                forward if route is None else partial(route, site.module, self.backward_weight)
            )
        if self.confines:
            with intercepting():
                self.output = forward(*args, **kwargs)
        else:
            self.output = forward(*args, **kwargs)

    def leave(self) -> None:
        site = self.site
        if site.reach is None:
            return
        picked = self.output if self.local is not None else site.picked(self.output, several=True)
        if isinstance(picked, Tensor):
            self.picked, self.sources = picked, [picked]
            if site.check_axes is not None and not torch.compiler.is_compiling():
                site.check_axes(picked)
        else:
            self.picked, self.sources, self.unpack = packed(picked)
        if self._entry is not None:
            parts = [site.module, *site.inner_rules]
            self.local = any_module.leave(site.label, parts, site.model, self._entry, self.picked)
        elif self.local is None:  # upstream and isolated are ordinary autograd
            self.local = copy_on_write(self.picked)


def _the_weight(weight: Tensor) -> Tensor:
    return weight
