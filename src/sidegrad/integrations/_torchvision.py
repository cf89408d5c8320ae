"""Refuse a detector of torchvision as a teacher that would see other images or boxes."""

from typing import Any

from torch import nn

from sidegrad._torch.modules import around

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


def _resizers(model: nn.Module) -> list[tuple[str, Any]]:
    return [(name, module) for name, module in model.named_modules() if _is_a(module, _RESIZER)]


def _is_a(module: nn.Module, origin: tuple[str, str]) -> bool:
    return any((kind.__module__, kind.__name__) == origin for kind in type(module).__mro__)
