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
        self.dicts = [*map(vars, whole), *GLOBAL_HOOKS]
        self.growing = [vars(owner) for owner in owners if hasattr(owner, "__dict__")]
        found = [(owner, name) for owner in owners for name in names if hasattr(owner, name)]
        self.owners, self.names = [owner for owner, _ in found], [name for _, name in found]
        self.objects, self.values = self._read()

    def is_current(self) -> bool:
        objects, values = self._read()
        is_same = len(objects) == len(self.objects) and all(map(is_, objects, self.objects))
        return is_same and values == self.values

    def _read(self) -> tuple[list[object], list[object]]:
        dicts = chain(self.dicts, *map(registries_and_hooks, self.modules))
        objects = [*chain.from_iterable(map(dict.values, dicts)), *map(type, self.modules)]
        objects += map(getattr, self.owners, self.names)
        return objects, [*map(_form, self.tensors), *map(len, self.growing)]
