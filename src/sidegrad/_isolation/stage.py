"""Close a step's isolated blocks, with the other terms that lie inside them."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sidegrad._engine.local_loss import LocalLoss
from sidegrad._engine.run import Run
from sidegrad._engine.site import Site
from sidegrad._engine.sources import Call
from sidegrad._engine.stage import Stage
from sidegrad._engine.step import Step
from sidegrad._isolation import blocks
from sidegrad._isolation.gradients import Probe, carrier, differentiate
from sidegrad._isolation.plan import Plan
from sidegrad._isolation.skips import Detaching
from sidegrad._isolation.stepping import Stepping
from sidegrad._isolation.windows import KeptBlock, Window
from sidegrad._protocol import follows_autocast
from sidegrad._text import label
from sidegrad._torch import private, trees
from sidegrad._torch.cutting import cut
from sidegrad._torch.extra_passes import buffers_kept, unhooked
from sidegrad._torch.group_norm import mend


class Isolation(Stage):
    """If `live`, blocks with an optimizer step; `scale` is then the call's `local_scale`."""

    def __init__(
        self, net: nn.Module, plan: Plan, call: Call, live: bool | None, scale: Any
    ) -> None:
        layer = label(next(iter(plan.cuts)))
        if private.transforms_active():
            raise RuntimeError(
                f"{layer} is isolated, and torch.func cannot see a backward that runs in forward. "
                'Use reach="layer" or "upstream", with return_local_loss=True.'
            )
        if private.holds_fsdp_unit(net):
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

    def needs_eager(self, site: Site) -> bool:
        return site.reach == "isolated" or self.detaching is not None

    def around(self) -> AbstractContextManager[Any] | None:
        return self.detaching

    def before(self, step: Step, run: Run) -> None:
        if self.detaching is not None:  # our routes are custom Functions, which the mode misses
            run.map_arguments(self.detaching.detached)

    def after(self, step: Step, run: Run, loss: LocalLoss | None) -> None:
        if run.site.name in step.skipped:
            return
        if run.site.reach == "isolated" and self.detaching is None:
            self._cut(step, run, loss)
        elif run.site.reach == "isolated" and self.detaching is not None:
            self.detaching.paused = True
            run.replace_output(trees.map_tensors(self.detaching.detached, run.output))
            self._cut(step, run, loss)
            if self.plan.cuts[run.site.name].skips == "detach":
                self.detaching.note_cut(run.site.label)
            self.detaching.paused = False

    def finish(self, step: Step, output: Any) -> Any:
        """Refuse a bypass now if it is certain to matter. The seals catch the rest in backward."""
        self.plan.parameters.update(self.parameters)
        if self.detaching is not None:
            output = trees.map_tensors(self.detaching.detached, output)
        # Only the first tensor: models also return caches and features that no loss uses.
        self.cuts.trace(trees.tensors(output)[:1]).refuse_bypass("the model's output")
        rest = self.cuts.trace([])
        for run in step.pending:
            self.cuts.trace(trees.tensors(run.local), rest).refuse_bypass(run.site.label)
        if self.stepping is not None:
            heads = [t for run in step.pending for t in step.contents(run.site.objective)[1]]
            first = self.cuts.trace(trees.tensors(output)[:1], rest)
            self.stepping.claim(None, self.closed, [*_parameters(first), *heads])
        mend(self.cuts.trace(trees.tensors(output), rest).nodes)
        self._free_before(self.closed + 1 - self.last_window)
        self.window.first, self.window.is_final = 0, True
        return output

    def _cut(self, step: Step, run: Run, own: LocalLoss | None) -> None:
        """Differentiate the block that ends in this run, and cut it off."""
        site, number = run.site, self.closed
        outputs = trees.distinct([t for t in trees.tensors(run.output) if t.requires_grad])
        block = self.cuts.trace(outputs)
        block.refuse_bypass(site.label)
        self.cuts.claim(block, site.label)
        # A graph that the compiler has made of the module and its objective is freed as a whole.
        freed = block if run.loss is None else self.cuts.trace([*outputs, run.loss])
        inside = {r: None for r in step.pending if r is own or self.cuts.meets(r.local, freed)}
        # In a checkpoint, each pass makes the model recompute once more than it otherwise would.
        recomputable = site.model if private.in_foreign_checkpoint() else None
        kept = None
        if self.widest > 1 and block.ends:
            mend(block.nodes)
            held = site.model if recomputable or private.has_packed_tensors(block.nodes) else None
            kept = KeptBlock(number, site.label, self.window, block, outputs, held)
        if others := [r.local for r in inside if r is not own and r.local is not None]:
            self.cuts.trace(others, block)
        nodes = list(block.nodes)  # the objectives add theirs, which nothing else can reach
        self.closed, self.last_window = number + 1, self.plan.cuts[site.name].window
        self.window.first = self.closed - self.last_window
        if self.stepping is not None:
            self.stepping.check(site.name, run.picked)
            self.stepping.claim(site.name, number, _parameters(block))
        if inside:
            with nullcontext() if recomputable is None else buffers_kept(recomputable):
                step.losses.append(self._close(step, site, block, list(inside), kept is not None))
        blocks.seal(nodes, site.label, self.window)
        self.parameters.setdefault(site.name, []).extend(_parameters(block))
        if kept is None:
            run.replace_output(trees.map_tensors(cut, run.output))
        else:
            taken, stepping = set(), self.stepping
            if stepping is not None and stepping.live and site.name in stepping.names:
                kept.sink, kept.step = stepping.absorb, partial(stepping.step, site.name)
                taken = set(map(id, _parameters(block)))
            aliases, twins = kept.opened(self.closed + 1 - self.widest, taken)
            self.cuts.openings[aliases[0].grad_fn] = twins
            self.kept.append((site.name, kept, aliases[0].grad_fn))
            run.replace_output(trees.replaced(run.output, outputs, aliases))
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

    def _close(
        self, step: Step, site: Site, block: blocks.Block, runs: list[LocalLoss], keeps: bool
    ) -> Tensor:
        """The weighted loss of `runs`. Its backward delivers the block's finished gradients."""
        borders: list[Any] = []
        with unhooked():
            for run in runs:
                if torch.float16 in (run.local.dtype, run.autocast):
                    borders = [_border(run) for run in runs]
                    break
            step.take(runs)
            *others, loss = map(step.weighted, runs)
            probes = borders and [
                Probe(step.value(run), border, run.weight, step.contents(run.site.objective)[1])
                for run, border in zip(runs, borders, strict=True)
            ]
            for other in others:
                loss = loss + other.to(loss.device)
            self.cuts.trace([loss], block)
            ends = self.window.within(block.ends) if self.kept else block.ends
            grads, scale = differentiate(site.label, block, ends, loss, probes, keeps)
            tensors = list(ends.values())
            if self.kept:
                reached = self.window.carry(ends, grads).values()
                tensors, grads = [end for end, _ in reached], [grad for _, grad in reached]
            if self.stepping is not None:
                self.stepping.claim(site.name, self.closed - 1, _parameters(block))
                grads = self.stepping.absorb(tensors, grads, scaled=False)
            return carrier(site.label, loss, tensors, grads, scale)


def _border(run: LocalLoss) -> GradientEdge | None:
    """Where the gradient of an objective in float16 is measured."""
    if run.value is None and not follows_autocast(run.site.objective):
        run.widen()  # where it can neither vanish nor overflow
    return get_gradient_edge(run.local) if run.local.requires_grad else None


def _parameters(block: blocks.Block) -> list[nn.Parameter]:
    return [end for end in block.ends.values() if isinstance(end, nn.Parameter)]
