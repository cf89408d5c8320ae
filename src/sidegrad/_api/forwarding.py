"""Show the model's attributes on the wrapper, and still let users assign any name."""

from typing import Any, TypeVar

from torch import nn

from sidegrad._torch.private import registries

T = TypeVar("T")


class _Yielding:
    def __init__(self, member: Any) -> None:
        self.member, self.__doc__ = member, member.__doc__

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, net: nn.Module | None, owner: type) -> Any:
        for registry in () if net is None else registries(net):
            if self.name in registry:
                return registry[self.name]
        return self.member.__get__(net, owner)


def yielding(member: T) -> T:
    """Mark a method or property that the first release lacked. What a user assigns hides it."""
    return _Yielding(member)  # type: ignore[return-value]


class Forwarding(nn.Module):
    """Reads of public names go on to `model`, except for its parameters, buffers and modules."""

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "model" or not self._shows(name):
                raise
        return getattr(self.model, name)

    def _shows(self, name: str) -> bool:
        held = any(name in registry for registry in registries(self.model))
        return not held and hasattr(self.model, name)

    def register_parameter(self, name: str, param: Any) -> None:
        self._make_room(name, 0)
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        self._make_room(name, 1)
        super().register_buffer(name, tensor, persistent)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        self._make_room(name, 2)
        super().add_module(name, module)

    def _make_room(self, name: str, kind: int) -> None:
        """torch refuses to register a name that can be read, unless it is registered already."""
        own = any(name in held for held in (vars(self), *registries(self)))
        members = [vars(cls)[name] for cls in type(self).__mro__ if name in vars(cls)]
        if not own and hasattr(self, name) and all(isinstance(m, _Yielding) for m in members):
            registries(self)[kind][name] = None
