"""Close a step's isolated blocks, with the other terms that lie inside them."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from sidegrad._isolation import blocks
from sidegrad._isolation.gradients import differentiated
from sidegrad._routes.site import Run, Site
from sidegrad._step.step import Stage, Step
from sidegrad._step.term import Term
from sidegrad._torch import private, trees
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.cutting import cut
from sidegrad._torch.extra_passes import buffers_kept, unhooked
from sidegrad._torch.group_norm import mend
from sidegrad._torch.precision import at_least_float32, autocast_dtype

ISOLATION_IS_EAGER = "An isolated block runs its backward during forward. Use fullgraph=False."


class Isolation(Stage):
    """It notes each block's parameters in `known`, when the step has ended well."""

    @uncompiled(ISOLATION_IS_EAGER)
    def __init__(
        self, net: nn.Module, layer: str, arguments: Any, target: Any, known: dict[str, Any]
    ) -> None:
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
        self.cuts, self.known = blocks.Cuts(arguments, target), known
        self.parameters: dict[str, list[nn.Parameter]] = {}

    def after(self, step: Step, run: Run, term: Term | None) -> None:
        """Differentiate the block that ends in this run, and cut it off."""
        site = run.site
        if site.reach != "isolated":
            return
        block = self.cuts.trace(trees.tensors(run.output))
        block.refuse_bypass(site.label)
        self.cuts.claim(block, site.label)
        inside = {t: None for t in step.terms if t is term or self.cuts.meets(t.local, block)}
        nodes = list(block.nodes)  # the objectives add theirs, which nothing else can reach
        if inside:
            step.losses.append(self._close(site, block, list(inside)))
            step.terms = [t for t in step.terms if t not in inside]
        blocks.seal(nodes, site.label)
        trained = [end for end in block.ends.values() if isinstance(end, nn.Parameter)]
        self.parameters.setdefault(site.name, []).extend(trained)
        run.output = trees.map_tensors(cut, run.output)

    @uncompiled(ISOLATION_IS_EAGER)
    def finish(self, step: Step, output: Any) -> Any:
        """Refuse a bypass now if it is certain to matter. The seals catch the rest in backward."""
        self.known.update(self.parameters)
        # Only the first tensor: models also return caches and features that no loss uses.
        self.cuts.trace(trees.tensors(output)[:1]).refuse_bypass("the model's output")
        rest = self.cuts.trace([])
        for term in step.terms:
            self.cuts.trace(trees.tensors(term.local), rest).refuse_bypass(term.label)
        mend(self.cuts.trace(trees.tensors(output), rest).nodes)
        return output

    def _close(self, site: Site, block: blocks.Block, terms: list[Term]) -> Tensor:
        """The weighted loss of `terms`. Its backward delivers the block's finished gradients."""
        # In a checkpoint, this pass makes the model recompute once more than it otherwise would.
        undo = buffers_kept(site.model) if private.in_foreign_checkpoint() else nullcontext()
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
            with undo:
                return differentiated(site.label, block, loss, half_outputs)
