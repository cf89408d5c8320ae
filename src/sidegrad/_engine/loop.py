"""Watch the user's training loop for what would make the local gradients wrong.

The task's loss may be scaled where injection cannot see it, and no optimizer may step the heads.
Both show in the versions of the parameters, so neither check waits for the device.
"""

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._engine.site import Site
from sidegrad._text import label
from sidegrad._torch import private
from sidegrad._torch.capture import is_capturing
from sidegrad._torch.compiling import COMPILED, traced_or_eager
from sidegrad._torch.sizing import has_no_size

_PASSES_ON = tuple(f"{op}Backward" for op in ("Add", "ToCopy", "Clone", "View", "Squeeze", "_Tie"))
_PATIENCE = 2  # steps of the model
_FIX = (
    "Pass that factor as local_scale, or local_scale=1.0 if it is a part of your task's loss. Or "
    "call the net with return_local_loss=True, and add that loss before it is scaled. With "
    "transformers, use sidegrad.integrations.transformers.Trainer."
)


class ScaleWatch:
    """Refuses a backward whose loss ends in a constant factor, if that may be a scaling.

    The factor alone tells nothing, since `0.5 * mse` has one too. It counts if it is a
    GradScaler's, or if the gradients of an earlier backward are still waiting for their step.
    """

    def __init__(self, parameters: Callable[[], Iterable[Tensor]]) -> None:
        self.parameters = parameters
        self.versions: int | None = None  # at the last backward that had a factor
        self.backward_id: int | None = None
        self.scalers = LiveScalers()

    @traced_or_eager
    def check(self, layer: str, thread: int, has_history: bool = True) -> None:
        """Call this in a backward, before any gradient has arrived. `thread` ran the forward."""
        if self.backward_id == private.backward_id():
            return
        self.backward_id = private.backward_id()
        roots, is_seeded, accumulates = private.backward_call(thread)
        if not (is_seeded or (roots and all(map(_ends_in_a_factor, roots)))):
            self.versions = None
            return
        if not is_seeded and self.scalers.any_in_use():
            raise RuntimeError(
                f"{layer}: the task's loss ends in a factor, and a GradScaler is in use, which "
                "would unscale a local gradient that it has not scaled. Pass local_scale=scaler, "
                "or local_scale=1.0 if it has not scaled this loss."
            )
        trained = [p for p in self.parameters() if p.requires_grad and not has_no_size(p)]
        before, self.versions = self.versions, _versions(trained)
        if accumulates and (before == self.versions or not has_history) and _are_waiting(trained):
            raise RuntimeError(
                f"{layer}: gradients are being accumulated, and the task's loss ends in a factor "
                f"that injection cannot see, so the local gradient would be too large. {_FIX}"
            )


class LiveScalers:
    """The search takes a while, so it is made when one may be new, and ever more rarely."""

    def __init__(self) -> None:
        self.found: weakref.WeakSet[torch.amp.GradScaler] = weakref.WeakSet()
        self.references = self.calls = 0

    def any_in_use(self) -> bool:
        kinds = [torch.amp.GradScaler]
        for kind in kinds:
            kinds += kind.__subclasses__()
        references, self.calls = sum(map(sys.getrefcount, kinds)), self.calls + 1
        if references > self.references or not self.calls & (self.calls - 1):
            self.found.update(each for each in gc.get_referrers(*kinds) if type(each) in kinds)
        self.references = references
        if any(map(private.has_scaled, self.found)):
            gc.collect()  # one that is garbage does not count
        return any(map(private.has_scaled, self.found))


def _ends_in_a_factor(node: Any) -> bool:
    """Whether a loss is something times a constant. What a compiled graph ends in is not known."""
    while node is not None:
        name, live = node.name(), [to for to, _ in node.next_functions if to is not None]
        if name.startswith(("MulBackward", "DivBackward")):
            return len(live) == 1
        if name.startswith("AddBackward") and len(live) == 2 and not _ends_in_a_factor(live.pop()):
            return False
        if not name.startswith(_PASSES_ON):
            return bool(name == COMPILED)
        node = live[0] if live else None
    return False


def _are_waiting(parameters: list[Tensor]) -> bool:
    """A loop that works on `.data` leaves no trace in the versions, so the values decide."""
    grads = [p.grad for p in parameters if p.is_leaf and p.grad is not None]
    return (
        bool(grads)
        and not is_capturing(grads[0])
        and any(bool(g.ne(0).any()) for g in grads if not g.is_sparse)
    )


