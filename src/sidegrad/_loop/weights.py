"""Notice a change of the weights that no `Optimizer` has made."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from sidegrad._torch import private
from sidegrad._torch.capture import is_capturing


def stacked(sizes: Sequence[Tensor]) -> Tensor:
    return torch.stack([size.to(sizes[0]).nan_to_num(1) for size in sizes])


class WeightsThen:
    """A write to `.data` leaves the version as it is, so this keeps each tensor's norm too."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = list(map(weakref.ref, parameters))  # one of them may own the loop
        self.versions = list(map(private.version, parameters))
        self.sizes = stacked(private.sizes(parameters))

    def changed(self) -> set[int]:
        """The ids of the parameters that have changed since. This may wait for the device."""
        parameters = [p for each in self.parameters if (p := each()) is not None]
        if len(parameters) < len(self.parameters):  # some have been replaced
            return set(map(id, parameters))
        pairs = zip(parameters, self.versions, strict=True)
        found = {id(p) for p, before in pairs if private.version(p) != before}
        if len(found) == len(parameters) or self.sizes.is_meta or is_capturing(self.sizes):
            return found
        differs = (stacked(private.sizes(parameters)).to(self.sizes) != self.sizes).tolist()
        return found | {id(p) for p, flag in zip(parameters, differs, strict=True) if flag}
