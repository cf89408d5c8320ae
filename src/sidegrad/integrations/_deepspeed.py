"""DeepSpeed scales the loss and clears `.grad` by itself, so the loop's checks see neither."""

import sys
from types import FrameType

from torch import nn

from sidegrad._text import OTHER_WAY
from sidegrad._torch.private import forward_pre_hooks

_ENGINE = "deepspeed.runtime.engine"


def refuse_deepspeed(net: nn.Module | None, layer: str) -> None:
    """Its engine has a hook on the module that it holds, and calls whatever lies within that."""
    if (engine := sys.modules.get(_ENGINE)) is None:
        return
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not vars(engine):
        frame = frame.f_back
    hooks = [] if net is None else forward_pre_hooks(net)
    if frame is not None or any(getattr(hook, "__module__", None) == _ENGINE for hook in hooks):
        raise RuntimeError(
            f"{layer}: DeepSpeed multiplies the loss by factors that sidegrad cannot see. Pass "
            "local_scale=1 / engine.gradient_accumulation_steps(), and in float16 multiply that by "
            f"engine.optimizer.loss_scale. {OTHER_WAY}"
        )


def refuse_zero_3(attribute: str) -> None:
    """It gives this attribute to every module."""
    if attribute == "pre_bwd_fn":
        raise RuntimeError(
            "sidegrad does not support DeepSpeed's ZeRO-3, which frees a layer's parameters before "
            "its local gradient is taken. Use ZeRO-2 with a number as local_scale, or FSDP."
        )
