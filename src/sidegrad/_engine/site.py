"""A site: one selected module, with its objective, its feedback rule and its options."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from sidegrad._engine.sources import Source, Sources, each_of
from sidegrad._protocol import Objective, Pick, part_of
from sidegrad._reach.own_forward import with_backward_weight
from sidegrad._reach.projections import projection_route
from sidegrad._reach.rule import Rule
from sidegrad._reach.torch_layers import stock_route
from sidegrad._runs import joins
from sidegrad._text import describe, label
from sidegrad._torch import trees
from sidegrad._torch.precision import can_have_gradient
from sidegrad._torch.private import child
from sidegrad._torch.weight_calls import CONVS, TRANSPOSED

REACHES = ("layer", "upstream", "isolated")


@dataclass(eq=False)
class Site:
    name: str
    module: nn.Module
    model: nn.Module
    own_forward: Callable[..., Any] | None  # set on the instance by someone else
    objective: Objective | None = None
    reach: str | None = None  # None if it has no objective
    pick: Pick | None = None
    target: Sources = None
    mask: Sources = None  # here None means that there is none
    feeds: list[Source] = field(default_factory=list)  # the sources that read its output
    wants_input: bool = False
    wants_layer: bool = False
    may_skip: bool = False
    rule: Rule | None = None
    calls_out_proj: bool = False  # an attention layer whose out_proj has a rule
    inner_rules: list[Rule] = field(default_factory=list)  # they learn with the module
    weight: Any = None  # None while it is zero
    # The weight as a tensor, so that a new value needs no recompilation.
    weight_to_trace: Any = None
    balance: Tensor | None = None  # where a compiled Share writes how g and h compare
    mask_is_optional: bool = False  # the call's padding mask, used only by layers with positions
    mask_fitted: bool | None = None  # in the latest run; None until a mask has been checked
    sequence_first: bool = False
    is_output_layer: bool = False  # of a language model
    may_run_in_pieces: bool = False  # a Sequential whose layers the model may call one by one

    def __post_init__(self) -> None:
        self.label, self.sources = label(self.name), each_of((self.target, self.mask))
        parts = [*self.objective.modules()] if isinstance(self.objective, nn.Module) else []
        self.needs_axes = any(hasattr(part, "is_settled") for part in parts)
        # True if the loss depends on which axis is the batch, unless `pick` has arranged the axes.
        self.pairs_samples = not callable(self.pick) and any(
            getattr(part, "pairs_samples", False) for part in parts
        )
        # Looked up now, since compiled code must not touch an objective that disables compilation.
        self.may_shrink = any(
            hasattr(o, "shrink_local") for o in (type(self.objective), self.objective)
        )
        # The methods that have not run yet with axis tracking on, and so may not know their axes.
        self.untracked = {"loss", "predict"} if self.needs_axes else set()
        self.is_new = self.needs_axes  # until a call, eager or traced, has had its objective
        self.sends_nothing = getattr(self.objective, "sends_nothing", False)
        self.logit_heads = [part for part in parts if hasattr(part, "refuse_model_output")]
        self.hides_views = not getattr(self.objective, "joins_runs", False) and any(
            getattr(part, "splits_single_run", False) for part in parts
        )
        self.is_attached = self.reach is not None or self.rule is not None
        self.replaces_weight = self.rule is not None and self.rule._replaces_weight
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

    @cached_property
    def kind(self) -> str:
        """Sites of one kind can share their compiled graphs."""
        return repr((self.module, self.objective, self.reach, self.pick, self.rule))

    def joins(self, call: Any) -> bool:
        """Whether its objective is evaluated once, for all its runs in `call`."""
        return joins(self.objective, in_views=call.view is not None)

    def note_call(self, has_run: bool) -> None:
        self.is_new = False
        if has_run:
            self.untracked.clear()

    def is_idle(self) -> bool:
        """Whether its objective leaves parameters that it reaches without a gradient."""
        if self.reach is None:
            return False
        return self.weight_to_trace is None or (self.sends_nothing and self.reach == "isolated")

    def is_settled(self) -> bool:
        parts = self.objective.modules() if isinstance(self.objective, nn.Module) else ()
        return all(getattr(part, "is_settled", True) for part in parts)

    def has_yet_to_run(self) -> bool:
        """Whether its objective needs the axes, and no loss or prediction has shown them."""
        return len(self.untracked) == 2

    def stock_route(self) -> Callable[..., Any] | None:
        """The function that replaces the forward of a conv or linear layer with torch's own
        forward, if this is one.
        """
        return stock_route(self.module) if self.own_forward is None else None

    def projection_route(self) -> Callable[..., Any] | None:
        """What stands in for another forward, given the module and its backward weight."""
        found = projection_route(self.module) if self.own_forward is None else None
        if found is None and isinstance(self.module, (nn.Linear, *CONVS, *TRANSPOSED)):
            return (
                partial(with_backward_weight, self.forward) if self.stock_route() is None else None
            )
        return found

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The module's ordinary forward."""
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def has_new_parameters(self) -> bool:
        return not self._known.issuperset(dict(self.module.named_parameters()))

    def refuse_adapters(self) -> None:
        """Refuse a layer that has gained trainable parts around its tap, which `h` would miss."""
        outer = None if self._parent is None else child(self._parent, self._key)
        if outer is self.module and _is_tap(vars(outer).get("forward")):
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

    def refuse_replaced(self) -> None:
        outer = None if self._parent is None else child(self._parent, self._key)
        if self.name and all(part is not self.module for part in self.model.modules()):
            found = "removed" if outer is None else f"replaced by a new {type(outer).__name__}"
            raise RuntimeError(
                f"{self.label} has been {found} since attach, so its {self.purpose} would be "
                "lost. Call net.remove(), and attach again."
            )

    def picked(self, output: Any, several: bool = False) -> Any:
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


def _is_tap(forward: Any) -> bool:
    return hasattr(forward, "site") or hasattr(getattr(forward, "__self__", None), "site")
