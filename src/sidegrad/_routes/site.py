"""A selected module, and one run of it along its route."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from sidegrad._protocol import Pick, part_of
from sidegrad._routes import any_module
from sidegrad._routes.conv_linear import BackwardWeight, Wiring
from sidegrad._routes.intercepting import intercepting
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
    reach: str | None  # None if it has no objective
    pick: Pick | None
    wants_input: bool
    own_forward: Callable[..., Any] | None  # set on the instance by someone else
    rule: Rule | None
    inner_rules: list[Rule] = field(default_factory=list)  # they learn with the module

    def __post_init__(self) -> None:
        self.label = label(self.name)
        path, _, self._key = self.name.rpartition(".")
        self._parent = self.model.get_submodule(path) if self.name else None
        self._known = set(dict(self.module.named_parameters()))
        # Whether it acts even when its objective's weight is zero.
        self.changes_task_gradient = self.rule is not None or self.reach == "isolated"
        self.attachment = "an objective" if self.rule is None else "a feedback rule"
        self.purpose = "local gradient" if self.rule is None else "feedback"
        self.how_to_skip = f'set net.weights["{self.name}"] = 0 or select another module'
        if self.changes_task_gradient:
            self.how_to_skip = "leave it out of the selection"

    def stock_route(self) -> Callable[..., Any] | None:
        """The route of a conv or linear layer with torch's own forward, if this is one."""
        return stock_route(self.module) if self.own_forward is None else None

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

    def picked(self, output: Any) -> Tensor:
        """The tensor in `output` that the objective or the rule is about."""
        try:
            picked = part_of(output, self.pick)
        except (LookupError, TypeError, AttributeError) as error:
            raise TypeError(
                f"{self.label} returned {describe(output)}, on which pick={self.pick!r} failed "
                f"({error}). Give this layer a pick that fits, or none."
            ) from error
        if not isinstance(picked, Tensor):
            raise TypeError(
                f"{self.label}: expected a tensor for its objective, found {describe(picked)}. "
                f"Choose one with an index, a key or a function: attach(..., "
                f'pick={{"{self.name}": 0}}).'
            )
        if picked.is_nested or not can_have_gradient(picked):
            raise TypeError(
                f"{self.label}: expected a dense floating-point tensor for its objective, found "
                f"{describe(picked)}. Select another module or output; in a TransformerEncoder, "
                "pass enable_nested_tensor=False."
            )
        return picked


class Run:
    """One run of a site: `enter`, `forward` and `leave`. With no objective it has no copy."""

    output: Any = None  # what the model goes on with
    picked: Tensor  # the tensor in `output` that the objective is about
    local: Tensor | None = None  # its copy on the route
    layer_input: Tensor | None = None
    backward_weight: BackwardWeight | None = None
    _entry: any_module.Entry | None = None

    def __init__(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.site, self.args, self.kwargs = site, args, kwargs
        self.stock = site.stock_route()
        self.confines = site.reach == "layer" and (self.stock is None or site.pick is not None)
        if site.rule is not None and site.rule._replaces_weight:
            if self.stock is None:
                raise TypeError(
                    f"{site.label} has become a {type(site.module).__name__} since attach, and its "
                    "feedback rule needs torch's own forward. Call net.remove(), and attach again."
                )
            self.backward_weight = _the_weight  # a recomputation must take the same route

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
        elif self.confines:
            with intercepting():
                self.output = site.forward(*args, **kwargs)
        else:
            self.output = site.forward(*args, **kwargs)

    def leave(self) -> None:
        site = self.site
        if site.reach is None:
            return
        self.picked = self.output if self.local is not None else site.picked(self.output)
        if self._entry is not None:
            parts = [site.module, *site.inner_rules]
            self.local = any_module.leave(site.label, parts, site.model, self._entry, self.picked)
        elif self.local is None:  # upstream and isolated are ordinary autograd
            self.local = copy_on_write(self.picked)


def _the_weight(weight: Tensor) -> Tensor:
    return weight
