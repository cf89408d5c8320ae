"""One local loss of a step, from the run of its layer until it is evaluated."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sidegrad._engine import checks, injection, term
from sidegrad._engine.current import Current
from sidegrad._engine.log import Slot
from sidegrad._engine.run import Run
from sidegrad._engine.scale import Factor, snapshot
from sidegrad._engine.site import Site
from sidegrad._engine.sources import Call
from sidegrad._engine.term import Term
from sidegrad._torch import private, trees
from sidegrad._torch.extra_passes import unhooked
from sidegrad._torch.precision import at_least_float32

Inputs = tuple[Term, Tensor, Tensor | None, term.Unpack]  # those of `term.evaluate`


class LocalLoss:
    """Only its own methods assign to its fields."""

    term: Term | None = None
    token: Tensor | None = None  # if a checkpoint has taken the output, and the term waits
    versions: Any = ()  # of its target and its mask

    def __init__(self, run: Run, slot: Slot, weight: Any, call: Call, current: Current) -> None:
        self.site, self.slot, self.call, self.current = run.site, slot, call, current
        self.weight: Factor = weight if type(weight) is float else snapshot(weight)
        self.local: Any = run.for_objective()  # None once a token holds it
        self.layer_input, self.unpack, self.autocast = run.layer_input, run.unpack, run.autocast
        self.value = run.loss  # unweighted, with its graph, once it is evaluated in forward

    def is_ready(self) -> bool:
        """Whether its target and its mask are there."""
        return self.call.missing(self.site.sources) is None

    def prepared(self) -> Term:
        if self.term is None:
            site = self.site
            if site.sources and (source := self.call.missing(site.sources)) is not None:
                raise RuntimeError(
                    f"{site.label} takes its target from {source}, which runs later, but an "
                    "isolated block is differentiated at its cut. Take the target from an earlier "
                    "layer or a teacher, or use no cut there."
                )
            self.term = term_of(site, self.call, self.current, self.autocast, self.local)
            term.prepare(self.term, self.local, self.layer_input, self.unpack)
        return self.term

    def evaluated(self, evaluate: Callable[["LocalLoss", Inputs], Tensor]) -> Tensor:
        if self.value is None:
            inputs = self.prepared(), self.local, self.layer_input, self.unpack
            self.value = evaluate(self, inputs)
        return self.value

    def keep(self, run: Run, prepares: bool) -> None:
        """Keep what the objective needs of the run's output, where no in-place op reaches it."""
        site, call, is_copy = self.site, self.call, run.is_copy
        if site.sources or call.local_target is not None:
            given = trees.tensors(call.read(site.target))
            given += () if site.mask is None else trees.tensors(call.read(site.mask))
            self.versions = [(tensor, private.version(tensor)) for tensor in given]
        if (prepares or run.shrinks) and self.value is None and self.is_ready():
            found = self.prepared()
            if run.shrinks and self.unpack is None:
                with unhooked():
                    self.term, self.local = term.shrink(found, self.local)
                is_copy = not private.is_alias(run.local, self.local)  # type: ignore[arg-type]
        if not is_copy:
            self.local = private.copy_on_write(self.local)

    def wait_now(self, kept: injection.Kept, factor: Factor, drops: bool) -> None:
        """Make its token at once, so that the checkpoint around it takes the copy."""
        (self.token,) = injection.tokens_of([kept], factor)
        if drops:
            self.local = self.layer_input = None

    def widen(self) -> None:
        self.local = at_least_float32(self.local)


def term_of(site: Site, call: Call, current: Current, autocast: Any, local: Tensor | None) -> Term:
    assert site.objective is not None
    keywords = {} if site.mask is None else checks.mask_for(site, call.read(site.mask), local)
    if site.wants_layer:
        keywords = {**keywords, "layer": site.module}
    portion = None if call.portions is None else call.portions.get(site.name)
    return Term(site, site.objective, call.read(site.target), keywords, autocast, current, portion)
