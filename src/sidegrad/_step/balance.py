"""The one place where `g` and `h` meet on every route: a weight that is a share of `g`."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._routes.site import Run
from sidegrad._step.log import Log, Slot
from sidegrad._step.step import Stage, Step
from sidegrad._step.term import Term
from sidegrad._torch import private, trees
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.extra_passes import in_second_pass
from sidegrad._torch.precision import at_least_float32, autocast_off

_NOISE = 1e-5  # of |u|: a smaller remainder is rounding, and must not be scaled up
_FIXED = "Give this layer a number as its weight."
_IS_EAGER = "A Share runs outside compiled graphs. Use fullgraph=False."


@dataclass(frozen=True)
class Share:
    """A weight that makes `h` a fixed fraction of `g`, whatever the loss's scale.

        h = fraction * |g| * u / |u|

    u is the objective's unweighted gradient at the layer's output, and g is all else that arrives
    there. Where <g, u> < 0, `conflict="project"` first removes from u its part along g, and
    `"drop"` makes h zero. The objective's own parameters receive the gradient of weight 1.

    >>> import sidegrad as sg
    >>> layer = torch.nn.Linear(1, 1)
    >>> sg.attach(layer, lambda y, _: 1e6 * y.sum(), weight=Share(0.5))(torch.ones(1)).backward()
    >>> layer.bias.grad
    tensor([1.5000])
    """

    fraction: float
    _: KW_ONLY
    conflict: Literal["keep", "project", "drop"] = "keep"

    def __post_init__(self) -> None:
        object.__setattr__(self, "fraction", _checks.finite(self.fraction, "A share's fraction"))
        if self.fraction < 0:
            raise ValueError(f"A share's fraction must not be negative, found {self.fraction}.")
        _checks.one_of(self.conflict, ("keep", "project", "drop"), "conflict")


class Balance(NamedTuple):
    """How the task's gradient and a layer's unweighted local one compare, before any projection."""

    task_norm: Tensor
    local_norm: Tensor
    cosine: Tensor


class Shares(Stage):
    """Sends the output and its copy through one node, whose backward sets `h` from `g`."""

    def __init__(self, shares: Mapping[str, Share]) -> None:
        self.shares = shares
        self.aliased: list[tuple[str, Callable[[], Tensor | None], int]] = []

    def needs_eager(self, name: str) -> str | None:
        return _IS_EAGER if name in self.shares else None

    def after(self, step: Step, run: Run, term: Term | None) -> None:
        if term is None or term.local is None or term.name not in self.shares:
            return
        if private.transforms_active():
            raise RuntimeError(f"{term.label}: a Share cannot serve torch.func. {_FIXED}")
        if not run.picked.requires_grad:
            return
        whole = _holder(run, term.label)
        view = None if whole is run.picked else _View(whole, run.picked)
        term.joint = _Joint(term.label, self.shares[term.name], step.scope.log, term.slot, view)
        alias, term.local = _join(term.joint, whole, term.local)
        run.output = trees.replaced(run.output, [whole], [alias])
        given = [private.base(tensor) for tensor in trees.tensors((run.args, run.kwargs))]
        is_given = any(private.base(whole) is tensor for tensor in given)
        held = (lambda: whole) if is_given else weakref.ref(whole)
        self.aliased.append((term.label, held, private.version(whole)))

    @uncompiled(_IS_EAGER)
    def finish(self, step: Step, output: Any) -> Any:
        for layer, held, version in self.aliased:
            if (tensor := held()) is not None and private.version(tensor) != version:
                raise RuntimeError(
                    f"{layer} has a Share, and its output was changed in place while it is also "
                    "the layer's input, or is kept elsewhere. Those other uses would get a wrong "
                    "gradient. Select the module around it, or make that op out of place."
                )
        return output


def _holder(run: Run, layer: str) -> Tensor:
    """The tensor of the output that the picked one is, or is a view of."""
    found, picked = trees.tensors(run.output), run.picked
    views = [t for t in found if private.base(t) is private.base(picked) and 0 not in t.stride()]
    if any(tensor is picked for tensor in found):
        return picked
    if len(views) != 1 or views[0].numel() != private.base(picked).numel():
        raise TypeError(
            f"{layer} has a Share, but its pick gives no single tensor of the output, nor a view "
            "of one, so no task's gradient arrives there. Compute the rest in the objective."
        )
    return views[0]


class _View:
    """Takes from a gradient for `whole` the part that `part` views."""

    def __init__(self, whole: Tensor, part: Tensor) -> None:
        self.strides = whole.stride()
        self.part = part.shape, part.stride(), part.storage_offset() - whole.storage_offset()

    def __call__(self, grad: Tensor) -> Tensor:
        return grad.new_empty_strided(grad.shape, self.strides).copy_(grad).as_strided(*self.part)


@dataclass
class _Joint:
    layer: str
    share: Share
    log: Log
    slot: Slot
    view: _View | None
    factor: float | Tensor = 1.0  # what injection has multiplied u by

    def mix(self, g: Tensor | None, u: Tensor) -> Tensor | None:
        if g is not None and self.view is not None:
            g = self.view(g)
        order = sorted(range(u.ndim), key=u.stride, reverse=True)  # as it lies in memory
        task, local = (_flat(torch.zeros_like(u) if t is None else t, order) for t in (g, u))
        if isinstance(self.factor, Tensor):
            local = local / self.factor.to(local.device)
        elif self.factor not in (0, 1):
            local = local / self.factor
        product, task_norm, norm = task @ local, (task @ task).sqrt(), (local @ local).sqrt()
        lengths = task_norm * norm
        cosine = (product / lengths).where(lengths != 0, 0)
        self.log.write(self.slot, Balance(task_norm, norm, cosine))
        if g is None:
            return None
        alive = lengths != 0
        if self.share.conflict == "project":
            along = (product / task_norm.square()).where(product < 0, 0)
            local, whole = local.addcmul(task, along, value=-1), norm
            norm = (local @ local).sqrt()
            alive &= ~(norm < _NOISE * whole)
        elif self.share.conflict == "drop":
            alive &= ~(product < 0)
        h = local * (self.share.fraction * task_norm / norm).where(alive, 0)
        h = torch.view_as_complex(h.view(-1, 2)) if u.is_complex() else h
        back = sorted(range(u.ndim), key=order.__getitem__)
        return h.view([u.shape[axis] for axis in order]).permute(back).to(u.dtype)


def _flat(grad: Tensor, order: list[int]) -> Tensor:
    flat = at_least_float32(grad).permute(order).contiguous().view(-1)
    return torch.view_as_real(flat.resolve_conj()).view(-1) if flat.is_complex() else flat


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joint: _Joint, output: Tensor, local: Tensor) -> tuple[Tensor, Tensor]:
        ctx.joint, ctx.main_inputs = joint, 1
        ctx.set_materialize_grads(False)
        return output.detach(), local.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, u: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, g, None if u is None or in_second_pass() else _mixed(ctx.joint, g, u)


@uncompiled(_IS_EAGER)
def _mixed(joint: _Joint, g: Tensor | None, u: Tensor) -> Tensor | None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"{joint.layer}: a Share cannot serve create_graph=True. {_FIXED}")
    with autocast_off(u):
        return joint.mix(g, u)


_join = private.quick_apply(_Join)
