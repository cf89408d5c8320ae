"""The stage that records what passes in a step, and may switch the feedback rules off."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sidegrad._engine.local_loss import LocalLoss
from sidegrad._engine.log import Latest
from sidegrad._engine.run import Run
from sidegrad._engine.stage import Stage
from sidegrad._engine.step import Step
from sidegrad._engine.ties import tie
from sidegrad._kernels.rows import unit_rows
from sidegrad._protocol import lonely_anchors_of
from sidegrad._reach.conv_linear import BackwardWeight
from sidegrad._torch import graph, trees
from sidegrad._torch.precision import at_least_float32


class Watch(Stage):
    def __init__(self, *, rules: bool, is_backprop: bool = False) -> None:
        self.rules, self.is_backprop, self.latest = rules, is_backprop, Latest()
        self.never_ran: list[str] = []
        self.non_finite: set[str] = set()
        self.spreads: dict[str, float] = {}
        self.lonely: dict[str, int] = {}
        self.weight_cosines: dict[str, float | None] = {}
        self.signals: dict[str, dict[str, Tensor]] = {}  # by layer, then by run
        self.terms: list[tuple[LocalLoss, Any, list[Any]]] = []

    def before(self, step: Step, run: Run) -> None:
        name, rule = run.site.name, run.site.rule
        if self.is_backprop:
            run.send_upstream()
        if rule is not None and (run.route.stock is not None or run.site.replaces_weight):
            run.map_arguments(partial(self._listen, name))
        if rule is not None and run.site.replaces_weight:
            run.send_back_through(partial(self._compare, name, rule._for_run(sends_back=True)))

    def after(self, step: Step, run: Run, loss: LocalLoss | None) -> None:
        site = run.site
        if site.rule is not None and run.route.stock is None and not site.replaces_weight:
            picked = site.picked(run.output)
            run.replace_output(
                trees.replaced(run.output, [picked], [self._listen(site.name, picked)])
            )
        if loss is None:
            return
        own = [p for part in (site.module, *site.place.inner_rules) for p in part.parameters()]
        self.terms.append((loss, loss.local.grad_fn if site.reach == "layer" else None, own))
        values = run.picked.detach()
        if not values.isfinite().all():
            self.non_finite.add(site.name)
        elif values.ndim > 1 and len(values) > 1 and values[0].numel() > 1:
            units = unit_rows(at_least_float32(values).flatten(1).real)
            spread = float(units.var(0).sum().sqrt())
            self.spreads[site.name] = min(spread, self.spreads.get(site.name, spread))
        if loss.is_prepared and loss.term is not None:
            output = values if run.unpack is None else run.unpack(values)
            count = lonely_anchors_of(site.objective, output, loss.term.target)
            if count is not None:
                self.lonely[site.name] = self.lonely.get(site.name, 0) + count

    def finish(self, step: Step) -> None:
        self.never_ran = [
            site.name
            for site in step.sites
            if site.name not in step.totals and not site.place.may_skip
        ]
        step.totals.update(dict.fromkeys(self.never_ran, 0))  # a finding, and no error

    def within_reach(self) -> dict[str, set[int]]:
        """For each layer, the ids of all parameters that its objective might reach."""
        found: dict[str, set[int]] = {}
        borders = {border for _, border, _ in self.terms}
        for loss, _, own in self.terms:  # of runs that are joined, only the last has a value
            roots = [] if loss.value is None else [loss.value.grad_fn]
            stop = borders if loss.site.reach == "layer" else ()
            leaves = graph.leaves_among(graph.walk(roots, stop))
            found.setdefault(loss.site.name, set()).update(map(id, (*leaves, *own)))
        return found

    def _listen(self, name: str, tensor: Tensor) -> Tensor:
        """An alias of `tensor` whose gradient is recorded."""
        if not tensor.requires_grad:
            return tensor
        signals = self.signals.setdefault(name, {})
        run = str(len(signals))
        signals[run] = torch.zeros_like(tensor)

        def record(grad: Tensor | None) -> None:
            if grad is not None:
                signals[run] += grad

        alias = tie(tensor)
        alias.register_hook(record)
        return alias

    def _compare(self, name: str, backward_weight: BackwardWeight, weight: Tensor) -> Tensor:
        if not self.rules:
            return weight
        matrix = backward_weight(weight)
        self.weight_cosines[name] = cosine({"": matrix.detach()}, {"": weight.detach()})
        return matrix


def norm(tensors: dict[str, Tensor]) -> float:
    return float(sum(float(_flat(t).square().sum()) for t in tensors.values()) ** 0.5)


def cosine(first: dict[str, Tensor], second: dict[str, Tensor]) -> float | None:
    """Over the entries of `first`. None if either side is zero there."""
    shared = {name: second[name] for name in first if name in second}
    lengths = norm(first) * norm(shared)
    if not 0 < lengths < torch.inf:
        return None
    product = sum(float(_flat(first[name]) @ _flat(tensor)) for name, tensor in shared.items())
    return max(-1.0, min(1.0, product / lengths))


def _flat(tensor: Tensor) -> Tensor:
    tensor = tensor.to_dense().cpu()
    return (
        (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor)
        .double()
        .flatten()
    )
