"""Notice a trainer that divides the task's loss, where injection cannot see it."""

import inspect
import warnings
from typing import Any


def warn_of_accumulation() -> None:
    """Both transformers and Lightning call the net from a method named `training_step`."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "training_step":
            owner: Any = getattr(frame.f_locals.get("self"), "__dict__", {})
            steps = getattr(owner.get("args"), "gradient_accumulation_steps", None)
            fix = "Use sidegrad.integrations.transformers.Trainer."
            if steps is None:
                steps = getattr(owner.get("_trainer"), "accumulate_grad_batches", None)
                fix = "Pass local_scale=1 / accumulate_grad_batches, or return_local_loss=True."
            if isinstance(steps, int) and steps > 1:
                warnings.warn(
                    f"This trainer accumulates {steps} batches and scales the task's loss down, "
                    f"so injected gradients are {steps} times too large. {fix}",
                    stacklevel=2,
                )
                return
        frame = frame.f_back
