"""Payloads that are passed from layer to layer during backward.

Seeding reads the graph once, and gives each custom Function's node a box that lists the nearest
boxes after it. Autograd runs a node only after those, so their payloads are ready by then.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor
from torch.autograd.function import FunctionCtx
from torch.autograd.graph import Node

from sidegrad._torch import graph, trees
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.graph import Edge, edge_of
from sidegrad._torch.private import backward_id

Merge = Callable[[list[Any]], Any]

_BOX = "sidegrad.message"  # in a node's metadata
_NOTHING: Any = object()


class Message:
    """Seed `payload` at `output`, a tensor or a tree, for the coming backward.

    In the backward of any custom Function, `Message.receive(ctx)` gives the payload from the layer
    after it, and `Message.send(ctx, payload)` passes one on. All other operations pass it on as it
    is. Where payloads from different layers meet, `merge` gets them as a list; without it, that is
    an error.

    >>> import torch
    >>> class CountDown(torch.autograd.Function):
    ...     forward = staticmethod(lambda ctx, x: x.clone())
    ...     @staticmethod
    ...     def backward(ctx, grad):
    ...         Message.send(ctx, Message.receive(ctx) - 1)
    ...         return grad
    >>> y = CountDown.apply(CountDown.apply(torch.ones((), requires_grad=True)).sin())
    >>> message = Message(y, 5)
    >>> y.backward()
    >>> message.read()
    3
    """

    def __init__(self, output: Any, payload: Any, *, merge: Merge | None = None) -> None:
        outputs = [tensor for tensor in trees.tensors(output) if tensor.grad_fn is not None]
        if not outputs:
            raise ValueError(
                "Expected an output with a graph to seed the message at, found none. Run the "
                "forward with grad enabled."
            )
        self._post = _Post(payload, merge)
        self._arrivals: dict[Edge, dict[_Box, None]] = {}
        for tensor in outputs:
            self._arrivals[edge_of(tensor)] = {self._post.seed: None}
        order = _downstream_first(node for node, _ in self._arrivals)
        if any(isinstance(node, FunctionCtx) and _BOX in graph.notes(node) for node in order):
            raise RuntimeError(
                "A layer behind this output carries a message already. Seed one message for each "
                "forward; for several outputs, pass them together."
            )
        self._lay_routes(order)
        for tensor in outputs:
            tensor.register_hook(self._post.open)

    @staticmethod
    def receive(ctx: Any, default: Any = _NOTHING) -> Any:
        """The payload for the Function whose backward has `ctx`; `default` if none was seeded."""
        box = _box_of(ctx)
        if box is not None:
            return box.post.gather(box.sources, box.name)
        if default is _NOTHING:
            raise RuntimeError(
                f"{ctx.name()} expects a message, and this backward carries none. Seed one with "
                "sg.Message(output, payload) before backward, or pass a default."
            )
        return default

    @staticmethod
    def send(ctx: Any, payload: Any) -> None:
        """Pass `payload` to the layers before. Without a seeded message, this does nothing."""
        if (box := _box_of(ctx)) is not None:
            box.payload = payload

    def read(self, input: Tensor | None = None) -> Any:
        """After backward, the payload at `input`; by default, what the earliest layers sent."""
        post = self._post
        if post.backward is None:
            raise RuntimeError("The message has not been sent yet. Read it after backward.")
        if input is None:
            senders = [post.seed, *(box for box in post.boxes if box.payload is not _NOTHING)]
            heard = {other for box in senders for other in _senders(box.sources)}
            return post.gather([box for box in senders if box not in heard], "the input")
        if not input.requires_grad or edge_of(input) not in self._arrivals:
            raise ValueError(
                "Expected an input that the seeded output was computed from and that requires "
                "grad. Call read() with no argument for what the earliest layers sent."
            )
        return post.gather(self._arrivals[edge_of(input)], "the input")

    def _lay_routes(self, order: list[Node]) -> None:
        incoming = {node: {self._post.seed: None} for node, _ in self._arrivals}
        for node in order:
            boxes = incoming.pop(node)
            if isinstance(node, FunctionCtx):
                box = graph.notes(node)[_BOX] = _Box(self._post, _name(node), list(boxes))
                self._post.boxes.append(box)
                boxes = {box: None}
            for edge in _edges(node):
                self._arrivals.setdefault(edge, {}).update(boxes)
                incoming.setdefault(edge[0], {}).update(boxes)


class _Post:
    """What the graph keeps of a message. It holds no node, so it keeps no graph alive."""

    def __init__(self, payload: Any, merge: Merge | None) -> None:
        self.merge = merge
        self.seed = _Box(self, "the seed", [])
        self.seed.payload = payload
        self.boxes: list[_Box] = []
        self.backward: int | None = None

    def open(self, _: Tensor) -> None:
        if self.backward != backward_id():
            self.backward = backward_id()
            for box in self.boxes:
                box.payload = _NOTHING

    def gather(self, sources: Iterable["_Box"], reader: str) -> Any:
        senders = _senders(sources)
        if len(senders) == 1:
            return senders[0].payload
        if self.merge is None:
            raise RuntimeError(
                f"Messages from {' and '.join(box.name for box in senders)} meet at {reader}. Say "
                "how to combine them, as in sg.Message(output, payload, merge=sum)."
            )
        return self.merge([box.payload for box in senders])


class _Box:
    def __init__(self, post: _Post, name: str, sources: list["_Box"]) -> None:
        self.post, self.name, self.sources = post, name, sources
        self.payload = _NOTHING


@uncompiled("Messages are passed outside compiled graphs. Use fullgraph=False.")
def _box_of(ctx: Any) -> _Box | None:
    if backward_id() is None:
        raise RuntimeError("Messages are received and sent only inside a Function's backward.")
    box: _Box | None = ctx.metadata.get(_BOX)
    return box if box is not None and box.post.backward is not None else None


def _senders(sources: Iterable[_Box]) -> list[_Box]:
    """The nearest boxes that hold a payload, each once."""
    stack, seen, senders = list(sources)[::-1], set(), []
    while stack:
        if (box := stack.pop()) not in seen:
            seen.add(box)
            if box.payload is _NOTHING:
                stack.extend(reversed(box.sources))
            else:
                senders.append(box)
    return senders


def _name(node: Node) -> str:
    return getattr(node, "label", None) or node.name()


def _edges(node: Node) -> list[Edge]:
    """Where the gradient goes. A node that also triggers local objectives says how far to look."""
    edges = node.next_functions[: getattr(node, "main_inputs", None)]
    return [(to, slot) for to, slot in edges if to is not None]


def _downstream_first(roots: Iterable[Node]) -> list[Node]:
    starts = list(dict.fromkeys(roots))
    waiting: Counter[Node] = Counter()
    stack = list(starts)
    while stack:
        for to, _ in _edges(stack.pop()):
            waiting[to] += 1
            if waiting[to] == 1 and to not in starts:
                stack.append(to)
    order = [node for node in starts if not waiting[node]]
    for node in order:
        for to, _ in _edges(node):
            waiting[to] -= 1
            if not waiting[to]:
                order.append(to)
    return order
