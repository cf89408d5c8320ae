"""Refuse a teacher that would silently compute something else than the model does."""

from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import AveragedModel

from sidegrad._torch.private import is_batch_norm


def refuse_untrained_norms(user: str, model: nn.Module, teacher: nn.Module) -> None:
    """A momentum encoder whose parameters alone are averaged has no statistics for eval mode."""
    if isinstance(teacher, AveragedModel):  # it takes the model's buffers with each update
        return
    own = set(model.modules())
    norms: list[Any] = [m for m in teacher.modules() if is_batch_norm(m) and m not in own]
    norms = [m for m in norms if m.training and _is_readable(m.running_mean)]
    if not norms or any(m.num_batches_tracked or m.running_mean.any() for m in norms):
        return
    theirs = [p for p in teacher.parameters() if _is_readable(p)]
    first = next((p for p in theirs if p.ndim > 1), None)
    is_copy = first is not None and any(
        _is_readable(p) and p.shape == first.shape and torch.equal(p.to(first), first)
        for p in model.parameters()
    )
    if is_copy or not any(p.requires_grad for p in theirs):
        raise ValueError(
            f"The teacher of {user} has BatchNorm layers that have seen no batch, and a teacher "
            "runs in eval mode, where they never will. For a momentum encoder, pass "
            "Teacher(..., training=True). If you set their statistics yourself, pass "
            "training=False."
        )


def _is_readable(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and not (is_lazy(tensor) or tensor.is_meta)
