"""One objective on one run of its layer. Nothing else evaluates an objective."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._protocol import Objective, has_state, keywords_of, with_portion
from sidegrad._step.log import Log
from sidegrad._step.turns import Turns
from sidegrad._text import add_context, describe
from sidegrad._torch import graph
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.extra_passes import unhooked
from sidegrad._torch.group_norm import mend
from sidegrad._torch.precision import at_least_float32, autocast_off
from sidegrad._torch.private import base, contents, transforms_active


@dataclass
class Scope:
    """What the terms of one step share. It lives in the graph, so it holds no activation."""

    log: Log
    turns: Turns
    model: nn.Module | None = None
    rules: Mapping[nn.Module, nn.Module] = field(default_factory=dict)  # by the model's layers
    as_head: AbstractContextManager[Any] = field(default_factory=nullcontext)


class Term:
    local: Tensor | None = None  # until it is evaluated, or a token has saved it
    layer_input: Tensor | None = None
    unpack: Callable[[Tensor], Any] | None = None  # if `local` holds several tensors
    target: Any = None
    keywords: Mapping[str, Any] = {}  # the mask, if it has one
    sources: Sequence[object] = ()  # of those two, for errors
    waits_for: object = None  # a source that has not run yet
    portion: Any = None  # of an accumulated step; a list has one for each term of a sum
    sends_nothing = False  # as a probe
    joint: Any = None  # where its gradient is set to a share
    value: Tensor | None = None  # the loss with its graph, if it was evaluated in forward
    hurry: Callable[[], None] | None = None  # evaluates it now, though it waits for backward

    def __init__(
        self, name: str, label: str, objective: Objective, weight: float, scope: Scope
    ) -> None:
        self.name, self.label, self.objective, self.weight = name, label, objective, weight
        self.scope, self.slot = scope, scope.log.slot(name)
        self.parts: list[nn.Module] = []  # the objective's modules, and any rules of those
        self.tensors: list[Tensor] = []
        self.stateful: list[nn.Module] = []
        self.half: torch.dtype | None = None  # a head that is held so could not take float32
        if isinstance(objective, nn.Module):
            self._read(objective)

    def _read(self, objective: nn.Module) -> None:
        self.parts, parameters, buffers = contents(objective)
        for part in [part for part in self.parts if part in self.scope.rules]:
            rule = contents(self.scope.rules[part])
            self.parts, parameters, buffers = (
                self.parts + rule[0],
                parameters + rule[1],
                buffers + rule[2],
            )
        self.tensors = parameters + buffers
        self.sends_nothing = hasattr(type(objective), "_sends_nothing")
        held = [t.dtype for t in self.tensors if t.is_floating_point()]
        self.half = held[0] if held and held[0] in (torch.float16, torch.bfloat16) else None
        if not torch.compiler.is_compiling():  # a compiled step evaluates in order anyway
            self.stateful = [part for part in self.parts if has_state(part)]

    def take(self, local: Tensor | None, layer_input: Tensor | None, unpack: Any = None) -> None:
        self.local, self.layer_input, self.unpack = local, layer_input, unpack
        if self.sends_nothing and local is not None:
            self.local = local.detach()
        if self.stateful:
            self.scope.turns.join(self)

    def aim(self, target: Any, like: Tensor) -> None:
        """Set the target, and let an objective that can do so check its inputs now, in forward."""
        self.target = target
        prepare = getattr(self.objective, "prepare_local", None)
        if prepare is not None:
            self._explained(prepare, like, target)

    def predict(self, mask: Any) -> Any:
        assert self.local is not None
        predict = self.objective.predict  # type: ignore[attr-defined]
        extra = {"mask": mask} if mask is not None and "mask" in keywords_of(predict) else {}
        with autocast_off(self.local), self.scope.as_head:
            return self._explained(predict, self._cast(self.local), **extra)

    def log(self, loss: Tensor) -> None:
        self.scope.log.write(self.slot, loss.detach())

    def loss(self) -> Tensor:
        """The unweighted loss, evaluated once, on the route's own copy."""
        if self.stateful:
            self._await_turn()
        if self.value is None:
            assert self.local is not None
            self.value = self.evaluate(self.local, self.layer_input)[0]
        return self.value

    def weighted_loss(self) -> Tensor:
        """The same times the weight, and logged."""
        self.log(loss := self.loss())
        return loss if self.weight == 1 else loss * self.weight

    @uncompiled("Objectives with state take turns outside compiled graphs.")
    def _await_turn(self) -> None:
        self.scope.turns.take(self)

    def jump_ahead(self) -> None:
        """Evaluate now, because a later run of something with the same state is due."""
        if self.local is not None:
            with unhooked():
                self.value = self.evaluate(self.local, self.layer_input)[0]
        elif self.hurry is not None:
            self.hurry()

    def evaluate(self, local: Tensor, layer_input: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        """The loss, computed outside autocast and in at least float32, and its other leaves."""
        if self.waits_for is not None:
            raise RuntimeError(
                f"{self.label} takes its target from {self.waits_for}, which runs later, but an "
                "isolated block is differentiated at its cut. Take the target from an earlier "
                "layer or a teacher, or use no cut there."
            )
        output = local if local.dtype is torch.float32 and self.half is None else self._cast(local)
        extra: dict[str, Any] = (
            {} if layer_input is None else {"layer_input": self._cast(layer_input)}
        )
        portion = self.portion
        if isinstance(portion, list):
            extra["_portions"], portion = portion, None
        # The base, because an in-place op on a view goes around the view's node.
        origin = None if torch.compiler.is_compiling() else base(output).grad_fn
        with autocast_off(output), self.scope.as_head:
            loss = self._explained(self.objective, output, self.target, **extra, **self.keywords)
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            raise TypeError(
                f"{self.label}: expected the objective to return a scalar floating-point tensor, "
                f"found {describe(loss)}. Reduce with .mean() or .sum(), and do not call .item()."
            )
        depends = loss.requires_grad
        leaves: list[Tensor] = []
        if origin is not None and not transforms_active():  # else the graph is not open to reading
            depends, leaves = _read_graph(loss, origin)
        if not (depends or self.sends_nothing) and output.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{self.label}: expected the objective's value to depend on the layer's output, "
                "found no gradient path to it. Remove any detach(), item() or no_grad() on the "
                "way; to skip a batch, return 0 * output.sum()."
            )
        loss = at_least_float32(loss.reshape(()) if loss.ndim else loss)
        return loss if portion is None else with_portion(loss, portion), leaves

    def _cast(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        return at_least_float32(tensor) if self.half is None else tensor.to(self.half)

    def _explained(
        self, function: Callable[..., Any], output: Tensor, *args: Any, **extra: Any
    ) -> Any:
        given = output if self.unpack is None else self.unpack(output)
        try:
            return function(given, *args, **extra)
        except Exception as error:
            context = (
                f"Raised by the objective of {self.label}, with output {describe(given)} and "
                f"target {describe(self.target)}."
            )
            if self.sources:
                context += f" It reads {' and '.join(map(str, self.sources))}."
            if others := {str(t.device) for t in self.tensors} - {str(output.device)}:
                context += (
                    f" The layer is on {output.device}, and its head on {' and '.join(others)}. "
                    "Move the wrapper with net.to(device), or the objective before you attach."
                )
            add_context(error, context)
            raise


def _read_graph(loss: Tensor, origin: Any) -> tuple[bool, list[Tensor]]:
    """Whether `loss` leads to the node `origin`, and the leaves that it reaches by other ways."""
    seen, nodes, leaves = {None, loss.grad_fn}, [loss.grad_fn], []
    for node in nodes:
        if node is origin or node is None:
            continue
        if not (edges := node.next_functions):
            leaves += graph.leaves_among([node])
        elif len(edges) == 3:  # as a GroupNorm has
            mend([node])
        for to, _ in edges:
            if to not in seen:
                seen.add(to)
                nodes.append(to)
    return origin in seen, leaves