class HeadWatch:
    """Refuses to go on once the model has taken some steps, and no optimizer holds a head."""

    def __init__(self, model: nn.Module, sites: Sequence[Site]) -> None:
        self.model, self.shared = model, set(map(id, model.parameters()))
        self.sites = [site for site in sites if self._own(site)]
        self.versions, self.steps = 0, 0  # of the model
        self.seen: dict[str, tuple[int, int]] = {}  # a head's version, and the step that had it

    @traced_or_eager
    def check(self) -> None:
        if not self.sites:
            return
        versions = _versions(private.contents(self.model)[1])
        self.versions, self.steps = versions, self.steps + (versions != self.versions)
        self.sites = [site for site in self.sites if not self._is_stepped(site)]

    def _is_stepped(self, site: Site) -> bool:
        own = [parameter for parameter in self._own(site) if parameter.requires_grad]
        if site.weight is None or any(map(has_no_size, own)):
            return False
        version, step = self.seen.setdefault(site.name, (_versions(own), self.steps))
        if version == _versions(own) and self.steps - step < _PATIENCE:
            return False
        if version == _versions(own) and own:
            _refuse_unless_held(site.name, own)
        return True

    def _own(self, site: Site) -> list[Tensor]:
        parameters = site.objective.parameters() if isinstance(site.objective, nn.Module) else ()
        return [parameter for parameter in parameters if id(parameter) not in self.shared]


def _versions(parameters: Iterable[Tensor]) -> int:
    return sum(private.version(p) for p in parameters if not has_no_size(p))


def _refuse_unless_held(name: str, parameters: list[Tensor]) -> None:
    """An optimizer that has not stepped yet may be on a slower schedule."""
    optimizers = [
        each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)
    ]
    groups = [group for each in optimizers for group in getattr(each, "param_groups", ())]
    if not {id(p) for group in groups for p in group["params"]} >= set(map(id, parameters)):
        raise RuntimeError(
            f"The head of {label(name)} gets gradients, but no optimizer steps it. Build yours "
            "from net.parameters(), and not from model.parameters(). To keep a head fixed, call "
            "requires_grad_(False) on it."
        )


class Loop:
    """Both watches of one wrapper. A compiled backward finds them through the tensor `handle`."""

    def __init__(self, net: nn.Module, model: nn.Module, sites: Sequence[Site]) -> None:
        reference = weakref.ref(net)
        self.scale = ScaleWatch(lambda: (reference() or model).parameters())
        self.heads, self.thread = HeadWatch(model, sites), threading.get_ident()
        self.has_heads = bool(self.heads.sites)
        self.follow(next(model.parameters(), None))

    def follow(self, like: Tensor | None) -> None:
        with torch.inference_mode(False):
            self.handle = torch.zeros(1, device=None if like is None else like.device)
        vars(self.handle)["loop"] = weakref.ref(self)


def _check_in_graph(grad: Tensor, start: Tensor, handle: Tensor, layer: str) -> Tensor:
    """`start`, once the watches have had their say. `grad` keeps this out of the forward graph."""
    if (loop := vars(handle)["loop"]()) is not None:
        loop.heads.check()
        if layer:
            loop.scale.check(layer, loop.thread)
    return start.clone()


_check_op = torch.library.custom_op("sidegrad::check_loop", _check_in_graph, mutates_args=())
_check_op.register_fake(lambda grad, start, handle, layer: torch.empty_like(start))


class Delivered(torch.autograd.Function):
    """In a compiled graph: copies of `outputs`, whose backward sends `start` to `loss`, once.

    With no `start`, the one output is the loss. An empty `layer` means that the scale is known.
    """

    @staticmethod
    def forward(ctx: Any, layer: str, handle: Any, start: Any, loss: Any, *outputs: Tensor) -> Any:
        ctx.layer = layer
        ctx.save_for_backward(handle, start)
        return tuple([output.clone() for output in outputs])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        handle, start = ctx.saved_tensors
        if start is None:
            return None, None, None, None, _check_op(grads[0], grads[0], handle, "")
        start = start if handle is None else _check_op(grads[0], start, handle, ctx.layer)
        return None, None, None, start, *grads
