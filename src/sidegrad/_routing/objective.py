"""Call a user's objective, and check what it gives back."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._autograd import graph
from sidegrad._autograd.group_norm import mend
from sidegrad._autograd.precision import at_least_float32, autocast_off
from sidegrad._protocol import Objective, state_of
from sidegrad._text import add_context, describe
from sidegrad._torch_private import base, transforms_active


@dataclass(frozen=True)
class Term:
    """One objective in one call: all that is fixed before its layer runs."""

    layer: str  # as errors name it
    objective: Objective
    target: Any
    weight: float
    rules: Mapping[nn.Module, nn.Module] = field(default_factory=dict)  # by the model's layers
    as_head: AbstractContextManager[Any] = field(default_factory=nullcontext)

    def parts(self) -> list[nn.Module]:
        """The objective's modules, and the rules of those that are the model's too."""
        own = list(self.objective.modules()) if isinstance(self.objective, nn.Module) else []
        return own + [self.rules[part] for part in own if part in self.rules]

    def tensors(self) -> list[Tensor]:
        return list({id(t): t for part in self.parts() for t in state_of(part)}.values())

    def prepare(self, local: Tensor) -> None:
        """Let an objective that can do so check its inputs now, in forward."""
        prepare = getattr(self.objective, "prepare_local", None)
        if prepare is not None:
            self._explained(prepare, local)

    def loss(self, local: Tensor, layer_input: Tensor | None) -> Tensor:
        """The unweighted loss, computed outside autocast and in at least float32."""
        output = self._cast(local)
        extra = {} if layer_input is None else {"layer_input": self._cast(layer_input)}
        # The base, because an in-place op on a view goes around the view's node.
        origin = None if torch.compiler.is_compiling() else base(output).grad_fn
        with autocast_off(output), self.as_head:
            loss = self._explained(self.objective, output, **extra)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            raise TypeError(
                f"{self.layer}: expected the objective to return a scalar floating-point tensor, "
                f"found {describe(loss)}. Reduce with .mean() or .sum(), and do not call .item()."
            )
        if torch.is_grad_enabled() and output.requires_grad and not _depends(loss, origin):
            raise RuntimeError(
                f"{self.layer}: expected the objective's value to depend on the layer's output, "
                "found no gradient path to it. Remove any detach(), item() or no_grad() on the "
                "way; to skip a batch, return 0 * output.sum()."
            )
        return at_least_float32(loss.reshape(()))

    def _cast(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        # A head that the user holds in half precision could not take float32.
        held = [t.dtype for t in state_of(self.objective) if t.is_floating_point()]
        if held and held[0] in (torch.float16, torch.bfloat16):
            return tensor.to(held[0])
        return at_least_float32(tensor)

    def _explained(self, function: Callable[..., Any], output: Tensor, **extra: Tensor) -> Any:
        try:
            return function(output, self.target, **extra)
        except Exception as error:
            context = (
                f"Raised by the objective of {self.layer}, with output {describe(output)} and "
                f"target {describe(self.target)}."
            )
            if others := {str(t.device) for t in self.tensors()} - {str(output.device)}:
                context += (
                    f" The layer is on {output.device}, and its head on {' and '.join(others)}. "
                    "Move the wrapper with net.to(device), or the objective before you attach."
                )
            add_context(error, context)
            raise


def _depends(loss: Tensor, origin: Any) -> bool:
    if origin is None or transforms_active():  # the graph is not open to reading
        return loss.requires_grad
    nodes = list(graph.walk([loss.grad_fn], stop=[origin]))
    mend(nodes)
    return origin in nodes
