"""Tell quickly whether anything has changed in some modules, with no loop in Python."""

from collections.abc import Sequence
from itertools import chain
from operator import attrgetter, is_

from torch import Tensor, nn

from sidegrad._torch.private import GLOBAL_HOOKS, registries_and_hooks

_form = attrgetter("requires_grad", "dtype", "device", "shape", "__class__")


class Snapshot:
    """Holds what it compares, so that no new object can take the identity of an old one.

    It covers the classes, children, tensors and hooks of `modules`; every attribute of `whole`; and
    of `owners`, those `names` that they have, and whether they gain an attribute.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        tensors: Sequence[Tensor],
        whole: Sequence[nn.Module],
        owners: Sequence[object],
        names: Sequence[str],
    ) -> None:
        self.modules, self.tensors = modules, tensors
        registries = list(map(registries_and_hooks, modules))
        # Tensors compare by their entries, so dicts that may hold one are compared by identity.
        self.of_tensors = [*map(vars, whole), *(each for own in registries for each in own[:2])]
        self.dicts = [*GLOBAL_HOOKS, *(each for own in registries for each in own[2:])]
        self.copies = list(map(dict, self.dicts))
        self.growing = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
        found = [(owner, name) for owner in owners for name in names if hasattr(owner, name)]
        self.owners, self.names = [owner for owner, _ in found], [name for _, name in found]
        self.objects, self.values = self._read()

    def is_current(self) -> bool:
        objects, values = self._read()
        if self.dicts != self.copies or values != self.values:
            return False
        return len(objects) == len(self.objects) and all(map(is_, objects, self.objects))

    def _read(self) -> tuple[list[object], list[object]]:
        objects: list[object] = [*chain(*map(dict.values, self.of_tensors))]
        objects += map(type, self.modules)
        values: list[object] = [*map(_form, self.tensors)]
        if self.growing:  # `whole` shows a registry that has been replaced, and these do not
            objects += map(getattr, self.owners, self.names)
            objects += chain(*map(registries_and_hooks, self.modules))
            values += map(len, self.growing)
        return objects, values
