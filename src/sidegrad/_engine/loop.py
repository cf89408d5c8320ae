"""The rule for training loops: without `local_scale`, an optimizer step may use one backward.

sidegrad cannot see what the task's loss is multiplied by. So each backward through a call reports
here, and so does each optimizer step. Nothing waits for the device while those two alternate.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from sidegrad._engine.heads import HeadCheck, versions
from sidegrad._engine.scale import OTHER_WAY
from sidegrad._torch import graph, optimizers, private
from sidegrad._torch.capture import is_capturing
from sidegrad._torch.compiling import traced_or_eager
from sidegrad._torch.sizing import has_no_size


class BackwardReport(NamedTuple):
    """What a backward tells the loop about one call. The defaults describe a returned loss."""

    layer: str = ""
    has_scale: bool = True  # whether the call had a `local_scale`
    has_number: bool = True  # whether that was more than a GradScaler
    leaking: str = ""  # a layer whose gradient would go on through an input of the call
    training: bool = True
    stacked: str = ""  # a layer whose objective has taken its single run for two views


@dataclass
class _Passes:
    """The backward passes since the weights last changed."""

    count: int = 0
    layer: str = ""  # of one that had no number as its `local_scale`
    is_hidden: bool = False  # whether one left its result elsewhere than in `.grad`


class Loop:
    """Watches the training of `parameters()`, which gives the model's and then all others."""

    def __init__(
        self,
        parameters: Callable[[], Sequence[list[Tensor]]],
        heads: HeadCheck | None = None,
        is_sharded: Callable[
            [], bool
        ] = bool,  # a backward then sees other tensors than a step does
    ) -> None:
        self.parameters, self.heads, self.is_sharded = parameters, heads, is_sharded
        self.backward_id: int | None = None
        self.trains = False  # whether the running pass computes a gradient for the net
        self.stacked = False  # whether it has come through a call with stacked views
        self.latest = BackwardReport()  # of the latest pass that did
        self.earlier: BackwardReport | None = None  # of the one before that
        self.factors: list[Any] = []  # those of both, if a GradScaler alone gave them
        self.stepped: set[int] = set()  # the parameters that have stepped since the latest pass
        self.fresh: set[int] = set()  # and those that stepped before it
        # Not zero where `.grad` is a sum over several passes, one of them with no number.
        self.summed: dict[int, Tensor] = {}
        self.summed_layer = ""
        self.by_optimizer, self.by_hand = _Passes(), _Passes()
        self.weights: Any = None  # their versions and sizes, while a step by hand would matter
        self.written: Any = None  # what the latest pass left in `.grad`
        self.leaked = False  # whether only other models have stepped since a pass that leaked
        optimizers.listen(self)

    @traced_or_eager
    def before_call(self) -> None:
        """Notice a step that no `Optimizer` took."""
        if self.heads is not None:
            self.heads.before_call()
        if self.weights is not None and self._have_weights_changed():
            passes, self.by_hand, self.weights = self.by_hand, _Passes(), None
            if passes.count > 1:
                self._refuse_sums(passes, list(self.summed.values()))

    @traced_or_eager
    def in_backward(self, report: BackwardReport, factor: Any = None) -> None:
        """Call this from a node that runs before any of the call's gradients has arrived."""
        parts = self.parameters()
        if is_new := self.backward_id != private.backward_id():
            self.before_call()  # a compiled call could not
            self._begin_pass(parts)
        if report.stacked and self.stacked and not is_new:
            raise RuntimeError(
                f"Two calls share this backward, and in each the objective of {report.stacked} has "
                "taken the halves of the batch for two views. If each call has one view, make one "
                "call: net(sg.Views(a, b)). If each has both, stacked, give the objective "
                "views=2."
            )
        self.stacked = bool(report.stacked) or (self.stacked and not is_new)
        if report.leaking and not report.has_scale and not (report.training and self.trains):
            raise _leak(report, "in a backward that does not train it" * report.training)
        if not self.trains:
            return
        # Keep the call with the least complete local_scale.
        if is_new or report[1:3] < self.latest[1:3]:
            self.latest = report
            self._note_sums(parts, is_new)
        if is_new:
            is_scaler = report.has_scale and not report.has_number
            self.factors = [*self.factors[-1:], factor] if is_scaler else []
        for passes in (self.by_optimizer, self.by_hand) if not report.has_number else ():
            passes.layer = report.layer
        if self.summed or (self.by_hand.is_hidden and self.by_hand.layer):
            self._note_weights()

    def before_step(self, optimizer: Optimizer, held: set[int]) -> None:
        if self.heads is not None:
            self.heads.before_step(held)
        if self.earlier is None:
            return
        own = [p for part in self.parameters() for p in part if id(p) in held]
        if not own:
            self.leaked = not (self.stepped or self.latest.has_scale) and self.latest.leaking != ""
            return
        waiting = [id(p) for p in own if p.grad is not None and id(p) not in self.stepped]
        if waiting and not self.latest.has_scale and private.scaler_is_stepping(optimizer):
            raise RuntimeError(
                f"{self.latest.layer}: a GradScaler has unscaled the gradients, but the local "
                "gradient was never scaled. Call net(..., local_scale=scaler), or with "
                f"accumulation net(..., local_scale=(scaler, 1 / batches)). {OTHER_WAY}"
            )
        passes, self.by_optimizer, self.by_hand = self.by_optimizer, _Passes(), _Passes()
        if waiting:
            self._refuse_sums(passes, [self.summed[key] for key in waiting if key in self.summed])
        self.stepped |= held
        self.weights, self.leaked = None, False

    def forget_weights(self) -> None:
        """They are about to be loaded, which is no step."""
        self.weights, self.by_hand = None, _Passes()

    def _begin_pass(self, parts: Sequence[list[Tensor]]) -> None:
        self.backward_id = private.backward_id()
        trained = [p for part in parts for p in part if p.requires_grad]
        self.trains, is_hidden = _role_of_pass(trained)
        if not self.trains:
            return
        if self.leaked and self.weights is None and all(p.grad is None for p in trained):
            self.leaked = False
            raise _leak(self.latest, "in a backward after which only another model stepped")
        if self.heads is not None:
            self.heads.in_backward()
        if self.by_optimizer.is_hidden and not is_hidden:  # after DDP's own callback
            private.after_backward(partial(private.after_backward, self._note_written))
        self.earlier = BackwardReport() if self.earlier is None else self.latest
        self.fresh, self.stepped, self.written, self.leaked = self.stepped, set(), None, False
        for passes in (self.by_optimizer, self.by_hand):
            passes.count += 1
            passes.is_hidden |= is_hidden or self.is_sharded()

    def _note_sums(self, parts: Sequence[list[Tensor]], is_new: bool) -> None:
        """Look for gradients that an earlier pass has left."""
        assert self.earlier is not None
        before, self.summed = self.summed, {} if is_new else self.summed
        unstated = [each.layer for each in (self.latest, self.earlier) if not each.has_number]
        if not (unstated or before) or not (self.earlier.layer or before):
            return
        if all(p.grad is None or id(p) in self.fresh for part in parts for p in part):
            return
        # Only parameters behind the running node are sure not to have this pass's gradient yet.
        behind = set(map(id, graph.leaves_among(graph.walk([private.running_node()]))))
        model, others = ([p for p in part if id(p) in behind] for part in parts)
        left = {id(p): p.grad for p in model or others if id(p) not in self.fresh}
        left = {k: g for k, g in left.items() if g is not None and (unstated or k in before)}
        for key, size in zip(left, private.sizes(list(left.values())), strict=True):
            self.summed[key] = size if unstated else size.minimum(before[key])
        self.summed_layer = unstated[0] if unstated else self.summed_layer

    def _refuse_sums(self, passes: _Passes, sizes: list[Tensor]) -> None:
        is_summed = bool(sizes) and not is_capturing(sizes[0]) and bool(_stacked(sizes).any())
        may_be = passes.is_hidden and passes.count > 1 and passes.layer != ""
        if may_be and self.written is not None:  # was the latest pass's `.grad` left alone?
            may_be = self.written != self._gradient_versions()
        if may_be and len(self.factors) == 2:  # a GradScaler changes its factor when it skips
            may_be = bool(self.factors[0] == self.factors[1])
        if is_summed or may_be:
            raise RuntimeError(
                f"{self.summed_layer if is_summed else passes.layer}: this step adds up the "
                "gradients of several backward passes, and sidegrad cannot see what you divide "
                "the loss by. Call net(..., local_scale=1 / batches) in each, or with a GradScaler "
                "net(..., local_scale=(scaler, 1 / batches)). If you do not divide, write 1.0 for "
                f"1 / batches. {OTHER_WAY} With transformers, use "
                "sidegrad.integrations.transformers.Trainer."
            )

    def _note_written(self) -> None:
        if not self.is_sharded():
            self.written = self._gradient_versions()

    def _gradient_versions(self) -> list[tuple[int, int]]:
        grads = [p.grad for part in self.parameters() for p in part if p.grad is not None]
        return [(id(grad), private.version(grad)) for grad in grads]

    def _trained(self) -> list[Tensor]:
        found = [p for part in self.parameters() for p in part]
        return [p for p in found if p.requires_grad and not has_no_size(p)]

    def _note_weights(self) -> None:
        if not self.is_sharded():
            self.weights = versions(trained := self._trained()), _stacked(private.sizes(trained))

    def _have_weights_changed(self) -> bool:
        """A write to `.data` does not change the version, so compare the values too."""
        (before, sizes), trained = self.weights, self._trained()
        if not trained or versions(trained) != before:
            return True
        is_readable = not (sizes.is_meta or is_capturing(sizes))
        return is_readable and not torch.equal(_stacked(private.sizes(trained)), sizes)


