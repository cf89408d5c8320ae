"""One local loss of a step, from the run of its layer until it is evaluated."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sidegrad._engine import checks, term
from sidegrad._engine.call import Call, RunIndex
from sidegrad._engine.current import Current, Serving
from sidegrad._engine.decisions import Plan
from sidegrad._engine.log import Slot
from sidegrad._engine.plan import form_of, keep_form, plan_of
from sidegrad._engine.run import Run
from sidegrad._engine.scale import Factor, snapshot
from sidegrad._engine.site import Site
from sidegrad._engine.sources import Source, Sources
from sidegrad._engine.term import Term
from sidegrad._protocol import Traits, in_type_of
from sidegrad._reach.packing import concatenated
from sidegrad._runs import ByRun, ByView
from sidegrad._torch import private, trees
from sidegrad._torch.extra_passes import unhooked
from sidegrad._torch.precision import at_least_float32


class Occasion(NamedTuple):
    """Which run of which call a loss belongs to."""

    call: Call
    run: RunIndex
    slot: Slot
    current: Current
    autocast: torch.dtype | None


class LocalLoss:
    """Only its own methods assign to its fields."""

    term: Term | None = None
    is_prepared = False
    value: Tensor | None = None  # unweighted, once it is evaluated in forward
    placeholder: Tensor | None = None  # if it was made before the model had returned
    versions: Sequence[tuple[Tensor, int]] = ()  # of its target and its mask
    time = 0  # the number of the next autograd node, when its layer had run

    def __init__(self, run: Run, plan: Plan, weight: Factor, occasion: Occasion) -> None:
        self.site, self.plan, self.occasion = run.site, plan, occasion
        self.weight = weight if type(weight) is float else snapshot(weight)
        self.local: Any = (
            run.local if run.is_pooled else run.for_objective()
        )  # None once a placeholder holds it
        self.layer_input, self.unpack = run.layer_input, run.unpack
        # Whether it has yet to be joined with the other runs.
        in_views = occasion.call.view is not None
        self.joins = plan.traits.joins_runs or (in_views and plan.traits.joins_views)

    def is_ready(self) -> bool:
        """Whether its target and its mask are there."""
        sources = self.site.sources
        return len(sources) == 0 or self.occasion.call.missing(sources, self.occasion.run) is None

    def must_wait(self, may_reuse: bool) -> bool:
        """For a loss that is wanted now: whether its target or mask is from a layer yet to run."""
        if self.is_ready():
            return False
        call, index, _, current, _ = self.occasion
        with Serving(current, None):
            call.run_teachers()
        if may_reuse:
            call.reuse(self.site.sources, index)
        source = call.missing(self.site.sources, index)
        return source is not None and source.layer is not None

    def keep(self, run: Run, prepares: bool, is_due: bool) -> None:
        """Keep what the objective needs of the run's output, where no in-place op reaches it.

        If it `is_due`, it is evaluated before the model goes on.
        """
        inputs, (call, index, *_), shrink = self.site.inputs, self.occasion, self.plan.shrink
        if not self.site.sources and type(target := call.local_target) is Tensor:
            self.versions = [(target, private.version(target))]
        elif self.site.sources or call.local_target is not None:
            mask = None if inputs.mask is None else call.read(inputs.mask, index)
            given = [*trees.tensors(call.read(inputs.target, index)), *trees.tensors(mask)]
            self.versions = [(tensor, private.version(tensor)) for tensor in given]
        is_copy, is_pooled = run.is_copy, run.is_pooled
        if shrink is not None and self.plan.checked is not None:  # a built-in that pools first
            is_copy = is_copy or is_due  # it will leave the output as it is
            shrink = None if is_due or self.local.ndim < 3 else shrink
        is_ready = not self.site.sources or self.is_ready()
        if (prepares or shrink is not None) and self.value is None and is_ready:
            if self.joins:
                found = self._own_term()
            else:
                found = self.prepared(run.picked if is_pooled else self.local)
            if shrink is not None and self.unpack is None and not is_pooled:
                with unhooked():
                    self.term, self.local = term.shrink(found, shrink, self.local)
                assert run.local is not None
                is_copy = is_copy or not private.is_alias(run.local, self.local)
        if not is_copy:
            self.local = private.copy_on_write(self.local)

    def prepared(self, output: Tensor | None = None) -> Term:
        """The term, once the objective has checked its inputs and sized its heads.

        A built-in does so once for each form of them.
        """
        found = self._own_term() if self.term is None else self.term
        if self.is_prepared:
            return found
        output, checked = self.local if output is None else output, self.plan.checked
        form = None if checked is None or self.unpack is not None else form_of(output, found.target)
        if checked is None or form not in checked:
            has_checks = term.prepare(found, output, self.layer_input, self.unpack)
            if checked is not None and form is not None:
                keep_form(checked, form, None)
            if has_checks:  # they may have given its heads a size
                self.plan = plan_of(self.site, self.occasion.current.rules)
        self.is_prepared = True
        return found

    def planned(self) -> Term:
        """The prepared term, with the built-in's formula if it has one for these inputs."""
        found = self.term if self.is_prepared and self.term is not None else self.prepared()
        formulas = self.plan.formulas
        if (
            formulas is None
            or found.keywords
            or self.unpack is not None
            or found.portion is not None
        ):
            return found
        if (form := form_of(self.local, found.target)) is None:
            return found
        if form not in formulas:
            keep_form(formulas, form, term.formula_of(found, self.local))
        if (formula := formulas[form]) is None:
            return found
        reading = self.occasion.call.reading(formula.reader, found.target)
        return Term(*found[:-2], formula.loss, reading)

    def _own_term(self) -> Term:
        if self.term is None:
            site, (call, index, *_) = self.site, self.occasion
            if site.sources and not self.is_ready():
                checks.refuse_missing(site, call, index)
            output = self.local
            if self.unpack is not None and site.inputs.mask_is_optional:
                output = self.unpack(self.local.detach())
            self.term = term_of(site, self.plan.traits, self.occasion, output)
        return self.term

    def join(self, runs: list["LocalLoss"]) -> None:
        """Become the one loss of all these runs of the layer, of which this is the last."""
        call = self.occasion.call
        kind = ByRun if call.view is None else ByView
        terms = [run._own_term() for run in runs]
        target = _joined(self.site.inputs.target, [each.target for each in terms], call, kind)
        keywords = dict(terms[-1].keywords)
        if any(each.keywords.get("mask") is not None for each in terms):
            keywords["mask"] = kind([each.keywords.get("mask") for each in terms])
        if self.layer_input is not None:
            inputs = [in_type_of(terms[-1].objective, run.layer_input) for run in runs]  # type: ignore[arg-type]
            keywords["layer_input"] = kind(inputs)
        self.term = terms[-1]._replace(target=target, keywords=keywords)
        self.versions = [pair for run in runs for pair in run.versions]
        last = self.local
        split: Callable[[Tensor], list[Tensor]] = _as_list
        if len(runs) > 1:
            self.local, split = concatenated([run.local for run in runs])
            run_next_to(self.local, last)
        self.unpack = partial(_unpacked, kind, split, [run.unpack for run in runs])
        self.layer_input, self.joins = None, False

    def evaluate(self, function: Callable[["LocalLoss"], Tensor]) -> Tensor:
        if self.value is None:
            self.value = function(self)
        return self.value

    def take_value(self, value: Tensor | None) -> None:
        """One compiled graph has held the module and its objective."""
        self.value = value

    def note_time(self) -> None:
        self.time = private.next_node_number()

    def start_from(self, local: Tensor) -> None:
        self.local = local

    def hand_over(self, placeholder: Tensor, keeps_output: bool = False) -> None:
        """From now on `placeholder` sends its gradient."""
        self.placeholder = placeholder
        self.value = None if self.value is None else self.value.detach()
        if not keeps_output:
            self.local = self.layer_input = None

    def widen(self) -> None:
        self.local = at_least_float32(self.local)


