"""Random numbers for objectives, drawn apart from the model's so that its dropout is unchanged."""

import torch
from torch import Tensor, nn


def private_generator(purpose: int) -> torch.Generator:
    """A generator that follows `torch.manual_seed` and draws nothing from the global one."""
    golden = 0x9E3779B97F4A7C15  # spreads purposes far from the seeds that people choose
    return torch.Generator().manual_seed((torch.initial_seed() + golden * purpose) % 2**64)


class Draws(nn.Module):
    """Holds a generator whose state is part of `state_dict`."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = private_generator(purpose=1)

    def get_extra_state(self) -> Tensor:
        return self.generator.get_state()

    def set_extra_state(self, state: Tensor) -> None:
        self.generator.set_state(state.to(self.generator.device, copy=True))
