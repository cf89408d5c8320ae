"""Detach the tensors that go around a cut, wherever the model goes on to use them."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sidegrad._isolation.blocks import OPENING, Cuts, cut_behind
from sidegrad._torch import graph, private
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.cutting import cut

_VIEWS = ("T", "mT", "H", "mH", "real", "imag")  # the attributes that compute
_NOT_IN_PLACE = ("__int__", "__index__", "__invert__", "__iter__")


class Detaching(TorchFunctionMode):
    """A tensor goes around a cut if it was made before the cut, from the block that ends there.

    That includes the state that an earlier run or call has left, such as a membrane potential.

    A torch function mode does not see custom Functions. What they make from such a tensor is still
    refused.
    """

    def __init__(self, cuts: Cuts, layers: list[str]) -> None:
        super().__init__()
        self.cuts, self.paused = cuts, False
        # Of each cut that detaches, by its layer. An earlier call's came before this one began.
        self.times: dict[str | None, int] = dict.fromkeys(layers, private.next_node_number())
        self.latest: dict[Any, int] = {}  # for a node, that of the last such cut which it is behind

    def note_cut(self, layer: str) -> None:
        self.times[layer], self.latest = private.next_node_number(), {}

    def detached(self, tensor: Tensor) -> Tensor:
        return cut(tensor) if self._goes_around(tensor) else tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.paused and not torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        return self._call(func, args, kwargs or {})

    @uncompiled(
        'skips="detach" reads the autograd graph, and so runs eagerly. Use fullgraph=False.'
    )
    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", "")
        reads = name in ("__get__", "__set__") and func.__self__.__name__ not in _VIEWS
        if self.paused or reads or not torch.is_grad_enabled():
            return func(*args, **kwargs)
        writes = name == "__setitem__" or (name.startswith("__i") and name not in _NOT_IN_PLACE)
        writes = writes or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        written = args[:1] if writes and args and isinstance(args[0], Tensor) else ()
        for tensor in written:  # it must stay the same object; if it cannot, it is refused later
            is_plain = private.base(tensor) is tensor and not private.saving_is_hooked()
            if is_plain and tensor.grad_fn is not None and self._goes_around(tensor):
                tensor.detach_()
        rest = map(self._within, args[len(written) :])
        return func(*written, *rest, **{key: self._within(v) for key, v in kwargs.items()})

    def _within(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._within, value))
        return self.detached(value) if isinstance(value, Tensor) else value

    def _goes_around(self, tensor: Tensor) -> bool:
        if not tensor.requires_grad or (tensor.grad_fn is None and not self.cuts.spent_arguments):
            return False
        edge = graph.edge_of(tensor)
        if edge in self.cuts.spent_arguments:
            return self.cuts.spent_arguments[edge] in self.times
        return private.node_number(edge[0]) < self._latest_cut(edge[0])

    def _latest_cut(self, root: Any) -> int:
        known, stack = self.latest, [root]
        while stack:
            if (node := stack[-1]) in known:
                stack.pop()
            elif (layer := cut_behind(node)) is not None or type(node).__name__ == OPENING:
                known[node] = self.times.get(layer, -1)
            else:
                edges = [edge for edge in node.next_functions if edge[0] is not None]
                inner = [edge[0] for edge in edges if edge not in self.cuts.borders]
                stack += (new := [to for to in inner if to not in known])
                if not new:
                    spent = (self.times.get(self.cuts.spent_arguments.get(e), -1) for e in edges)
                    known[node] = max([-1, *spent, *(known[to] for to in inner)])
        return known[root]
