"""A selected module, and how to run it along its route."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from sidegrad._attach.selection import label
from sidegrad._autograd import trees
from sidegrad._autograd.precision import can_have_gradient
from sidegrad._protocol import Pick, part_of
from sidegrad._routing import block
from sidegrad._routing.affine import BackwardWeight, Wiring
from sidegrad._routing.merging import merging_gradients
from sidegrad._routing.stock import stock_route
from sidegrad._text import add_context, describe
from sidegrad._torch_private import child, copy_on_write
from sidegrad.feedback._rule import Rule, WeightRule

T = TypeVar("T")

REACHES = ("layer", "upstream", "isolated")


class Run(NamedTuple):
    """One run of a selected module. With no objective, it has only an output."""

    output: Any  # what the model goes on with
    picked: Tensor | None = None  # the tensor in `output` that the objective is about
    local: Tensor | None = None  # its copy on the route
    layer_input: Tensor | None = None


@dataclass
class Site:
    name: str
    module: nn.Module
    model: nn.Module
    reach: str | None  # None if it has no objective
    pick: Pick | None
    wants_input: bool
    own_forward: Callable[..., Any] | None  # set on the instance by someone else
    rule: Rule | None
    inner_rules: list[Rule] = field(default_factory=list)  # they learn with the module
    parent: nn.Module | None = None
    known: tuple[str, ...] = ()  # the names of the module's parameters at attach

    @property
    def label(self) -> str:
        return label(self.name)

    @property
    def is_stock(self) -> bool:
        """Whether this is a conv or linear layer with torch's own forward."""
        return self.own_forward is None and stock_route(self.module) is not None

    @property
    def is_block(self) -> bool:
        """Whether the route is the one for any module."""
        return self.reach == "layer" and (not self.is_stock or self.pick is not None)

    @property
    def changes_task_gradient(self) -> bool:
        """Whether the site acts even when its objective's weight is zero."""
        return self.rule is not None or self.reach == "isolated"

    @property
    def attachment(self) -> str:
        return "an objective" if self.rule is None else "a feedback rule"

    @property
    def purpose(self) -> str:
        return "local gradient" if self.rule is None else "feedback"

    @property
    def how_to_skip(self) -> str:
        if self.changes_task_gradient:
            return "leave it out of the selection"
        return f'set net.weights["{self.name}"] = 0 or select another module'

    def refuse_adapters(self) -> None:
        """Refuse a layer that has gained trainable parts around its tap, which `h` would miss."""
        if self.parent is None:
            return
        outer = child(self.parent, self.name.rpartition(".")[2])
        if outer is self.module and hasattr(vars(outer).get("forward"), "site"):
            return
        if outer is None or all(part is not self.module for part in outer.modules()):
            return
        known = {id(p) for name, p in self.module.named_parameters() if name in self.known}
        for name, parameter in outer.named_parameters():
            if parameter.requires_grad and id(parameter) not in known:
                raise RuntimeError(
                    f'{self.label} was wrapped after attach, and gained the parameter "{name}", '
                    f"which its {self.purpose} would miss. Call net.remove(), add the adapters, "
                    "and then attach."
                )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The module's ordinary forward."""
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def backward_weight(self, weight: Tensor, sends_back: bool) -> Tensor:
        assert isinstance(self.rule, WeightRule)
        return self.ask_rule(self.rule._beside, weight, sends_back)

    def ask_rule(self, method: Callable[..., T], *args: Any) -> T:
        """Call a method of the feedback rule. Any error that it raises gains the layer's name."""
        try:
            return method(*args)
        except Exception as error:
            add_context(error, f"Raised by the feedback rule of {self.label}.")
            raise

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any], feedback: BackwardWeight) -> Run:
        """Run the module. `feedback` supplies the backward weight, if the rule is of that kind."""
        layer_input, entry = self.enter(args, kwargs)
        if isinstance(self.rule, WeightRule) and not self.is_stock:
            raise TypeError(
                f"{self.label} has become a {type(self.module).__name__} since attach, and its "
                "feedback rule needs torch's own forward. Call net.remove(), and attach again."
            )
        splits = self.reach == "layer" and entry is None
        wiring = Wiring(splits, feedback if isinstance(self.rule, WeightRule) else None)
        route = stock_route(self.module)
        if route is not None and (splits or wiring.backward_weight is not None):
            output, local = route(self.module, wiring, *args, **kwargs)
        elif entry is not None:
            with merging_gradients():
                output, local = self.forward(*args, **kwargs), None
        else:
            output, local = self.forward(*args, **kwargs), None
        return self.leave(layer_input, entry, output, local)

    def enter(self, args: Any, kwargs: Any) -> tuple[Tensor | None, Tensor | None]:
        layer_input = self._copy_input(args, kwargs) if self.wants_input else None
        return layer_input, block.enter((args, kwargs)) if self.is_block else None

    def leave(
        self, layer_input: Tensor | None, entry: Tensor | None, output: Any, local: Tensor | None
    ) -> Run:
        if self.reach is None:
            return Run(output)
        picked = self.picked(output)
        if entry is not None:
            parts = [self.module, *self.inner_rules]
            local = block.leave(self.label, parts, self.model, entry, picked)
        elif local is None:  # upstream and isolated are ordinary autograd
            local = copy_on_write(picked)
        return Run(output, picked, local, layer_input)

    def _copy_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        tensors = trees.tensors((args, kwargs))
        if not tensors:
            raise TypeError(
                f"{self.label}: its objective asks for layer_input, but it was called with no "
                "tensor. Remove that parameter, or select another module."
            )
        return tensors[0].detach().clone()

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
