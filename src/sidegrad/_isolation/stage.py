"""Close a step's isolated blocks, with the other terms that lie inside them."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from sidegrad._isolation import blocks
from sidegrad._isolation.gradients import carrier, differentiate
from sidegrad._isolation.plan import Plan
from sidegrad._isolation.skips import Detaching
from sidegrad._isolation.stepping import Stepping
from sidegrad._isolation.windows import KeptBlock, Window
from sidegrad._routes.site import Run, Site
from sidegrad._step.step import Stage, Step
from sidegrad._step.supply import Call
from sidegrad._step.term import Term
from sidegrad._text import label
from sidegrad._torch import private, trees
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.cutting import cut
from sidegrad._torch.extra_passes import buffers_kept, unhooked
from sidegrad._torch.group_norm import mend
from sidegrad._torch.precision import at_least_float32, autocast_dtype

ISOLATION_IS_EAGER = "An isolated block runs its backward during forward. Use fullgraph=False."


class Isolation(Stage):
    """If `live`, blocks with an optimizer step; `scale` is then the call's `local_scale`."""

    @uncompiled(ISOLATION_IS_EAGER)
    def __init__(
        self, net: nn.Module, plan: Plan, call: Call, live: bool | None, scale: Any
    ) -> None:
        layer = label(next(iter(plan.cuts)))
        if private.transforms_active():
            raise RuntimeError(
                f"{layer} is isolated, and torch.func cannot see a backward that runs in forward. "
                'Use reach="layer" or "upstream", with return_local_loss=True.'
            )
        if any(map(private.is_fsdp_unit, private.contents(net)[0])):
            raise RuntimeError(
                f"{layer} is isolated, and FSDP cannot serve a backward that runs in forward. Use "
                'DistributedDataParallel, or reach="layer" or "upstream".'
            )
        self.plan, self.cuts = plan, blocks.Cuts((call.args, call.kwargs), call.local_target)
        self.parameters: dict[str, list[nn.Parameter]] = {}
        self.widest = max(options.window for options in plan.cuts.values())
        self.window, self.closed, self.last_window = Window(), 0, 1
        self.kept: list[tuple[str, KeptBlock, Any]] = []  # each with its layer and its node
        detaches = any(options.skips == "detach" for options in plan.cuts.values())
        self.detaching = Detaching(self.cuts) if detaches else None
        self.stepping = Stepping(plan, live, scale) if plan.stepping() else None

    def around(self) -> AbstractContextManager[Any] | None:
        return self.detaching

    def before(self, step: Step, run: Run) -> None:
        if self.detaching is not None:  # our routes are custom Functions, which the mode misses
            run.map_arguments(self.detaching.detached)

    def after(self, step: Step, run: Run, term: Term | None) -> None:
        if run.site.reach == "isolated" and self.detaching is None:
            self._cut(step, run, term)
        elif run.site.reach == "isolated" and self.detaching is not None:
            self.detaching.paused = True
            run.output = trees.map_tensors(self.detaching.detached, run.output)
            self._cut(step, run, term)
            if self.plan.cuts[run.site.name].skips == "detach":
                self.detaching.note_cut(run.site.label)
            self.detaching.paused = False

    @uncompiled(ISOLATION_IS_EAGER)
    def finish(self, step: Step, output: Any) -> Any:
        """Refuse a bypass now if it is certain to matter. The seals catch the rest in backward."""
        self.plan.parameters.update(self.parameters)
        if self.detaching is not None:
            output = trees.map_tensors(self.detaching.detached, output)
        # Only the first tensor: models also return caches and features that no loss uses.
        self.cuts.trace(trees.tensors(output)[:1]).refuse_bypass("the model's output")
        rest = self.cuts.trace([])
        for term in step.terms:
            self.cuts.trace(trees.tensors(term.local), rest).refuse_bypass(term.label)
        if self.stepping is not None:
            heads = [tensor for term in step.terms for tensor in term.tensors]
            first = self.cuts.trace(trees.tensors(output)[:1], rest)
            self.stepping.claim(None, self.closed, [*_parameters(first), *heads])
        mend(self.cuts.trace(trees.tensors(output), rest).nodes)
        self._free_before(self.closed + 1 - self.last_window)
        self.window.first, self.window.is_final = 0, True
        return output

    def _cut(self, step: Step, run: Run, term: Term | None) -> None:
        """Differentiate the block that ends in this run, and cut it off."""
        site, number = run.site, self.closed
        outputs = trees.distinct([t for t in trees.tensors(run.output) if t.requires_grad])
        block = self.cuts.trace(outputs)
        block.refuse_bypass(site.label)
        self.cuts.claim(block, site.label)
        inside = {t: None for t in step.terms if t is term or self.cuts.meets(t.local, block)}
        # In a checkpoint, each pass makes the model recompute once more than it otherwise would.
        recomputable = site.model if private.in_foreign_checkpoint() else None
        kept = None
        if self.widest > 1 and block.ends:
            mend(block.nodes)
            held = recomputable or site.model
            kept = KeptBlock(number, site.label, self.window, block, outputs, held)
        self.cuts.trace([t.local for t in inside if t is not term and t.local is not None], block)
        nodes = list(block.nodes)  # the objectives add theirs, which nothing else can reach
        self.closed, self.last_window = number + 1, self.plan.cuts[site.name].window
        self.window.first = self.closed - self.last_window
        if self.stepping is not None:
            self.stepping.check(site.name, run.picked)
            self.stepping.claim(site.name, number, _parameters(block))
        if inside:
            with nullcontext() if recomputable is None else buffers_kept(recomputable):
                step.losses.append(self._close(site, block, list(inside), kept is not None))
            step.terms = [t for t in step.terms if t not in inside]
        blocks.seal(nodes, site.label, self.window)
        self.parameters.setdefault(site.name, []).extend(_parameters(block))
        if kept is None:
            run.output = trees.map_tensors(cut, run.output)
        else:
            taken = set()
            if (
                self.stepping is not None
                and self.stepping.live
                and site.name in self.stepping.names
            ):
                kept.sink, taken = (
                    partial(self.stepping.sink, site.name),
                    set(map(id, _parameters(block))),
                )
            aliases, twins = kept.opened(taken)
            self.cuts.openings[aliases[0].grad_fn] = twins
            self.kept.append((site.name, kept, aliases[0].grad_fn))
            run.output = trees.replaced(run.output, outputs, aliases)
        self._free_before(self.closed + 1 - self.widest)
        if kept is None and self.stepping is not None:
            self.stepping.step(site.name)

    def _free_before(self, number: int) -> None:
        """No later window reaches these blocks, so their gradients are complete."""
        while self.kept and self.kept[0][1].number < number:
            name, kept, node = self.kept.pop(0)
            kept.free()
            del self.cuts.openings[node]
            if self.stepping is not None:
                self.stepping.step(name)

    def _close(self, site: Site, block: blocks.Block, terms: list[Term], keeps: bool) -> Tensor:
        """The weighted loss of `terms`. Its backward delivers the block's finished gradients."""
        locals_ = [term.local for term in terms if term.local is not None]
        half_outputs = []
        with unhooked():
            if any(torch.float16 in (local.dtype, autocast_dtype(local)) for local in locals_):
                for term, local in zip(terms, locals_, strict=True):
                    if term.value is None and local.requires_grad:
                        term.local = at_least_float32(local)
                        half_outputs.append(get_gradient_edge(term.local))
            *others, loss = map(Term.weighted_loss, terms)
            for other in others:
                loss = loss + other.to(loss.device)
            self.cuts.trace([loss], block)
            ends = block.ends
            if self.kept:  # the pass goes on through the blocks in the window
                reached = [k.wanted() for _, k, _ in self.kept if k.number >= self.window.first]
                ends = {
                    edge: end
                    for each in (ends, *reached)
                    for edge, end in each.items()
                    if type(edge[0]).__name__ != blocks.OPENING
                }
            grads, scale = differentiate(site.label, block, ends, loss, half_outputs, keeps)
            tensors = list(ends.values())
            if self.stepping is not None:
                self.stepping.claim(site.name, self.closed - 1, _parameters(block))
                grads = self.stepping.absorb(tensors, grads, scaled=False)
            return carrier(site.label, loss, tensors, grads, scale)


def _parameters(block: blocks.Block) -> list[nn.Parameter]:
    return [end for end in block.ends.values() if isinstance(end, nn.Parameter)]
