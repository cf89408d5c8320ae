"""Refuse a teacher that would silently compute something else than the model does."""

from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.swa_utils import AveragedModel

from sidegrad._torch.modules import around
from sidegrad._torch.private import is_batch_norm

_RESIZER = "torchvision.models.detection.transform", "GeneralizedRCNNTransform"
_ROI_HEADS = "torchvision.models.detection.roi_heads", "RoIHeads"


def refuse_other_sizes(user: str, model: nn.Module, teacher: nn.Module) -> None:
    """torchvision's detectors resize their own input, in training to a size that they draw."""
    for name, ours in _resizers(model):
        for _, theirs in _resizers(teacher):
            sizes = [(set(t.min_size), t.max_size, t.fixed_size) for t in (ours, theirs)]
            if sizes[0] != sizes[1] or (len(set(ours.min_size)) > 1 and not ours.fixed_size):
                raise ValueError(
                    f"The teacher of {user} would resize each image differently from the model. "
                    'Give its backbone the model\'s images: Teacher(teacher.backbone, "fpn", '
                    f'inputs=Layer("{name}", pick=lambda output: output[0].tensors)).'
                )


def refuse_own_boxes(user: str, teacher: nn.Module, layer: str) -> None:
    """Row k of a detector's RoI head is about its box k, and each detector proposes its own."""
    for name in [*around(layer), layer]:
        if name and _is_a(teacher.get_submodule(name), _ROI_HEADS):
            raise ValueError(
                f"The teacher of {user} proposes its own boxes, so its rows would be about other "
                "boxes than the model's. Give its head the features of the model's boxes: "
                f'Teacher(teacher.{name}.box_head, "", inputs=Layer("{name}.box_roi_pool")).'
            )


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


def _resizers(model: nn.Module) -> list[tuple[str, Any]]:
    return [(name, module) for name, module in model.named_modules() if _is_a(module, _RESIZER)]


def _is_a(module: nn.Module, origin: tuple[str, str]) -> bool:
    return any((kind.__module__, kind.__name__) == origin for kind in type(module).__mro__)


def _is_readable(tensor: Any) -> bool:
    return type(tensor) in (torch.Tensor, nn.Parameter) and not (is_lazy(tensor) or tensor.is_meta)
