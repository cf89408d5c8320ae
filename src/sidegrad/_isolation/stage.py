"""Close a step's isolated blocks, with the other losses that lie inside them."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from sidegrad._engine.call import Call
from sidegrad._engine.local_loss import LocalLoss
from sidegrad._engine.run import Run
from sidegrad._engine.scale import Scaling
from sidegrad._engine.site import Site
from sidegrad._engine.stage import Stage
from sidegrad._engine.step import Step
from sidegrad._isolation import blocks
from sidegrad._isolation.gradients import HalfObjective, differentiate
from sidegrad._isolation.partition import Partition
from sidegrad._isolation.skips import Detaching, Pause
from sidegrad._isolation.stepping import Purpose, Stepping
from sidegrad._isolation.sums import Sum
from sidegrad._isolation.windows import KeptBlock, Window
from sidegrad._text import label
from sidegrad._torch import private, trees
from sidegrad._torch.cutting import cut
from sidegrad._torch.extra_passes import buffers_kept, unhooked
from sidegrad._torch.group_norm import fix_group_norms


@dataclass
class _Open:
    """A block that is cut off and not yet differentiated. It grows if a loss joins its runs."""

    site: Site
    number: int  # of its cut, within the view
    block: blocks.Block
    nodes: list[Node] = field(default_factory=list)  # without the objectives' own
    losses: list[LocalLoss] = field(default_factory=list)
    keeps: bool = False  # whether a window needs its graph afterwards
    recomputable: nn.Module | None = None


class Isolation(Stage):
    """In training, blocks with an optimizer step, and `scale` multiplies their gradients."""

    def __init__(
        self, net: nn.Module, partition: Partition, call: Call, purpose: Purpose, scale: Scaling
    ) -> None:
        layer = label(next(iter(partition.cuts)))
        if private.transforms_active():
            raise RuntimeError(
                f"{layer} is isolated, which does not support torch.func: its backward runs "
                'during the forward pass. Use reach="layer" or "upstream", with '
                "return_local_loss=True."
            )
        if private.holds_fsdp_unit(net):
            raise RuntimeError(
                f"{layer} is isolated, which does not support FSDP: its backward runs during the "
                'forward pass. Use DistributedDataParallel, or reach="layer" or "upstream".'
            )
        self.partition = partition
        self.cuts = blocks.Cuts((call.args, call.kwargs), call.local_target)
        self.parameters: dict[str, dict[int, nn.Parameter]] = {}
        self.widest = max(options.window for options in partition.cuts.values())
        self.window, self.closed, self.last_window = Window(), 0, 1
        self.kept: list[
            tuple[str, int, KeptBlock, Node | None]
        ] = []  # with its layer, view and node
        self.firsts = [0]  # for each view so far, the earliest block that a loss may yet reach
        self.open: dict[str, _Open] = {}
        self.sums: dict[str, Sum] = {}
        self.joined: set[str] = set()  # the layers whose joined loss has been differentiated
        self.late: set[str] = set()  # the layers whose loss has had to wait for its target
        self.outputs: list[list[Tensor]] = []  # of each view
        detaching = [label(name) for name, each in partition.cuts.items() if each.skips == "detach"]
        self.detaching = Detaching(self.cuts, detaching) if detaching else None
        self.stepping = Stepping(partition, purpose, scale) if partition.stepping() else None

    def needs_eager(self, site: Site) -> bool:
        return site.reach == "isolated" or self.detaching is not None

    def around(self) -> AbstractContextManager[Any] | None:
        return self.detaching

    def aside(self) -> AbstractContextManager[Any] | None:
        return None if self.detaching is None else Pause(self.detaching)

    def before(self, step: Step, run: Run) -> None:
        # Our own layers are custom Functions, which a torch function mode does not see.
        if self.detaching is not None:
            with Pause(self.detaching):
                run.map_arguments(self.detaching.detached)

    def after(self, step: Step, run: Run, loss: LocalLoss | None) -> None:
        if run.site.feeds and self.late:  # a block may have waited for this run
            self._close_whole(step)
        if run.site.name in step.options.skipped or run.site.reach != "isolated":
            return
        if self.detaching is None:
            self._cut(step, run, loss)
            return
        with Pause(self.detaching):
            run.replace_output(trees.map_tensors(self.detaching.detached, run.output))
            oldest = self._cut(step, run, loss)
            self.detaching.note_cut(run.site.label, oldest)

    def _close_whole(self, step: Step) -> None:
        for name, found in list(self.open.items()):
            if self._is_whole(step, found):
                self._close(step, self.open.pop(name))

    def end_view(self, step: Step, output: Any) -> Any:
        """Refuse a skip connection around a cut now, if it surely gets a gradient.

        Other ones raise in backward, from the hooks that `Cuts.seal` has set.
        """
        if self.detaching is not None:
            output = trees.map_tensors(self.detaching.detached, output)
        self.outputs.append(trees.tensors(output))
        # Only the first tensor: models also return caches and features that no loss uses.
        self.cuts.trace(self.outputs[-1][:1]).refuse_bypass("the model's output")
        self.firsts[-1] = self.closed + 1 - self.last_window
        self.firsts.append(0)
        self.closed = 0
        self._free()
        return output

    def finish(self, step: Step) -> None:
        for name in list(self.open):
            self._close(step, self.open.pop(name))
        self._free()
        self._note_runs(step)
        self.partition.parameters |= {
            name: [*own.values()] for name, own in self.parameters.items()
        }
        rest = self.cuts.trace([])
        for loss in step.pending.values():
            self.cuts.trace(trees.tensors(loss.local), rest).refuse_bypass(loss.site.label)
        if self.stepping is not None:
            heads = [t for each in step.pending.values() for t in each.plan.tensors]
            first = self.cuts.trace([t for each in self.outputs for t in each[:1]], rest)
            self.stepping.claim(None, None, [*_parameters(first), *heads])
        fix_group_norms(self.cuts.trace([t for each in self.outputs for t in each], rest).nodes)
        self.window.first, self.window.is_final = 0, True
        with unhooked():
            carriers = {name: each.delivering() for name, each in self.sums.items()}
        step.losses += carriers.values()
        if any(each.grads for each in self.sums.values()):
            step.findings.needs_backward = True
        if self.stepping is not None:
            self._finish_stepping(step, self.stepping, carriers)

    def _finish_stepping(self, step: Step, stepping: Stepping, carriers: dict[str, Tensor]) -> None:
        for name, carrier in carriers.items():
            if self.sums[name].grads:
                stepping.refuse_eval_mode(name, carrier)
        # A block in the task's window steps after backward, even one that does not enter it.
        for name, _, kept, _ in self.kept:
            if kept.step is not None and name in stepping.pending:
                step.findings.needs_backward = True
                step.gate.first.append(partial(private.after_backward, kept.step))

    def _cut(self, step: Step, run: Run, own: LocalLoss | None) -> int:
        """Cut off the block that ends in this run, and differentiate it if no loss is to come.

        Returns the number of the block's oldest node.
        """
        site, number = run.site, self.closed
        outputs = trees.distinct([t for t in trees.tensors(run.output) if t.requires_grad])
        block = self.cuts.trace(outputs)
        block.refuse_bypass(site.label)
        self.cuts.claim(block, site.label)
        # A graph that the compiler has made of the module and its objective is freed as a whole.
        freed = (
            block if own is None or own.value is None else self.cuts.trace([*outputs, own.value])
        )
        inside = self._losses_in(step, freed, own)
        # In a checkpoint, each pass makes the model recompute once more than it otherwise would.
        recomputable = site.model if private.in_foreign_checkpoint() else None
        kept = None
        if self.widest > 1 and block.ends:
            fix_group_norms(block.nodes)
            held = site.model if recomputable or private.has_packed_tensors(block.nodes) else None
            kept = KeptBlock(number, site.label, self.window, block, outputs, held)
        if others := [each.local for each in inside if each is not own and each.local is not None]:
            self.cuts.trace(others, block)
        self.closed, self.last_window = number + 1, self.partition.cuts[site.name].window
        taken = set(map(id, _parameters(block))) if kept is not None else set()
        oldest = self._oldest_in(block) if self.detaching is not None else 0
        found = self._opened(site, number, block, inside)
        found.keeps, found.recomputable = kept is not None, found.recomputable or recomputable
        if self.stepping is not None:
            self.stepping.check(site.name, run.picked)
            self.stepping.claim(site.name, self._run_of(found), _parameters(block))
        if self._is_whole(step, found):
            self._close(step, self.open.pop(site.name))
        if kept is None:
            run.replace_output(trees.map_tensors(cut, run.output))
        else:
            self._keep(run, kept, outputs, taken)
        if self.kept:
            self.firsts[-1] = self.closed + 1 - self.widest
            self._free()
        return oldest

    def _oldest_in(self, block: blocks.Block) -> int:
        return 0 if self.cuts.arguments else min(map(private.node_number, block.nodes), default=0)

    def _losses_in(self, step: Step, block: blocks.Block, own: LocalLoss | None) -> list[LocalLoss]:
        """A loss that is older than all of the block's nodes is not looked at."""
        if not step.pending or (own is not None and len(step.pending) == 1):
            return list(step.pending.values())
        oldest = self._oldest_in(block)
        recent = takewhile(lambda each: each.time >= oldest, reversed(step.pending.values()))
        taken = {id(each) for found in self.open.values() for each in found.losses}
        found = [each for each in recent if each is own or self.cuts.meets(each.local, block)]
        return [each for each in found[::-1] if id(each) not in taken]

    def _opened(
        self, site: Site, number: int, block: blocks.Block, inside: list[LocalLoss]
    ) -> _Open:
        nodes = list(block.nodes)
        if (found := self.open.get(site.name)) is None:
            found = self.open[site.name] = _Open(site, number, block)
        elif self.widest > 1 and found.number != number:
            raise RuntimeError(
                f"The block of {site.label} has one loss over several runs of a layer, or one late "
                "target for them. With window > 1, those runs must come from sg.Views. Call "
                "net(sg.Views(a, b)) on a model that takes one view, or use window=1."
            )
        else:
            found.block.include(block)
        blocks.mark(nodes, site.label)
        found.nodes += nodes
        found.losses += inside
        return found

    def _is_whole(self, step: Step, found: _Open) -> bool:
        """Whether its losses have their targets, and no later run will join one of them."""
        waiting = [
            loss.site.name
            for loss in found.losses
            if loss.site.sources and loss.must_wait(may_reuse=loss.site.name not in self.late)
        ]
        if waiting:
            self.late.update(waiting)
            return False
        joining = [loss for loss in found.losses if loss.joins]
        if self.joined:
            for loss in joining:
                if loss.site.name in self.joined:
                    self.partition.runs_once[loss.site.name] = False
                    raise RuntimeError(
                        f"{loss.site.label} ran once in earlier calls, so its isolated block was "
                        "differentiated after the first run, but now it runs again. Make this call "
                        "again; the block will then wait for the last run."
                    )
        if joining and step.call is not step.calls[-1]:
            return False
        names = (loss.site.name for loss in reversed(joining))
        return all(self.partition.runs_once.get(name) and name in step.runs[-1] for name in names)

    def _note_runs(self, step: Step) -> None:
        for name in self.joined:
            is_once = all(runs.get(name, 0) <= 1 for runs in step.runs)
            self.partition.runs_once[name] = self.partition.runs_once.get(name, True) and is_once

    def _run_of(self, found: _Open) -> Hashable:
        """Identifies a run of a block, for runs that each need their own optimizer step."""
        is_one = self.widest == 1 or any(loss.joins for loss in found.losses)
        return 0 if is_one else (len(self.firsts), found.number)

    def _keep(self, run: Run, kept: KeptBlock, outputs: list[Tensor], taken: set[int]) -> None:
        name, stepping = run.site.name, self.stepping
        if stepping is not None and stepping.steps(name):
            kept.sink, kept.step = stepping.absorb, partial(stepping.step, name)
        else:
            taken = set()
        aliases, twins = kept.opened(self.closed + 1 - self.widest, taken)
        self.cuts.openings[aliases[0].grad_fn] = twins
        self.kept.append((name, len(self.firsts) - 1, kept, aliases[0].grad_fn))
        run.replace_output(trees.replaced(run.output, outputs, aliases))

    def _free(self) -> None:
        """Free the blocks that no later window reaches. Their gradients are complete."""
        needed = [found.number + 1 - self.widest for found in self.open.values()]
        for entry in list(self.kept):
            name, view, kept, node = entry
            if kept.number < min([self.firsts[view], *needed]):
                self.kept.remove(entry)
                kept.free()
                del self.cuts.openings[node]
                if self.stepping is not None:
                    self.stepping.step(name)

    def _close(self, step: Step, found: _Open) -> None:
        site = found.site
        self.window.first = found.number + 1 - self.partition.cuts[site.name].window
        if found.losses:
            undo = nullcontext() if found.recomputable is None else buffers_kept(found.recomputable)
            with undo, unhooked():
                self._differentiate(step, found)
        blocks.seal(found.nodes, site.label, self.window)
        self.parameters.setdefault(site.name, {}).update(
            {id(p): p for p in _parameters(found.block)}
        )
        if not found.keeps and self.stepping is not None:
            self.stepping.step(site.name)

    def _differentiate(self, step: Step, found: _Open) -> None:
        """Add the block's weighted loss, and its gradients, to those of its earlier runs."""
        site, block, which = found.site, found.block, self._run_of(found)
        self.joined.update(each.site.name for each in found.losses if each.joins)
        losses, borders = step.join(found.losses), []
        if any(torch.float16 in (each.local.dtype, each.occasion.autocast) for each in losses):
            borders = [_border(each) for each in losses]
        step.take(losses)
        *others, loss = map(step.weighted, losses)
        half_objectives = [
            HalfObjective(step.value(each), border, each.weight, each.plan.tensors)
            for each, border in zip(losses, borders, strict=False)
        ]
        for other in others:
            loss = loss + other.to(loss.device)
        self.cuts.trace([loss], block)
        ends = self.window.within(block.ends) if self.kept else block.ends
        grads, scale = differentiate(site.label, block, ends, loss, half_objectives, found.keeps)
        tensors = list(ends.values())
        if self.kept:
            reached = self.window.carry(ends, grads).values()
            tensors, grads = [end for end, _ in reached], [grad for _, grad in reached]
        if self.stepping is not None:
            self.stepping.claim(site.name, which, _parameters(block))
            grads = self.stepping.absorb(tensors, grads, scaled=False)
        if site.name not in self.sums:
            self.sums[site.name] = Sum(site.label)
        self.sums[site.name].add(loss, tensors, grads, scale)


def _border(loss: LocalLoss) -> GradientEdge | None:
    """Where the gradient of an objective in float16 is measured."""
    if loss.value is None and not loss.plan.traits.follows_autocast:
        loss.widen()  # where it can neither vanish nor overflow
    return get_gradient_edge(loss.local) if loss.local.requires_grad else None


def _parameters(block: blocks.Block) -> list[nn.Parameter]:
    return [end for end in block.ends.values() if isinstance(end, nn.Parameter)]
