"""`Share`: a weight that is computed from `g`. A joint is the autograd node that does so."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._engine.call import Call
from sidegrad._engine.scale import Factor, checked_factor, snapshot
from sidegrad._reach.packing import flattened, has_channels_last
from sidegrad._torch import private, trees
from sidegrad._torch.extra_passes import in_second_pass
from sidegrad._torch.precision import at_least_float32, autocast_off

_NOISE = 1e-5  # of |u|: a smaller remainder is rounding, and must not be scaled up
_FIXED = "Pass a Python float as this layer's weight, as in weight=0.1."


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

    fraction: float | Tensor
    _: KW_ONLY
    conflict: Literal["keep", "project", "drop"] = "keep"

    def __post_init__(self) -> None:
        object.__setattr__(self, "fraction", checked_factor(self.fraction, "A share's fraction"))
        if not isinstance(self.fraction, Tensor) and self.fraction < 0:
            raise ValueError(f"A share's fraction must not be negative, found {self.fraction}.")
        _checks.one_of(self.conflict, ("keep", "project", "drop"), "conflict")


Weight = float | Tensor | Share


class Balance(NamedTuple):
    """How the task's gradient and a layer's unweighted local one compare, before any projection."""

    task_norm: Tensor
    local_norm: Tensor
    cosine: Tensor


def balance_of(values: Sequence[Tensor] | Tensor, factor: Factor) -> Balance:
    """From what a joint has written. Injection had multiplied u by `factor`."""
    task_norm, norm, cosine = (value.clone() for value in values)
    if isinstance(factor, Tensor):
        return Balance(task_norm, norm / factor.to(norm).abs(), cosine)
    return Balance(task_norm, norm / abs(factor or 1), cosine)


def join(run: Any, share: Share, call: Call) -> tuple[Any, Tensor, Any]:
    """Send a run's output and its copy through one node, whose backward sets `h` from `g`.

    Returns what takes the place of each, and the joint.
    """
    site, local = run.site, run.local
    if private.transforms_active():
        raise RuntimeError(f"{site.label}: a Share does not support torch.func. {_FIXED}")
    if not run.picked.requires_grad:
        return run.output, local, None
    return joined(run, share, local, call)


def joined(run: Any, share: Share, local: Tensor, call: Call) -> tuple[Any, Tensor, Any]:
    site, is_packed = run.site, run.unpack is not None
    outputs, given = trees.tensors(run.output), trees.tensors((run.args, run.kwargs))
    parts = Parts(outputs, run.sources, is_packed, site.label)
    wholes = parts.holders(outputs)
    joint = Joint(site.label, share.conflict, snapshot(share.fraction), parts, [])
    if call.view is not None:
        joint.advice = f"View {call.view} has no task loss: the task's loss must use every view."
    *aliases, local = _join(joint, *wholes, local)
    joint.held = [
        (partial(lambda t: t, t) if is_among(t, given) else weakref.ref(t), private.version(t))
        for t in wholes
    ]
    return trees.replaced(run.output, wholes, aliases), local, joint


def refuse_changed(joints: Sequence[tuple[str, Any]]) -> None:
    for layer, joint in joints:
        while joint.held:
            held, version = joint.held.pop()
            if (tensor := held()) is not None and private.version(tensor) != version:
                raise RuntimeError(
                    f"{layer} has a Share, and its output was changed in place while it is also "
                    "the layer's input, or is kept elsewhere. Those other uses would get a wrong "
                    "gradient. Select its parent module, or pass inplace=False to the layer after "
                    "it."
                )


def is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(private.base(tensor) is private.base(other) for other in others)


def _holder(found: list[Tensor], picked: Tensor, layer: str) -> Tensor:
    """The tensor of the output that the picked one is, or is a view of."""
    if any(tensor is picked for tensor in found):
        return picked
    views = [t for t in found if private.base(t) is private.base(picked) and 0 not in t.stride()]
    if len(views) != 1 or views[0].numel() != private.base(picked).numel():
        raise TypeError(
            f"{layer} has a Share, but its pick computes a new tensor, which the task's gradient "
            "does not reach. Let pick only select or view the output, and do the computation in "
            "the objective."
        )
    return views[0]


class _View:
    """Takes from a gradient for `whole` the part that `part` views."""

    def __init__(self, whole: Tensor, part: Tensor) -> None:
        self.strides = whole.stride()
        self.part = part.shape, part.stride(), part.storage_offset() - whole.storage_offset()

    def __call__(self, grad: Tensor) -> Tensor:
        return grad.new_empty_strided(grad.shape, self.strides).copy_(grad).as_strided(*self.part)


class Parts:
    """Where the picked tensors lie in a module's `outputs`. It holds none of them."""

    def __init__(
        self, outputs: list[Tensor], picked: list[Tensor], is_packed: bool, layer: str
    ) -> None:
        wholes = [_holder(outputs, part, layer) for part in picked]
        places = [next(i for i, t in enumerate(outputs) if t is whole) for whole in wholes]
        self.places = list(dict.fromkeys(places))
        self.slots = [self.places.index(place) for place in places]
        self.views = [
            None if w is part else _View(w, part) for w, part in zip(wholes, picked, strict=True)
        ]
        self.shapes = [part.shape for part in picked]
        self.are_last = list(map(has_channels_last, picked)) if is_packed else None

    def holders(self, outputs: list[Tensor]) -> list[Tensor]:
        return [outputs[place] for place in self.places]

    def gradient(self, grads: Sequence[Tensor | None], like: Tensor) -> Tensor:
        """From those of the holders, `g` in the form of the objective's input."""
        found = [
            like.new_zeros(shape) if (g := grads[slot]) is None else g if view is None else view(g)
            for slot, view, shape in zip(self.slots, self.views, self.shapes, strict=True)
        ]
        return found[0] if self.are_last is None else flattened(found, self.are_last)


