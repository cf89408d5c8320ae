"""`Loop` hears of each call, backward pass and optimizer step, and hands them to the checks."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, increment_version

from sidegrad._loop.accumulation import Accumulation, Parameters
from sidegrad._loop.clearing import Clearing
from sidegrad._loop.heads import HeadCheck
from sidegrad._loop.report import BackwardReport
from sidegrad._loop.scalers import ScalerCheck
from sidegrad._loop.unreached import Unreached
from sidegrad._loop.weights import WeightsThen
from sidegrad._text import OTHER_WAY
from sidegrad._torch import graph, optimizers, private
from sidegrad._torch.capture import is_capturing
from sidegrad._torch.compiling import traced_or_eager
from sidegrad._torch.sizing import has_no_size
from sidegrad.integrations._deepspeed import refuse_deepspeed


class _OncePerPass:
    """Finds the net's parameters once in a backward pass, however many checks ask."""

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.found: dict[int, tuple[Sequence[Tensor], Sequence[Tensor]]] = {}

    def __call__(self) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        if (backward := private.backward_id()) is None:
            return self.parameters()
        if (found := self.found.get(backward)) is None:
            found = self.parameters()
            self.found = {backward: found}
        return found


class Loop:
    def __init__(self, parameters: Parameters, heads: HeadCheck, net: nn.Module | None) -> None:
        self.parameters = parameters if net is None else _OncePerPass(parameters)
        self.net = (lambda: None) if net is None else weakref.ref(net)
        self.heads, self.sums = heads, Accumulation(self.parameters)
        self.scalers, self.unreached = ScalerCheck(), Unreached()
        self.backward_id: int | None = None
        self.trains = False  # whether the running pass computes a gradient for the net
        self.stacked = False  # whether it has come through a call with stacked views
        self.in_model: set[int] = set()  # the ids of the parameters, as that pass found them
        self.beside_model: set[int] = set()
        self.has_optimizer = self.was_captured = False
        self.clearing: Clearing | None = None
        self.weights: WeightsThen | None = None  # while a step by hand would matter to `unreached`
        optimizers.listen(self)

    @traced_or_eager
    def before_call(self) -> None:
        """Notice a step that no `Optimizer` took."""
        if self.heads.unheld:
            self.heads.before_call()
        self.sums.before_call()
        if self.weights is not None and self.weights.changed():
            self.weights = None
            self.unreached.before_step("by hand")

    def _expect_step_by_hand(self) -> None:
        """That may wait for the device, so it ends with the first step that loses no call."""
        time, waiting = self.unreached.time, self.unreached.waiting
        trained = [p for p in self.parameters()[0] if p.requires_grad and not has_no_size(p)]
        if trained and (time in waiting or time - 1 in waiting):
            self.weights = WeightsThen(trained)

    def await_backward(self, report: BackwardReport) -> None:
        """An injecting call has ended. A compiled graph may do this."""
        self.unreached.calls = self.unreached.calls, report.layer

    def check_trainer(self, report: BackwardReport) -> None:
        if not report.has_number:
            refuse_deepspeed(self.net(), report.layer)

    @traced_or_eager
    def in_backward(self, report: BackwardReport, factor: float | Tensor = 1.0) -> None:
        """Call this from a node that runs before any of the call's gradients has arrived."""
        if report.is_awaited:
            self.unreached.in_backward()
        _refuse_leak(report)
        self.check_trainer(report)
        is_sharded = self._is_sharded()
        if is_new := self.backward_id != private.backward_id():
            self.before_call()  # a compiled call could not
            self._begin_pass(is_sharded)
        self._refuse_stacked_twice(report)
        if not self.trains:
            return
        is_off = not isinstance(factor, Tensor) and factor == 0
        if self.heads.unheld and not is_off:
            self.heads.in_backward(self.parameters()[0], report.has_open_input)
        self.sums.in_backward(report, factor, is_new, is_sharded)
        if not is_off:
            self.scalers.in_backward(report, factor, self.sums.by_optimizer.count)

    def before_step(self, optimizer: torch.optim.Optimizer, parameters: list[Tensor]) -> None:
        """An optimizer's step. Its cost must not grow with the net: each parameter may have one."""
        self.unreached.before_step(id(parameters[0]))
        if isinstance(optimizer, torch.optim.Muon):
            self.heads.refuse_other_ranks(parameters)
        held = set(map(id, parameters))
        if self.in_model and self._is_sharded():  # backward has seen other tensors
            self._note_ids(*self.parameters())
        is_of_model = not held.isdisjoint(self.in_model)
        if self.heads.unheld:
            self.heads.before_step(held, is_of_model)
        if self.clearing is not None:
            if not self.in_model:
                self._note_ids(*self.parameters())
            self.clearing.before_step(held, not held.isdisjoint(self.in_model))
        if not is_of_model and held.isdisjoint(self.beside_model):
            return
        self.has_optimizer, self.weights = True, None
        own = [p for p in parameters if id(p) in self.in_model or id(p) in self.beside_model]
        own = [p for p in own if p.grad is not None]
        # A fused step does not do this, and a pending backward would use the new values.
        increment_version([p for p in own if id(p) in self.beside_model])
        if waiting := [id(p) for p in own if id(p) not in self.sums.stepped]:
            self.scalers.before_step()
        self.sums.before_step(waiting, held)

    def _is_sharded(self) -> bool:
        return (net := self.net()) is not None and private.holds_fsdp_unit(net)

    def _note_ids(self, model: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        self.in_model, self.beside_model = set(map(id, model)), set(map(id, others))

    def _begin_pass(self, is_sharded: bool) -> None:
        self.backward_id, self.stacked = private.backward_id(), False
        if self.unreached.waiting and not self.has_optimizer:
            private.after_backward(self._expect_step_by_hand)
        model, others = self.parameters()
        self.trains, is_grad = _role_of_pass([p for p in (*model, *others) if p.requires_grad])
        if self.trains:
            self._note_ids(model, others)
            if self.clearing is not None and not is_grad:
                self.clearing.begin_pass(model, others)
            self.sums.begin_pass(is_grad, is_sharded)
            self.scalers.begin_pass()
            if is_grad and is_capturing([*model, *others][0]):  # as make_graphed_callables does
                self.was_captured = True
                private.after_backward(self.sums.forget_passes)

    def _refuse_stacked_twice(self, report: BackwardReport) -> None:
        if report.stacked and self.stacked:
            raise RuntimeError(
                f"Two calls share this backward, and in each the objective of {report.stacked} has "
                "taken the halves of the batch for two views. If each call has one view, make one "
                "call: net(sg.Views(a, b)). If each has both, stacked, give the objective "
                "views=2."
            )
        self.stacked |= bool(report.stacked)


def _refuse_leak(report: BackwardReport) -> None:
    if report.leaking and not report.has_number:
        raise RuntimeError(
            f"The local gradient of {report.leaking} would pass through an input of the net that "
            "requires grad. For an attack, or for the generator's step in a GAN, call "
            "net(..., local_scale=0) to turn it off. To send it, call net(..., local_scale=1.0), "
            f"or with a GradScaler net(..., local_scale=(scaler, 1.0)). {OTHER_WAY}"
        )


def loop_of_net(net: nn.Module, model: nn.Module, objectives: Any, feedback: nn.Module) -> Loop:
    def parameters() -> tuple[list[Tensor], list[Tensor]]:
        return private.contents(model)[1], private.contents(objectives, feedback)[1]

    return Loop(parameters, HeadCheck(objectives), net)


def loops_of_weights(*weights: Tensor | None) -> list[Loop]:
    """For a layer that is a function: a loop for the first parameter that its weights come from."""
    roots = [graph.edge_of(w)[0] for w in weights if w is not None and w.requires_grad]
    leaves = graph.leaves_among(graph.walk(roots))[:1]
    return [optimizers.listener_of(leaf, partial(_loop_of, weakref.ref(leaf))) for leaf in leaves]


def _loop_of(leaf: weakref.ref[Tensor]) -> Loop:
    def parameters() -> tuple[list[Tensor], list[Tensor]]:
        return [] if (found := leaf()) is None else [found], []

    return Loop(parameters, HeadCheck({}), None)


def _role_of_pass(trained: list[Tensor]) -> tuple[bool, bool]:
    """Whether the running pass computes a gradient for `trained`; whether it is `autograd.grad`."""
    if private.is_plain_backward():
        return bool(trained), False
    with torch.inference_mode(False):  # a compiled backward calls this below autograd
        for parameter in (p for p in trained if not has_no_size(p)):
            if (will := private.will_accumulate(get_gradient_edge(parameter).node)) is not False:
                return True, will is None
    return False, False
