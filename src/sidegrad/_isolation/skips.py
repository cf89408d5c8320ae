"""Detach the tensors that go around a cut, wherever the model goes on to use them."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sidegrad._isolation.blocks import OPENING, Cuts, cut_behind
from sidegrad._torch import graph, private
from sidegrad._torch.compiling import break_graph, traced_or_eager
from sidegrad._torch.cutting import cut

_VIEWS = ("T", "mT", "H", "mH", "real", "imag")  # the attributes that compute
_NOTE = "sidegrad.behind"  # in a node's metadata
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
        self.last = private.next_node_number()  # the latest of those
        self.oldest: list[int] = []  # for each cut so far, the number of its block's oldest node
        self.key = object()  # tells this step's notes on a node from another's

    def note_cut(self, layer: str, oldest: int) -> None:
        if layer in self.times:
            self.times[layer] = self.last = private.next_node_number()
        self.oldest.append(oldest)

    def detached(self, tensor: Tensor) -> Tensor:
        return cut(tensor) if self._goes_around(tensor) else tensor

    @traced_or_eager
    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            break_graph(
                'skips="detach" reads the autograd graph, and so runs eagerly. Use fullgraph=False.'
            )
        kwargs = kwargs or {}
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
        if not kwargs:
            return func(*written, *rest)
        return func(*written, *rest, **{key: self._within(v) for key, v in kwargs.items()})

    def _within(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return cut(value) if self._goes_around(value) else value
        return type(value)(map(self._within, value)) if type(value) in (list, tuple) else value

    def _goes_around(self, tensor: Tensor) -> bool:
        if not tensor.requires_grad or (tensor.grad_fn is None and not self.cuts.spent_arguments):
            return False
        edge = graph.edge_of(tensor)
        if edge in self.cuts.spent_arguments:
            return self.cuts.spent_arguments[edge] in self.times
        number = private.node_number(edge[0])
        return number < self.last and number < self._latest_cut(edge[0])

    def _latest_cut(self, root: Any) -> int:
        """The time of the last detaching cut that `root` is behind, or -1."""
        stack = [root]
        while stack:
            if self._known(node := stack[-1]) is not None:
                stack.pop()
                continue
            edges = [edge for edge in node.next_functions if edge[0] is not None]
            inner = {
                edge[0]: self._known(edge[0]) for edge in edges if edge not in self.cuts.borders
            }
            if new := [to for to, time in inner.items() if time is None]:
                stack += new
                continue
            times = [time for time in inner.values() if time is not None]
            times += [self.times.get(self.cuts.spent_arguments.get(edge), -1) for edge in edges]
            node.metadata[_NOTE] = self.key, len(self.oldest), max(times, default=-1)
        time = self._known(root)
        assert time is not None
        return time

    def _known(self, node: Any) -> int | None:
        """A note on a node holds until a cut's block has an older node, which it may lead to."""
        if (layer := cut_behind(node)) is not None or type(node).__name__ == OPENING:
            return self.times.get(layer, -1)
        if not node.next_functions:
            return -1
        key, cuts, time = node.metadata.get(_NOTE, (None, 0, None))
        if key is not self.key:
            return None
        is_current = cuts == len(self.oldest) or private.node_number(node) < min(self.oldest[cuts:])
        return time if is_current else None


class Pause:
    """For the engine's own work. Off the stack of modes, `mode` costs no time."""

    def __init__(self, mode: Detaching) -> None:
        self.mode = mode

    def __enter__(self) -> None:
        mode = self.mode
        self.was_paused, mode.paused = mode.paused, True
        self.is_innermost = private.innermost_mode() is mode
        if self.is_innermost:
            mode.__exit__(None, None, None)

    def __exit__(self, *_: object) -> None:
        self.mode.paused = self.was_paused
        if self.is_innermost:
            self.mode.__enter__()