class Joint:
    """`balance` receives the three values of a `Balance`. A compiled graph needs a tensor."""

    advice = "Use one backward for both losses: (loss + local_loss).backward()."

    def __init__(
        self,
        layer: str,
        conflict: str,
        fraction: Factor,
        parts: Parts,
        balance: list[Tensor] | Tensor,
    ) -> None:
        self.layer, self.conflict, self.fraction, self.balance = layer, conflict, fraction, balance
        self.parts = parts
        # The outputs and their versions, until the step has checked them.
        self.held: list[tuple[Callable[[], Tensor | None], int]] = []

    def write(self, *values: Tensor) -> None:
        if isinstance(self.balance, list):
            self.balance[:] = values
        elif vars(self.balance).get("written_in") != private.backward_id():  # by a later run
            vars(self.balance)["written_in"] = private.backward_id()
            self.balance.copy_(torch.stack(values))

    def mix(self, g: Tensor, u: Tensor) -> Tensor:
        order = list(u.dim_order())  # as it lies in memory
        task, local = (_flat(t, order) for t in (g, u))
        product, task_norm, norm = task @ local, (task @ task).sqrt(), (local @ local).sqrt()
        lengths = task_norm * norm
        cosine = (product / lengths).where(lengths != 0, 0)
        self.write(task_norm, norm, cosine)
        alive = lengths != 0
        if self.conflict == "project":
            along = (product / task_norm.square()).where(product < 0, 0)
            local, whole = local.addcmul(task, along, value=-1), norm
            norm = (local @ local).sqrt()
            alive &= ~(norm < _NOISE * whole)
        elif self.conflict == "drop":
            alive &= ~(product < 0)
        h = local * (self.fraction * task_norm / norm).where(alive, 0)
        h = torch.view_as_complex(h.view(-1, 2)) if u.is_complex() else h
        back = sorted(range(u.ndim), key=order.__getitem__)
        return h.view([u.shape[axis] for axis in order]).permute(back).to(u.dtype)


def _flat(grad: Tensor, order: list[int]) -> Tensor:
    flat = at_least_float32(grad).permute(order).contiguous().view(-1)
    return torch.view_as_real(flat.resolve_conj()).view(-1) if flat.is_complex() else flat


class Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joint: Joint, *outputs_and_local: Tensor) -> tuple[Tensor, ...]:
        ctx.joint, ctx.main_inputs = joint, len(outputs_and_local) - 1
        ctx.set_materialize_grads(False)
        return tuple(map(Tensor.detach, outputs_and_local))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        *g, u = grads
        return None, *g, None if u is None or in_second_pass() else _mixed(ctx.joint, g, u)


def _mixed(joint: Joint, g: list[Tensor | None], u: Tensor) -> Tensor | None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"{joint.layer}: a Share does not support create_graph=True. {_FIXED}")
    if all(grad is None for grad in g):
        raise RuntimeError(
            f"{joint.layer} has a Share of the task's gradient, but the task's gradient does not "
            f"reach it in this backward. {joint.advice} With no task loss: {_FIXED}"
        )
    with autocast_off(u):
        return joint.mix(joint.parts.gradient(g, u), u)


_join = private.quick_apply(Join)