def term_of(site: Site, traits: Traits, occasion: Occasion, output: object) -> Term:
    (call, index, _, current, autocast), (target, mask, _) = occasion, site.inputs
    assert site.objective is not None
    keywords = {} if mask is None else checks.mask_for(site, call.read(mask, index), output)
    if keywords and isinstance(mask, Source):
        mask._check_meaning(call, site.label)
    if site.needs.wants_layer:
        keywords = {**keywords, "layer": site.module}
    portion = None if call.portions is None else call.portions.get(site.name)
    value = call.local_target if target is None else call.read(target, index)
    return Term(
        site, site.objective, value, keywords, autocast, current, traits.follows_autocast, portion
    )


def run_next_to(joined: Tensor, last: Tensor) -> None:
    """Have backward split the gradient of all runs when it comes to the last of them."""
    if joined.requires_grad and not private.transforms_active():
        private.run_next_to(joined.grad_fn, last.grad_fn)


def _joined(sources: Sources, targets: list[Any], call: Call, kind: type[ByRun]) -> Any:
    """One target if its source gives all runs the same, and otherwise one for each run."""
    if isinstance(sources, tuple):
        parts = [[target[i] for target in targets] for i in range(len(sources))]
        return tuple([_joined(*pair, call, kind) for pair in zip(sources, parts, strict=True)])
    differs = call.has_targets_by_view or (sources is not None and sources._differs_by_run)
    return kind(targets) if differs else targets[0]


def _as_list(local: Tensor) -> list[Tensor]:
    return [local]


def _unpacked(kind: type[ByRun], split: Any, unpacks: list[term.Unpack], local: Tensor) -> ByRun:
    pairs = zip(split(local), unpacks, strict=True)
    return kind([part if unpack is None else unpack(part) for part, unpack in pairs])
