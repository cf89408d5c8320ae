"""Random numbers drawn apart from the model's, so that its dropout masks are unchanged."""

import torch
from torch import Tensor, nn

from sidegrad._torch.capture import refuse_capture


def private_generator(purpose: int, seed: int | None = None) -> torch.Generator:
    """A generator that draws nothing from the global one. `seed` defaults to torch's."""
    golden = 0x9E3779B97F4A7C15  # spreads purposes far from the seeds that people choose
    seed = torch.initial_seed() if seed is None else seed
    return torch.Generator().manual_seed((seed + golden * purpose) % 2**64)


def generator_on(beside: Tensor, generator: torch.Generator) -> torch.Generator | None:
    """A generator for one draw on a device. The CPU `generator` seeds it, and keeps the state."""
    device = beside.device
    if device.type == "cpu" or generator.device.type != "cpu":
        return generator
    fix = "Do not capture a step that uses sampled_anchors, PatchInfoNCE or MaskedGeneration."
    refuse_capture(beside, "The objective draws a seed on the CPU", fix)
    seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
    return None if device.type == "meta" else torch.Generator(device).manual_seed(seed)


def uniform(shape: tuple[int, ...], bound: float, generator: torch.Generator) -> Tensor:
    """Values within +-`bound`. They are drawn on the host, so a seed gives one result anywhere."""
    return (2 * torch.rand(shape, generator=generator, device=generator.device) - 1) * bound


def xavier_scale(shape: tuple[int, ...]) -> float:
    """sqrt(2 / (fan_in + fan_out)) for a weight of this shape."""
    fans = (shape[0] + shape[1]) * torch.Size(shape[2:]).numel()
    return float((2 / max(fans, 1)) ** 0.5)


def xavier_uniform(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return uniform(shape, 3**0.5 * xavier_scale(shape), generator)


class StoredGenerator(nn.Module):
    """Holds a generator whose state is part of `state_dict`."""

    def __init__(self) -> None:
        super().__init__()
        self.generator = private_generator(purpose=1)

    def get_extra_state(self) -> Tensor:
        return self.generator.get_state()

    def set_extra_state(self, state: Tensor) -> None:
        self.generator.set_state(state.to(self.generator.device, copy=True))
