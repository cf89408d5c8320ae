"""Without a number in `local_scale`, an optimizer step may use one injected backward.

sidegrad cannot see what the task's loss is multiplied by. Nothing here waits for the device while
backward passes and steps alternate.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from sidegrad._loop.report import BackwardReport
from sidegrad._loop.weights import WeightsThen, stacked
from sidegrad._text import OTHER_WAY
from sidegrad._torch import graph, private
from sidegrad._torch.capture import is_capturing
from sidegrad._torch.sizing import has_no_size

# Gives the model's parameters, and those of the heads and the feedback rules.
Parameters = Callable[[], tuple[Sequence[Tensor], Sequence[Tensor]]]


@dataclass
class Passes:
    """The backward passes since the weights last changed."""

    count: int = 0
    layer: str = ""  # of one that had no number in its `local_scale`
    is_hidden: bool = False  # whether one left its result elsewhere than in `.grad`


class Accumulation:
    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        self.latest = self.earlier = BackwardReport()  # of the latest two passes
        self.factors: list[float | Tensor] = []  # those of both, if a GradScaler alone gave them
        self.stepped: set[int] = set()  # the parameters that have stepped since the latest pass
        self.fresh: set[int] = set()  # and those that stepped before it
        # Not zero where `.grad` is a sum over several passes, one of them with no number.
        self.summed: dict[int, Tensor] = {}
        self.summed_layer = ""
        self.by_optimizer, self.by_hand = Passes(), Passes()
        self.weights: WeightsThen | None = None  # while a step by hand would matter
        self.written: list[tuple[int, int]] | None = None  # what the latest pass left in `.grad`

    def before_call(self) -> None:
        """Notice a step that no `Optimizer` took. It may have left some parameters out."""
        if self.weights is not None and (changed := self.weights.changed()):
            passes, self.by_hand, self.weights = self.by_hand, Passes(), None
            if passes.count > 1:
                self._refuse(passes, [size for key, size in self.summed.items() if key in changed])

    def begin_pass(self, is_grad: bool, is_sharded: bool) -> None:
        """`is_grad` says that the pass is `autograd.grad`, which writes no `.grad`."""
        if self.by_optimizer.is_hidden and not (is_grad or is_sharded):  # after DDP's own callback
            private.after_backward(partial(private.after_backward, self._note_written))
        self.earlier, self.written = self.latest, None
        self.fresh, self.stepped = self.stepped, set()
        for passes in (self.by_optimizer, self.by_hand):
            passes.count += 1
            passes.is_hidden |= is_grad or is_sharded

    def in_backward(
        self, report: BackwardReport, factor: float | Tensor, is_new: bool, is_sharded: bool
    ) -> None:
        """`is_new` says that this is the first call that the pass has come to."""
        if is_new or (self.latest.has_number and not report.has_number):
            self.latest = report
            self._note_sums(is_new)
        if is_new:
            is_scaler_alone = report.has_scaler and not report.has_number
            self.factors = [*self.factors[-1:], factor] if is_scaler_alone else []
        if not report.has_number:
            self.by_optimizer.layer = self.by_hand.layer = report.layer
        may_be_summed = self.summed or (self.by_hand.is_hidden and self.by_hand.layer)
        if may_be_summed and not is_sharded:  # a backward then sees other tensors than a step does
            trained = [p for p in self._all() if p.requires_grad and not has_no_size(p)]
            self.weights = WeightsThen(trained) if trained else None

    def before_step(self, waiting: list[int], held: set[int]) -> None:
        """`waiting` are the ids of the parameters whose gradient the step is the first to use."""
        passes, self.by_optimizer, self.by_hand = self.by_optimizer, Passes(), Passes()
        if waiting:
            self._refuse(passes, [self.summed[key] for key in waiting if key in self.summed])
        self.stepped |= held
        self.weights = None

    def forget_passes(self) -> None:
        """They have warmed up and captured a CUDA graph, and their results were dropped."""
        self.by_optimizer, self.by_hand, self.weights = Passes(), Passes(), None

    def forget_weights(self) -> None:
        """They are about to be loaded, which is no step."""
        self.weights, self.by_hand = None, Passes()

    def _note_sums(self, is_new: bool) -> None:
        """Look for gradients that an earlier pass has left."""
        before = self.summed
        if is_new:
            self.summed = {}
        unstated = [each.layer for each in (self.latest, self.earlier) if not each.has_number]
        if not before and not (unstated and self.earlier.layer):
            return
        holding = [p for p in self._all() if p.grad is not None]
        if self.fresh.issuperset(map(id, holding)):
            return
        # Only parameters behind the running node are sure not to have this pass's gradient yet.
        behind = set(map(id, graph.leaves_among(graph.walk([private.running_node()]))))
        model, others = ([p for p in part if id(p) in behind] for part in self.parameters())
        left = {id(p): p.grad for p in model or others if id(p) not in self.fresh}
        left = {k: g for k, g in left.items() if g is not None and (unstated or k in before)}
        for key, size in zip(left, private.sizes(list(left.values())), strict=True):
            self.summed[key] = size if unstated else size.minimum(before[key])
        if unstated:
            self.summed_layer = unstated[0]

    def _refuse(self, passes: Passes, sizes: list[Tensor]) -> None:
        is_summed = bool(sizes) and not is_capturing(sizes[0]) and bool(stacked(sizes).any())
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
                f"1 / batches. {OTHER_WAY} For a trainer, see sidegrad.integrations."
            )

    def _all(self) -> list[Tensor]:
        model, others = self.parameters()
        return [*model, *others]

    def _note_written(self) -> None:
        self.written = self._gradient_versions()

    def _gradient_versions(self) -> list[tuple[int, int]]:
        grads = [p.grad for p in self._all() if p.grad is not None]
        return [(id(grad), private.version(grad)) for grad in grads]
