"""Close one call's isolated blocks, with the other objectives that lie inside them."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from sidegrad._attach.log import CallLog
from sidegrad._attach.site import Site
from sidegrad._autograd import trees
from sidegrad._autograd.compiling import uncompiled
from sidegrad._autograd.group_norm import mend
from sidegrad._autograd.precision import at_least_float32, autocast_dtype
from sidegrad._autograd.reentry import buffers_kept, unhooked
from sidegrad._protocol import has_state
from sidegrad._routing import isolated
from sidegrad._routing.block import is_fsdp_unit
from sidegrad._routing.objective import Term
from sidegrad._torch_private import saving_is_hooked, transforms_active

ISOLATION_IS_EAGER = "An isolated block runs its backward during forward. Use fullgraph=False."


class Pending(NamedTuple):
    """A run whose objective has not been evaluated yet."""

    name: str
    term: Term
    local: Tensor
    layer_input: Tensor | None
    factor: float | Tensor  # what injection multiplies its gradient by


class Closed(NamedTuple):
    loss: Tensor  # the weighted sum of the block's objectives, detached
    factor: float | Tensor
    gradients: isolated.Gradients

    def carrier(self) -> Tensor:
        """The loss, with a backward that delivers the block's gradients."""
        with unhooked():
            return self.gradients.carrier(self.loss)


class Isolation:
    """The isolated blocks of one call."""

    @uncompiled(ISOLATION_IS_EAGER)
    def __init__(
        self, net: nn.Module, layer: str, arguments: Any, target: Any, log: CallLog
    ) -> None:
        if transforms_active():
            raise RuntimeError(
                f"{layer} is isolated, and torch.func cannot see a backward that runs in forward. "
                'Use reach="layer" or "upstream", with return_local_loss=True.'
            )
        if any(map(is_fsdp_unit, net.modules())):
            raise RuntimeError(
                f"{layer} is isolated, and FSDP cannot serve a backward that runs in forward. Use "
                'DistributedDataParallel, or reach="layer" or "upstream".'
            )
        self.cuts = isolated.Cuts(arguments, target)
        self.log = log
        self.closed: list[Closed] = []
        self.parameters: dict[str, list[nn.Parameter]] = {}

    def close(self, site: Site, output: Any, pending: list[Pending]) -> list[Pending]:
        """Differentiate the block that ends in `output`. Returns the runs that lie outside it."""
        block = self.cuts.trace(trees.tensors(output))
        self.cuts.refuse_bypass(block, site.label)
        self.cuts.claim(block, site.label)
        claimed = [
            run.name == site.name or bool(self.cuts.trace([run.local]).nodes & block.nodes)
            for run in pending
        ]
        pending = _in_order(pending, claimed)
        inside = [run for run, is_inside in zip(pending, claimed, strict=True) if is_inside]
        outside = [run for run, is_inside in zip(pending, claimed, strict=True) if not is_inside]
        if inside:
            self._differentiate(site, block, inside)
        isolated.seal(block, site.label)
        trained = [end for end in block.ends.values() if isinstance(end, nn.Parameter)]
        self.parameters.setdefault(site.name, []).extend(trained)
        return outside

    @uncompiled(ISOLATION_IS_EAGER)
    def check(self, output: Any, pending: list[Pending]) -> None:
        """Refuse a bypass now if it is certain to matter. The seals catch the rest in backward."""
        # Only the first tensor: models also return caches and features that no loss uses.
        self.cuts.refuse_bypass(self.cuts.trace(trees.tensors(output)[:1]), "the model's output")
        mend(self.cuts.trace([*trees.tensors(output), *(run.local for run in pending)]).nodes)
        for run in pending:
            self.cuts.refuse_bypass(self.cuts.trace([run.local]), run.term.layer)

    def _differentiate(self, site: Site, block: isolated.Block, runs: list[Pending]) -> None:
        # In a checkpoint, this pass makes the model recompute once more than it otherwise would.
        undo = buffers_kept(site.model) if saving_is_hooked() else nullcontext()
        half = any(torch.float16 in (run.local.dtype, autocast_dtype(run.local)) for run in runs)
        losses, edges = [], []
        with unhooked():
            for run in runs:
                local = at_least_float32(run.local)
                if half and local.requires_grad:
                    edges.append(get_gradient_edge(local))
                losses.append(run.term.loss(local, run.layer_input))
                self.log.slot(run.name)(losses[-1].detach())
                losses[-1] = losses[-1] * run.term.weight
            loss = sum((part.to(losses[-1].device) for part in losses[:-1]), losses[-1])
            self.cuts.trace([loss], block)
            if loss.requires_grad and block.ends:
                with undo:
                    gradients = self.cuts.differentiate(site.label, block, loss, edges)
            else:
                gradients = isolated.Gradients(site.label, [], [], None)
        self.closed.append(Closed(loss.detach(), runs[-1].factor, gradients))


def _in_order(runs: list[Pending], due: list[bool]) -> list[Pending]:
    """Evaluate the runs that are due, and the earlier ones that share state with them."""
    states: set[nn.Module] = set()
    due, runs = list(due), list(runs)
    for i, run in reversed(list(enumerate(runs))):
        own = set(filter(has_state, run.term.parts()))
        due[i] = bool(own) and (due[i] or bool(own & states))
        states |= own if due[i] else set()
    for i, run in enumerate(runs):
        if due[i]:
            with unhooked():
                loss = run.term.loss(run.local, run.layer_input)
            done = Term(run.term.layer, lambda loss, _: loss, None, run.term.weight)
            runs[i] = run._replace(term=done, local=loss, layer_input=None)
    return runs
