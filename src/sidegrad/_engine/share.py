"""The one place where `g` and `h` meet on every route: a weight that is a share of `g`."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sidegrad import _checks
from sidegrad._engine.scale import Factor, checked_factor, snapshot
from sidegrad._torch import private, trees
from sidegrad._torch.extra_passes import in_second_pass
from sidegrad._torch.precision import at_least_float32, autocast_off
from sidegrad._torch.tracing import pass_tag

_NOISE = 1e-5  # of |u|: a smaller remainder is rounding, and must not be scaled up
_FIXED = "Give this layer a number as its weight."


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


class Balance(NamedTuple):
    """How the task's gradient and a layer's unweighted local one compare, before any projection."""

    task_norm: Tensor
    local_norm: Tensor
    cosine: Tensor


def balance_of(values: Sequence[Tensor], factor: Factor) -> Balance:
    """From what a joint has written. Injection had multiplied u by `factor`."""
    task_norm, norm, cosine = (value.clone() for value in values)
    if isinstance(factor, Tensor):
        return Balance(task_norm, norm / factor.to(norm).abs(), cosine)
    return Balance(task_norm, norm / abs(factor or 1), cosine)


def join(run: Any) -> tuple[Any, Tensor, Any]:
    """Send a run's output and its copy through one node, whose backward sets `h` from `g`.

    Returns what takes the place of each, and the joint.
    """
    site, share, picked, local = run.site, run.share, run.picked, run.local
    if private.transforms_active():
        raise RuntimeError(f"{site.label}: a Share does not support torch.func. {_FIXED}")
    if not picked.requires_grad:
        return run.output, local, None
    outputs, given = trees.tensors(run.output), trees.tensors((run.args, run.kwargs))
    if torch.compiler.is_dynamo_compiling():
        fraction = site.balance.new_ones(()) * share.fraction
        inputs = (share.conflict, fraction, site.balance, picked, local, outputs, given)
        joined = _join_in_graph(*inputs)
        for before, after in zip((*outputs, local), joined, strict=True) if run.tracks else ():
            pass_tag(before, after)
        return trees.replaced(run.output, outputs, joined[:-1]), joined[-1], _Compiled(site.balance)
    whole = _holder(outputs, picked, site.label)
    joint = _Joint(site.label, share.conflict, snapshot(share.fraction), whole, picked, [])
    alias, local = _join(joint, whole, local)
    joint.held = (lambda: whole) if _is_among(whole, given) else weakref.ref(whole)
    joint.version = private.version(whole)
    return trees.replaced(run.output, [whole], [alias]), local, joint


def refuse_changed(joints: Sequence[tuple[str, Any]]) -> None:
    for layer, joint in joints:
        if joint.held is None:
            continue
        tensor, joint.held = joint.held(), None
        if tensor is not None and private.version(tensor) != joint.version:
            raise RuntimeError(
                f"{layer} has a Share, and its output was changed in place while it is also "
                "the layer's input, or is kept elsewhere. Those other uses would get a wrong "
                "gradient. Select the module around it, or make that op out of place."
            )


@torch.compiler.allow_in_graph
def _join_in_graph(
    conflict: str,
    fraction: Tensor,
    balance: Tensor,
    picked: Tensor,
    local: Tensor,
    outputs: list[Tensor],
    given: list[Tensor],
) -> list[Tensor]:
    """torch traces this by running it, and its backward too. An error here breaks the graph."""
    whole = _holder(outputs, picked, "A layer")
    if _is_among(whole, given):
        raise TypeError("A Share on an output that is also the input needs fullgraph=False.")
    joint = _Joint("A layer", conflict, fraction, whole, picked, balance)
    alias, local = _Join.apply(joint, whole, local)
    alias = alias.clone()  # the compiler would rebuild an alias without its node
    return [*(alias if tensor is whole else tensor for tensor in outputs), local.clone()]


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(private.base(tensor) is private.base(other) for other in others)


def _holder(found: list[Tensor], picked: Tensor, layer: str) -> Tensor:
    """The tensor of the output that the picked one is, or is a view of."""
    if any(tensor is picked for tensor in found):
        return picked
    views = [t for t in found if private.base(t) is private.base(picked) and 0 not in t.stride()]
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


class _Compiled:
    """Stands for a joint that lives in a compiled graph."""

    held = None

    def __init__(self, balance: Tensor | None) -> None:
        self.balance = balance


class _Joint:
    """`balance` receives the three values of a `Balance`. A compiled graph needs a tensor."""

    held: Callable[[], Tensor | None] | None = None  # the output, until the step has checked it
    version = 0

    def __init__(
        self, layer: str, conflict: str, fraction: Factor, whole: Tensor, part: Tensor, balance: Any
    ) -> None:
        self.layer, self.conflict, self.fraction, self.balance = layer, conflict, fraction, balance
        self.view = None if whole is part else _View(whole, part)

    def write(self, *values: Tensor) -> None:
        if isinstance(self.balance, list):
            self.balance[:] = values
        elif vars(self.balance).get("written_in") != private.backward_id():  # by a later run
            vars(self.balance)["written_in"] = private.backward_id()
            self.balance.copy_(torch.stack(values))

    def mix(self, g: Tensor, u: Tensor) -> Tensor:
        g = g if self.view is None else self.view(g)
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


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joint: _Joint, output: Tensor, local: Tensor) -> tuple[Tensor, Tensor]:
        ctx.joint, ctx.main_inputs = joint, 1
        ctx.set_materialize_grads(False)
        return output.detach(), local.detach()

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, u: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, g, None if u is None or in_second_pass() else _mixed(ctx.joint, g, u)


def _mixed(joint: _Joint, g: Tensor | None, u: Tensor) -> Tensor | None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"{joint.layer}: a Share does not support create_graph=True. {_FIXED}")
    if g is None:
        raise RuntimeError(
            f"{joint.layer} has a Share of the task's gradient, but this backward brings it none. "
            f"Send the task's loss and the local one into one backward. With no task loss: {_FIXED}"
        )
    with autocast_off(u):
        return joint.mix(g, u)


_join = private.quick_apply(_Join)
