"""`audit`: differentiate each loss by itself, on one batch."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from sidegrad._api.running import EAGER
from sidegrad._api.wrapper import Attached
from sidegrad._audit.report import Audit, LossReport, Problem, RuleReport
from sidegrad._audit.watch import Watch, cosine, norm
from sidegrad._engine.call import Call
from sidegrad._engine.share import Share
from sidegrad._protocol import state_of
from sidegrad._text import describe, label
from sidegrad._torch import graph
from sidegrad._torch.extra_passes import nested_grad
from sidegrad._torch.group_norm import fix_group_norms
from sidegrad._torch.private import is_fsdp_unit
from sidegrad._torch.trial import trial

TaskLoss = Callable[[Any], Tensor]
Grads = dict[str, Tensor]

_COLLAPSED_BELOW_SPREAD = 1e-3


def audit(
    net: Attached,
    *args: object,
    task_loss: TaskLoss | None = None,
    reference: str | None = None,
    optimizer: torch.optim.Optimizer | None = None,
    **kwargs: object,
) -> Audit:
    """Show which loss reaches which parameters in `net(*args, **kwargs)`, and what looks wrong.

    `task_loss` maps the model's output to the task's loss. Angles are to its backprop, or to that
    of the loss of the layer `reference`. Given `optimizer`, the report names any head that it
    lacks. Print the result for a table. Losses that share a parameter each take a forward and a
    backward. Gradients, buffers and random state stay as they were.

    >>> import sidegrad as sg
    >>> from torch import nn
    >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    >>> net = sg.attach(model, {"1": lambda y, _: y.sum()})
    >>> report = audit(net, torch.eye(2), task_loss=lambda y: -y.sum())
    >>> report.objectives["1"].parameters, round(report.objectives["1"].cosine)
    (('model.1.weight', 'model.1.bias'), -1)
    """
    if not isinstance(net, Attached):
        raise TypeError(
            f"Expected the wrapper that attach returned, found {describe(net)}. For a net in DDP, "
            "pass its .module."
        )
    if task_loss is not None and not callable(task_loss):
        raise TypeError(
            f"Expected task_loss as a function of the output, found {describe(task_loss)}. Write "
            "task_loss=lambda logits: F.cross_entropy(logits, labels)."
        )
    if any(map(is_fsdp_unit, net.modules())):
        raise RuntimeError("audit cannot read gradients under FSDP. Audit before you shard.")
    net._check_attached()
    if reference is not None:
        net._site(reference)
    with torch.inference_mode(False), torch.enable_grad():
        report = _Auditor(net, args, kwargs, task_loss).report(reference)
    if optimizer is not None:
        report.problems.extend(_not_optimized(net, optimizer))
    return report


class _Auditor:
    def __init__(
        self, net: Attached, args: tuple[Any, ...], kwargs: dict[str, Any], task: TaskLoss | None
    ) -> None:
        self.target = kwargs.pop("local_target", None)
        for option in ("local_scale", "return_local_loss"):  # both ways give the same gradients
            kwargs.pop(option, None)
        self.net, self.arguments, self.task = net, (args, kwargs), task
        self.weights = net.weights._active()
        self.problems: list[Problem] = []

    def report(self, reference: str | None) -> Audit:
        watch = self._step(list(self.weights), differentiate=False)[0]  # also sizes the heads
        for name in watch.never_ran:
            self._note("never ran", name, "was not called. Select a module that is.")

        task = None
        task_grads: Grads = {}
        if self.task is not None:
            _, task_loss, task_grads = self._step([], task=True)
            task = self._measured(None, task_loss, task_grads)
        objectives = {}
        plain: Grads = {}
        if reference is not None:
            plain = _of_model(self._step([reference], rules=False, is_backprop=True)[2])
        elif self.task is not None and self.net._partition.cuts:
            plain = self._step(None, task=True)[2]
        losses, each = watch.latest.by_layer(), self._each_objective(watch.within_reach())
        for name in self.net.objectives:
            grads = each.get(name, {})
            if grads and self.task is not None and isinstance(self.weights[name], Share):
                both = self._step([name], task=True)[2]
                grads = {
                    key: both.get(key, 0 * g) - task_grads.get(key, 0) for key, g in grads.items()
                }
            own = _of_model(grads)
            # The task does not reach an isolated block, so compare with what backprop would send.
            is_reached = reference is None and own.keys() & task_grads.keys()
            against = task_grads if is_reached else plain
            extras = (cosine(own, against), watch.spreads.get(name), watch.lonely.get(name))
            loss = float(losses[name]) if name in losses else None
            objectives[name] = self._measured(name, loss, grads, *extras)
            self._judge(name, objectives[name], watch)
        reached = set(task_grads).union(*each.values())
        trained = [name for name, p in self.net.named_parameters() if p.requires_grad]
        unreached = tuple(name for name in trained if name not in reached)
        return Audit(
            task, objectives, self._angles(watch), self.problems, self._blocks(plain), unreached
        )

    def _blocks(self, backprop: Grads) -> dict[str, float | None]:
        """A block's update is the sum of all losses that reach it, as later ones do in a window."""
        if not backprop:
            return {}
        update = self._step(list(self.weights), task=True)[2]
        names = {id(p): name for name, p in self.net.named_parameters() if name in backprop}
        groups = self.net._partition.groups(self.net, self.net.objectives)
        angles = {}
        for block in self.net._partition.cuts:
            own = [names[id(p)] for p in groups.get(block, ()) if id(p) in names]
            angles[block] = _degrees(cosine({name: backprop[name] for name in own}, update))
        return angles

    def _each_objective(self, within_reach: dict[str, set[int]]) -> dict[str, Grads]:
        """Each objective's gradients. Those that can reach no common parameter share a step."""
        groups: list[tuple[list[str], dict[int, str]]] = []
        for name, reach in within_reach.items():
            group = next((g for g in groups if g[1].keys().isdisjoint(reach)), None)
            if group is None:
                groups.append(group := ([], {}))
            group[0].append(name)
            group[1].update(dict.fromkeys(reach, name))
        found: dict[str, Grads] = {name: {} for name in within_reach}
        parameters = dict(self.net.named_parameters())
        for names, owners in groups:
            for key, grad in self._step(names)[2].items():
                found[owners.get(id(parameters[key]), names[0])][key] = grad
        return found

    def _step(
        self,
        names: list[str] | None,
        *,
        task: bool = False,
        rules: bool = True,
        differentiate: bool = True,
        is_backprop: bool = False,  # as if each reach were "upstream", and each weight 1
    ) -> tuple[Watch, float, Grads]:
        """One step with the objectives `names`. With None, the bare model takes it."""
        watch, weights = (
            Watch(rules=rules, is_backprop=is_backprop),
            {name: 1.0 if is_backprop else self.weights[name] for name in names or []},
        )
        if not task:  # a share of nothing would hide where the objective reaches
            weights = {name: 1.0 if isinstance(w, Share) else w for name, w in weights.items()}
        with trial(self.net._roots(), self.arguments) as (args, kwargs):
            if names is None:
                output, loss = self.net._bare(Call(args, kwargs, None), EAGER), torch.zeros(())
            else:
                call = Call(args, kwargs, self.target)
                options: dict[str, Any] = {
                    "rules": rules,
                    "cuts": not is_backprop,
                    "weights": weights,
                }
                output, loss = self.net._step(call, [watch], watch.latest, **options)
            if task and self.task is not None:
                loss = loss + _scalar(self.task(output))
            named = {n: p for n, p in self.net.named_parameters() if not is_lazy(p)}
            named = {name: p for name, p in named.items() if p.requires_grad}
            found: Grads = {}
            if differentiate and loss.requires_grad and named:
                fix_group_norms(graph.walk([loss.grad_fn]))
                wanted = list(named.values())
                grads = nested_grad([loss], wanted, [torch.ones_like(loss)], parameters=wanted)
                found = {n: g for n, g in zip(named, grads, strict=True) if g is not None}
        return watch, float(loss.detach()), found

    def _measured(
        self, name: str | None, loss: float | None, grads: Grads, *extras: Any
    ) -> LossReport:
        own = _of_model(grads)
        others = {key: grad for key, grad in grads.items() if key not in own}
        report = LossReport(loss, tuple(grads), norm(own), norm(others), *extras)
        if not math.isfinite((loss or 0) + report.norm + report.head_norm):
            self._note("non-finite", name, "has a loss or a gradient that is not finite.")
        return report

    def _judge(self, name: str, report: LossReport, watch: Watch) -> None:
        if name in watch.non_finite:
            self._note("non-finite", name, "has an output that is not finite.")
        if report.spread is not None and report.spread < _COLLAPSED_BELOW_SPREAD:
            self._note("collapsed", name, "gives all samples the same features, up to a factor.")
        if report.lonely_anchors:
            message = f"has {report.lonely_anchors} anchors with no positive. Use larger batches."
            self._note("no positives", name, message)
        if report.loss is not None and report.norm == 0:
            self._note(
                "no gradient",
                name,
                "has an objective that sends no gradient to the model's parameters.",
            )

    def _angles(self, watch: Watch) -> dict[str, RuleReport]:
        if not self.net.feedback:
            return {}
        ours, backprop = (
            self._step(list(self.weights), task=True, rules=rules)[0].signals
            for rules in (True, False)
        )
        return {
            name: RuleReport(
                _degrees(cosine(ours.get(name, {}), backprop.get(name, {}))),
                _degrees(watch.weight_cosines.get(name)),
            )
            for name in self.net.feedback
        }

    def _note(self, kind: str, name: str | None, message: str) -> None:
        subject = "the task" if name is None else label(name)
        self.problems.append(Problem(kind, name, f"{subject} {message}"))


def _not_optimized(net: Attached, optimizer: torch.optim.Optimizer) -> Iterator[Problem]:
    known = {id(p) for group in optimizer.param_groups for p in group["params"]}
    groups = net._partition.groups(net, net.objectives)
    known |= {id(p) for name in net._partition.stepping() for p in groups.get(name, ())}
    for kind, parts in (("head", net.objectives), ("backward weight", net.feedback)):
        for name, part in parts.items():
            if any(t.requires_grad and id(t) not in known for t in state_of(part)):
                message = (
                    f"the optimizer lacks the {kind} of {label(name)}. Build it from "
                    "net.parameters(), not model.parameters()."
                )
                yield Problem("not optimized", name, message)


def _scalar(loss: object) -> Tensor:
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise TypeError(f"Expected task_loss to return a scalar tensor, found {describe(loss)}.")
    return loss.reshape(())


def _of_model(grads: Grads) -> Grads:
    return {name: grad for name, grad in grads.items() if name.startswith("model.")}


def _degrees(cosine: float | None) -> float | None:
    return None if cosine is None else math.degrees(math.acos(cosine))
