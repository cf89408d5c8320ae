"""A site: one selected module, with its objective, its feedback rule and its options."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from sidegrad._engine.decisions import Plan, Route
from sidegrad._engine.share import Weight
from sidegrad._engine.sources import Source, Sources
from sidegrad._protocol import Needs, Objective, Pick, built_in_parts, part_of
from sidegrad._reach.own_forward import with_backward_weight
from sidegrad._reach.projections import projection_route
from sidegrad._reach.rule import Rule
from sidegrad._reach.torch_layers import StockRoute, stock_route
from sidegrad._runs import joins
from sidegrad._text import describe, label
from sidegrad._torch import trees
from sidegrad._torch.precision import can_have_gradient
from sidegrad._torch.private import child
from sidegrad._torch.weight_calls import CONVS, TRANSPOSED

REACHES = ("layer", "upstream", "isolated")


class Placement(NamedTuple):
    """Where a selected module stands in its model."""

    parent: nn.Module | None = None
    key: str = ""  # its name in the parent
    parameters: frozenset[str] = frozenset()  # the names that it had at `attach`
    may_skip: bool = False
    sequence_first: bool = False
    is_output_layer: bool = False  # of a language model
    may_run_in_pieces: bool = False  # a Sequential whose layers the model may call one by one
    calls_out_proj: bool = False  # an attention layer whose out_proj has a rule
    inner_rules: tuple[Rule, ...] = ()  # they learn with the module


class Inputs(NamedTuple):
    """Where an objective's target and mask come from."""

    target: Sources = None
    mask: Sources = None  # here None means that there is none
    mask_is_optional: bool = False  # the call's padding mask, used only by layers with positions


class SiteState:
    """All of a site that changes after `attach`."""

    def __init__(self, own_forward: Callable[..., Any] | None, needs_axes: bool = False) -> None:
        self.own_forward = own_forward  # set on the instance by someone else
        self.weight: Weight | None = None  # None while it is zero
        # The weight as a tensor, so that a new value needs no recompilation.
        self.weight_to_trace: Weight | None = None
        self.balance: Tensor | None = None  # where a compiled Share writes how g and h compare
        self.has_checked_mask = False  # whether the latest run had one
        # The methods that have not run yet with axis tracking on, and so may not know their axes.
        self.untracked = {"loss", "predict"} if needs_axes else set()
        self.is_new = needs_axes  # until a call, eager or traced, has had its objective
        # These are built when first needed, and again after a copy.
        self.route: tuple[object, Route] | None = None  # with the signature that it is for
        self.plan: Plan | None = None
        self.kind: str | None = None

    def note_call(self, has_run: bool) -> None:
        self.is_new = False
        if has_run:
            self.untracked.clear()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"route": None, "plan": None, "kind": None}


@dataclass(eq=False, frozen=True)
class Site:
    name: str
    label: str
    module: nn.Module
    model: nn.Module
    state: SiteState
    place: Placement = field(default_factory=Placement)
    objective: Objective | None = None
    needs: Needs = field(default_factory=Needs)
    reach: str | None = None  # None if it has no objective
    pick: Pick | None = None
    inputs: Inputs = field(default_factory=Inputs)
    sources: tuple[Source, ...] = ()  # all that `inputs` names
    feeds: tuple[Source, ...] = ()  # the sources that read its output
    rule: Rule | None = None

    @property
    def is_attached(self) -> bool:
        return self.reach is not None or self.rule is not None

    @property
    def replaces_weight(self) -> bool:
        return self.rule is not None and self.rule._replaces_weight

    @property
    def changes_task_gradient(self) -> bool:
        """Whether it acts even when its objective's weight is zero."""
        return self.rule is not None or self.reach == "isolated" or self.place.calls_out_proj

    @property
    def purpose(self) -> str:
        return "local gradient" if self.rule is None else "feedback"

    @property
    def kind(self) -> str:
        """Sites of one kind can share their compiled graphs."""
        if self.state.kind is None:
            self.state.kind = repr((self.module, self.objective, self.reach, self.pick, self.rule))
        return self.state.kind

    def joins(self, in_views: bool) -> bool:
        """Whether its objective is evaluated once, for all its runs in a call."""
        return joins(self.objective, in_views)

    def is_idle(self) -> bool:
        """Whether its objective leaves parameters that it reaches without a gradient."""
        if self.reach is None:
            return False
        is_cut_off = self.needs.sends_nothing and self.reach == "isolated"
        return self.state.weight_to_trace is None or is_cut_off

    def is_settled(self) -> bool:
        return all(getattr(part, "is_settled", True) for part in built_in_parts(self.objective))

    def has_yet_to_run(self) -> bool:
        """Whether its objective needs the axes, and no loss or prediction has shown them."""
        return len(self.state.untracked) == 2

    def stock_route(self) -> StockRoute | None:
        """What replaces the forward, if this is a conv or linear layer with torch's own."""
        return stock_route(self.module) if self.state.own_forward is None else None

    def projection_route(self) -> Callable[..., Any] | None:
        """What stands in for another forward, given the module and its backward weight."""
        if self.state.own_forward is None and (found := projection_route(self.module)) is not None:
            return found
        if isinstance(self.module, (nn.Linear, *CONVS, *TRANSPOSED)) and self.stock_route() is None:
            return partial(with_backward_weight, self.forward)
        return None

    def forward(self, *args: object, **kwargs: object) -> Any:
        """The module's ordinary forward."""
        if (own := self.state.own_forward) is not None:
            return own(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def has_new_parameters(self) -> bool:
        return not self.place.parameters.issuperset(dict(self.module.named_parameters()))

    def refuse_adapters(self) -> None:
        """Refuse a layer that has gained trainable parts around its tap, which `h` would miss."""
        place = self.place
        outer = None if place.parent is None else child(place.parent, place.key)
        forward = vars(self.module).get("forward")
        if outer is self.module and hasattr(getattr(forward, "__self__", forward), "site"):
            return  # it has its tap
        if outer is None or all(part is not self.module for part in outer.modules()):
            return
        # torch 2.11 gets here while it traces, and id() would tie the graph to this one model.
        known = [p for name, p in self.module.named_parameters() if name in place.parameters]
        for name, parameter in outer.named_parameters():
            if parameter.requires_grad and all(parameter is not p for p in known):
                raise RuntimeError(
                    f'{self.label} was wrapped after attach, and gained the parameter "{name}", '
                    f"which its {self.purpose} would miss. Call net.remove(), add the adapters, "
                    "and then attach."
                )

    def refuse_replaced(self) -> None:
        place = self.place
        outer = None if place.parent is None else child(place.parent, place.key)
        if self.name and all(part is not self.module for part in self.model.modules()):
            found = "removed" if outer is None else f"replaced by a new {type(outer).__name__}"
            raise RuntimeError(
                f"{self.label} has been {found} since attach, so its {self.purpose} would be "
                "lost. Call net.remove(), and attach again."
            )

    def picked(self, output: object, several: bool = False) -> Any:
        """The tensor in `output` that the objective or the rule is about, or `several`."""
        try:
            picked = part_of(output, self.pick)
        except (LookupError, TypeError, AttributeError) as error:
            raise TypeError(
                f"{self.label} returned {describe(output)}, on which pick={self.pick!r} failed "
                f"({error}). Change pick= for this layer, or remove it."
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


def bare_site(
    name: str, model: nn.Module, module: nn.Module, own_forward: Callable[..., Any] | None = None
) -> Site:
    """A site with nothing attached."""
    return Site(name, label(name), module, model, SiteState(own_forward))