def loop_of_net(net: Any) -> Loop:
    model, objectives, feedback, whole = net.model, net.objectives, net.feedback, weakref.ref(net)

    def parameters() -> list[list[Tensor]]:
        return [private.contents(model)[1], private.contents(objectives, feedback)[1]]

    return Loop(
        parameters, HeadCheck(model, objectives), lambda: private.holds_fsdp_unit(whole() or model)
    )


def loops_of_weights(*weights: Tensor | None) -> list[Loop]:
    """For a layer that is a function: a loop for the first parameter that its weights come from."""
    roots = [graph.edge_of(w)[0] for w in weights if w is not None and w.requires_grad]
    leaves = graph.leaves_among(graph.walk(roots))[:1]
    return [optimizers.listener_of(leaf, partial(_loop_of, weakref.ref(leaf))) for leaf in leaves]


def _loop_of(leaf: weakref.ref[Tensor]) -> Loop:
    return Loop(lambda: [[found] if (found := leaf()) is not None else [], []])


def _role_of_pass(trained: list[Tensor]) -> tuple[bool, bool]:
    """Whether the running pass computes a gradient for `trained`, and whether it is
    `autograd.grad`.
    """
    if private.is_plain_backward():
        return bool(trained), False
    with torch.inference_mode(False):  # a compiled backward calls this below autograd
        for parameter in (p for p in trained if not has_no_size(p)):
            if (will := private.will_accumulate(get_gradient_edge(parameter).node)) is not False:
                return True, will is None
    return False, False


def _stacked(sizes: list[Tensor]) -> Tensor:
    return torch.stack([size.to(sizes[0]).nan_to_num(1) for size in sizes])


def _leak(report: BackwardReport, when: str) -> RuntimeError:
    return RuntimeError(
        f"The local gradient of {report.leaking} would pass through an input of the net that "
        f"requires grad, {when or 'in eval mode'}. For an attack, or for the generator's step in "
        "a GAN, call net(..., local_scale=0) to turn it off. To send it, call "
        f"net(..., local_scale=1.0). {OTHER_WAY}"
    )
