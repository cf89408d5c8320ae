"""A call through the wrapper that records what passes, and may switch the feedback rules off."""

from typing import Any

import torch
from torch import Tensor

from sidegrad._attach.call import ReturningCall
from sidegrad._attach.diversion import Diversion
from sidegrad._attach.log import CallLog, Latest
from sidegrad._attach.site import Run, Site
from sidegrad._autograd import trees
from sidegrad._autograd.precision import at_least_float32
from sidegrad._kernels.rows import unit_rows
from sidegrad._routing.injection import tie
from sidegrad._routing.objective import Term
from sidegrad.feedback import Direct
from sidegrad.feedback._rule import WeightRule


class Watch(ReturningCall):
    def __init__(self, sites: list[Site], terms: dict[str, Term], *, rules: bool) -> None:
        self.latest = Latest()
        super().__init__(sites, terms, CallLog(self.latest))
        self.rules = rules
        self.diversion = _WatchedDiversion(self)
        self.never_ran: list[Site] = []
        self.non_finite: set[str] = set()
        self.spreads: dict[str, float] = {}
        self.lonely: dict[str, int] = {}
        self.weight_cosines: dict[str, float | None] = {}
        self.signals: dict[str, dict[str, Tensor]] = {}  # by layer, then by run

    def run(self, site: Site, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(site.rule, WeightRule):
            args, kwargs = trees.map_tensors(lambda t: self.listen(site, t), (args, kwargs))
        return super().run(site, args, kwargs)

    def listen(self, site: Site, tensor: Tensor) -> Tensor:
        """An alias of `tensor` whose gradient is recorded."""
        if not tensor.requires_grad:
            return tensor
        signals = self.signals.setdefault(site.name, {})
        run = str(len(signals))
        signals[run] = torch.zeros_like(tensor)

        def record(grad: Tensor | None) -> None:
            if grad is not None:
                signals[run] += grad

        alias = tie(tensor, [])
        alias.register_hook(record)
        return alias

    def backward_weight(self, site: Site, arguments: Any, weight: Tensor) -> Tensor:
        if not self.rules:
            return weight
        matrix = site.backward_weight(weight, sends_back=True)
        self.weight_cosines[site.name] = cosine({"": matrix.detach()}, {"": weight.detach()})
        return matrix

    def take(self, site: Site, run: Run, local: Tensor, factor: float | Tensor = 1.0) -> None:
        super().take(site, run, local)
        term, values = self.terms[site.name], local.detach()
        if not values.isfinite().all():
            self.non_finite.add(site.name)
        elif values.ndim > 1 and len(values) > 1 and values[0].numel() > 1:
            units = unit_rows(at_least_float32(values).flatten(1).real)
            spread = float(units.var(0).sum().sqrt())
            self.spreads[site.name] = min(spread, self.spreads.get(site.name, spread))
        count = getattr(term.objective, "_lonely_anchors", lambda *_: None)(values, term.target)
        if count is not None:
            self.lonely[site.name] = self.lonely.get(site.name, 0) + count

    def finish(self, output: Any) -> Any:
        self.never_ran = [site for name, site in self.sites.items() if name not in self.ran]
        self.ran.update(self.sites)
        return super().finish(output)


class _WatchedDiversion(Diversion):
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.watch = watch

    def divert(self, site: Site, rule: Direct, activation: Tensor) -> Tensor:
        activation = self.watch.listen(site, activation)
        return super().divert(site, rule, activation) if self.watch.rules else activation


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
