"""A selected module, and how to run it along its route."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from sidegrad._attach.selection import label
from sidegrad._autograd import trees
from sidegrad._autograd.precision import can_have_gradient
from sidegrad._routing import block
from sidegrad._routing.errors import describe
from sidegrad._routing.stock import stock_route

REACHES = ("layer", "upstream")

Pick = int | str | Callable[[Any], Tensor]


class Run(NamedTuple):
    """One run of a selected module."""

    output: Any  # what the model goes on with
    picked: Tensor  # the tensor in `output` that the objective is about
    local: Tensor  # its copy on the route
    layer_input: Tensor | None


@dataclass
class Site:
    name: str
    module: nn.Module
    model: nn.Module
    reach: str
    pick: Pick | None
    wants_input: bool
    own_forward: Callable[..., Any] | None  # set on the instance by someone else

    @property
    def label(self) -> str:
        return label(self.name)

    @property
    def is_block(self) -> bool:
        """Whether the route is the one for any module, which compiled graphs cannot hold."""
        custom = self.own_forward is not None or stock_route(self.module) is None
        return self.reach == "layer" and (custom or self.pick is not None)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The module's ordinary forward."""
        if self.own_forward is not None:
            return self.own_forward(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run:
        layer_input = self._copy_input(args, kwargs) if self.wants_input else None
        if self.is_block:
            entry = block.enter((args, kwargs))
            output = self.forward(*args, **kwargs)
            picked = self._picked(output)
            local = block.leave(self.label, self.module, self.model, entry, picked)
        elif self.reach == "layer" and (route := stock_route(self.module)) is not None:
            output, local = route(self.module, *args, **kwargs)
            picked = self._picked(output)
        else:  # upstream is ordinary autograd
            output = self.forward(*args, **kwargs)
            picked = self._picked(output)
            local = picked.clone()
        return Run(output, picked, local, layer_input)

    def _copy_input(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        tensors = trees.tensors((args, kwargs))
        if not tensors:
            raise TypeError(
                f"{self.label}: its objective asks for layer_input, but it was called with no "
                "tensor. Remove that parameter, or select another module."
            )
        return tensors[0].detach().clone()

    def _picked(self, output: Any) -> Tensor:
        picked = output
        if self.pick is not None:
            try:
                if isinstance(output, Tensor) and not callable(self.pick):
                    raise TypeError("a tensor has no parts to pick from")
                picked = self.pick(output) if callable(self.pick) else output[self.pick]
            except (LookupError, TypeError, AttributeError) as error:
                raise TypeError(
                    f"{self.label} returned {describe(output)}, on which pick={self.pick!r} failed "
                    f"({error}). Give this layer a pick that fits, or none."
                ) from error
        if not isinstance(picked, Tensor):
            raise TypeError(
                f"{self.label}: expected a tensor for its objective, found {describe(picked)}. "
                f"Choose one with an index, a key or a function: attach(..., "
                f'pick={{"{self.name}": 0}}).'
            )
        if picked.is_nested or not can_have_gradient(picked):
            raise TypeError(
                f"{self.label}: expected a dense floating-point tensor for its objective, found "
                f"{describe(picked)}. Select another module or output; in a TransformerEncoder, "
                "pass enable_nested_tensor=False."
            )
        return picked
