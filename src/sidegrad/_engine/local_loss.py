"""One local loss of a step, from the run of its layer until it is evaluated."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sidegrad._engine import checks, injection, term
from sidegrad._engine.call import Call, RunIndex
from sidegrad._engine.current import Current, Serving
from sidegrad._engine.log import Slot
from sidegrad._engine.run import Run
from sidegrad._engine.scale import Factor, snapshot
from sidegrad._engine.site import Site
from sidegrad._engine.sources import Source, Sources
from sidegrad._engine.term import Term
from sidegrad._protocol import in_type_of
from sidegrad._reach.packing import concatenated
from sidegrad._runs import ByRun, ByView
from sidegrad._torch import private, trees
from sidegrad._torch.extra_passes import unhooked
from sidegrad._torch.precision import at_least_float32

Inputs = tuple[Term, Tensor, Tensor | None, term.Unpack]  # those of `term.evaluate`


class LocalLoss:
    """Only its own methods assign to its fields."""

    term: Term | None = None
    is_prepared = False
    placeholder: Tensor | None = None  # if a checkpoint has taken the output, and the term waits
    versions: Any = ()  # of its target and its mask
    time = 0  # the number of the next autograd node, when its layer had run

    def __init__(
        self, run: Run, slot: Slot, weight: Any, call: Call, index: RunIndex, current: Current
    ) -> None:
        self.site, self.slot, self.current = run.site, slot, current
        self.call, self.index = call, index
        self.weight: Factor = weight if type(weight) is float else snapshot(weight)
        self.local: Any = run.for_objective()  # None once a placeholder holds it
        self.layer_input, self.unpack, self.autocast = run.layer_input, run.unpack, run.autocast
        self.value = run.loss  # unweighted, with its graph, once it is evaluated in forward
        self.joins = run.site.joins(call)  # whether it has yet to be joined with the other runs

    def is_ready(self) -> bool:
        """Whether its target and its mask are there."""
        return self.call.missing(self.site.sources, self.index) is None

    def prepared(self) -> Term:
        found = self._own_term()
        if not self.is_prepared:
            term.prepare(found, self.local, self.layer_input, self.unpack)
            self.is_prepared = True
        return found

    def _own_term(self) -> Term:
        if self.term is None:
            site, call = self.site, self.call
            if site.sources and not self.is_ready():
                with Serving(self.current, None):
                    call.reuse(site.sources, self.index)
                checks.refuse_missing(site, call, self.index)
            is_packed = self.unpack is not None and site.mask_is_optional
            output = self.unpack(self.local.detach()) if is_packed else self.local  # type: ignore[misc]
            self.term = term_of(site, call, self.current, self.autocast, output, self.index)
        return self.term

    def join(self, runs: list["LocalLoss"]) -> None:
        """Become the one loss of all these runs of the layer, of which this is the last."""
        kind = ByRun if self.call.view is None else ByView
        terms = [run._own_term() for run in runs]
        target = _joined(self.site.target, [each.target for each in terms], self.call, kind)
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
            if (
                not is_dynamo_compiling()
                and not private.transforms_active()
                and self.local.requires_grad
            ):
                private.run_next_to(self.local.grad_fn, last.grad_fn)
        self.unpack = partial(_unpacked, kind, split, [run.unpack for run in runs])
        self.layer_input, self.joins = None, False

    def evaluated(self, evaluate: Callable[["LocalLoss", Inputs], Tensor]) -> Tensor:
        if self.value is None:
            inputs = self.prepared(), self.local, self.layer_input, self.unpack
            self.value = evaluate(self, inputs)
        return self.value

    def keep(self, run: Run, prepares: bool) -> None:
        """Keep what the objective needs of the run's output, where no in-place op reaches it."""
        site, call, is_copy = self.site, self.call, run.is_copy
        self.time = private.next_node_number()
        if site.sources or call.local_target is not None:
            given = trees.tensors(call.read(site.target, self.index))
            given += () if site.mask is None else trees.tensors(call.read(site.mask, self.index))
            self.versions = [(tensor, private.version(tensor)) for tensor in given]
        if (prepares or run.shrinks) and self.value is None and self.is_ready():
            found = self._own_term() if self.joins else self.prepared()
            if run.shrinks and self.unpack is None:
                with unhooked():
                    self.term, self.local = term.shrink(found, run.shrink, self.local)
                is_copy = not private.is_alias(run.local, self.local)  # type: ignore[arg-type]
        if not is_copy:
            self.local = private.copy_on_write(self.local)

    def wait_now(self, kept: injection.WaitingInputs, factor: Factor, drops: bool) -> None:
        """Make its placeholder now, so that the checkpoint around it frees the saved output."""
        (self.placeholder,) = injection.placeholders_for([kept], factor)
        if drops:
            self.local = self.layer_input = None

    def widen(self) -> None:
        self.local = at_least_float32(self.local)


def term_of(
    site: Site, call: Call, current: Current, autocast: Any, output: Any, index: RunIndex
) -> Term:
    assert site.objective is not None
    keywords = (
        {} if site.mask is None else checks.mask_for(site, call.read(site.mask, index), output)
    )
    if keywords and isinstance(site.mask, Source):
        site.mask._check_meaning(call, site.label)
    if site.wants_layer:
        keywords = {**keywords, "layer": site.module}
    portion = None if call.portions is None else call.portions.get(site.name)
    target = call.read(site.target, index)
    return Term(site, site.objective, target, keywords, autocast, current, portion)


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
