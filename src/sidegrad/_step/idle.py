"""Under DDP, give a gradient of zero to what an objective would train, had it run."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sidegrad._step.step import Stage, Step
from sidegrad._torch import trees


class Idle(Stage):
    """DDP waits for every gradient. Elsewhere they stay None, or weight decay would move them."""

    def __init__(self, parameters: Callable[[Step], list[Tensor]]) -> None:
        self.parameters = parameters

    def finish(self, step: Step, output: Any) -> Any:
        if found := trees.distinct([p for p in self.parameters(step) if p.requires_grad]):
            zeros = [p[None][:0].sum().real.to(found[0].device, torch.float32) for p in found]
            step.losses.append(torch.stack(zeros).sum())
        return output
