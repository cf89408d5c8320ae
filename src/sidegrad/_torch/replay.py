"""Run a module again as it ran before, and leave no trace."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy


class RandomState:
    """The state of the host's generator and of those of `devices`."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.host = torch.get_rng_state()
        self.others = {
            device: _module_of(device).get_rng_state(device)
            for device in devices
            if device.type not in ("cpu", "meta")
        }

    def restore(self) -> None:
        torch.set_rng_state(self.host)
        for device, state in self.others.items():
            _module_of(device).set_rng_state(state, device)


class ForwardState:
    """What a forward reads and may change: the module's buffers, and the random state."""

    def __init__(self, module: nn.Module, devices: Iterable[torch.device]) -> None:
        self.random = RandomState(devices)
        self.places = [
            (owner, name, id(buffer))
            for owner in module.modules()
            for name, buffer in owner.named_buffers(recurse=False, remove_duplicate=False)
            if not is_lazy(buffer) and buffer.numel()
        ]
        self.values: dict[int, Tensor] = {
            key: getattr(owner, name).detach().clone() for owner, name, key in self.places
        }

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Go back to this moment, on copies of the buffers, and then return to the present."""
        present = RandomState(self.random.others)
        originals = [getattr(owner, name) for owner, name, _ in self.places]
        copies = {key: value.clone() for key, value in self.values.items()}
        try:
            for owner, name, key in self.places:
                setattr(owner, name, copies[key])
            self.random.restore()
            yield
        finally:
            for (owner, name, _), original in zip(self.places, originals, strict=True):
                setattr(owner, name, original)
            present.restore()


def _module_of(device: torch.device) -> Any:
    return torch.get_device_module(device.type)
