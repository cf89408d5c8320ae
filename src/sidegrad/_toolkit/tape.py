"""Rebuild the tensors that a reversible stack's backward asks for.

Forward builds the ordinary graph, but each tensor that it would save is replaced by its number.
When backward asks for one, the tape inverts layers until it has that layer's input, and runs the
layer again to collect its tensors. Gradients thus flow through the original graph, and hooks, DDP
and local objectives see what they would see in a checkpoint.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.parameter import is_lazy

from sidegrad._text import describe
from sidegrad._toolkit.coupling import Coupling, Stream, joined, split
from sidegrad._torch.extra_passes import in_a_backward
from sidegrad._torch.precision import autocast_dtype
from sidegrad._torch.private import is_observed, version
from sidegrad._torch.replay import ForwardState, RandomState

Saved = list[tuple[Tensor, int]]  # each with its version when it was saved
Known = tuple[int, Stream]  # the number of a layer, and its input


class Tape:
    """One call of a stack. It lives as long as the graph has tensors left to ask for."""

    def __init__(self, check: bool) -> None:
        self.check = check
        self.entries: list[_LayerRun] = []
        self.last: Known  # the furthest that forward has come
        self.cursor: Known | None = None  # the furthest back that backward has come
        self.rebuilt: tuple[int, Saved] = (-1, [])

    def run(self, layer: nn.Module, input: Stream) -> Stream:
        number = len(self.entries)
        entry = _LayerRun(number, layer, input)
        self.entries.append(entry)
        self.last = (number, _detached(input))
        with saved_tensors_hooks(entry.note, partial(self._saved, number)):
            output = entry.record(input)
        self.last = (number + 1, _detached(output))
        if self.check:
            in_a_backward(partial(entry.check, _detached(input), _detached(output)))
        return output

    def _saved(self, number: int, index: int) -> Tensor:
        if self.rebuilt[0] != number:
            self.rebuilt = (-1, [])  # frees the previous layer's tensors first
            self.rebuilt = (number, self._rebuild(number))
        tensor, saved_version = self.rebuilt[1][index]
        if version(tensor) != saved_version:
            raise RuntimeError(
                f"{self.entries[number].label} changes in place a tensor of shape "
                f"{tuple(tensor.shape)} that its backward needs. Use the out-of-place operation."
            )
        return tensor

    def _rebuild(self, number: int) -> Saved:
        # A second backward through the graph starts from the end again.
        at, stream = self.cursor if self.cursor and self.cursor[0] >= number else self.last
        saved = None
        while at > number:
            at -= 1
            stream, saved = self.entries[at].invert(stream, collect=at == number)
        self.cursor = (number, stream)
        return self.entries[number].rerun(stream) if saved is None else saved


class _LayerRun:
    """One run of one layer."""

    def __init__(self, number: int, layer: nn.Module, input: Stream) -> None:
        self.label = f"Layer {number} of Reversible ({type(layer).__name__})"
        self.layer: Any = layer
        # Between couplings the halves stay apart, unless a hook or an objective needs the whole.
        self.coupling = type(layer) is Coupling and not is_observed(layer)
        self.device, self.autocast = input[0].device, autocast_dtype(input[0])
        self.needs_grad = (input[0].requires_grad, input[-1].requires_grad)  # of each half
        self.moment = ForwardState(layer, [self.device])
        self.versions = [(p, version(p)) for p in layer.parameters() if not is_lazy(p)]
        self.forms: list[tuple[torch.Size, torch.dtype]] = []  # of the saved tensors
        self.finished = False
        # An inverse calls its parts in another order, so each call keeps its own random state.
        self.parts = list(layer.children() if self.coupling else layer.modules())
        self.calls: list[tuple[nn.Module, RandomState, int]] = []

    def note(self, tensor: Tensor) -> int:
        self.forms.append((tensor.shape, tensor.dtype))
        return len(self.forms) - 1

    def record(self, input: Stream) -> Stream:
        def on_call(part: nn.Module, _: int) -> None:
            self.calls.append((part, RandomState([self.device]), len(self.forms)))

        with _watching(self.parts, on_call):
            output = self._forward(input)
        self.finished = True
        return output

    def invert(self, output: Stream, *, collect: bool) -> tuple[Stream, Saved | None]:
        """Return the input and, where inverting yields them too, the saved tensors."""
        collect = collect and self.coupling and all(self.needs_grad)
        unused = list(self.calls)

        def on_call(part: nn.Module, depth: int) -> None:
            matches = [i for i, call in enumerate(unused) if call[0] is part]
            if depth == 0 and matches:
                unused.pop(matches[-1])[1].restore()

        with self._as_before(collect) as saved, _watching(self.parts, on_call):
            if self.coupling:
                input = self.layer._subtract(*_detached(split(output), (collect, collect)))
            else:
                input = (self.layer.inverse(joined(output)),)
        if collect:
            # A coupling's inverse runs g and then f, on the inputs that they had in forward.
            of_g = len(saved) - self.calls[-1][2]
            saved = saved[of_g:] + saved[:of_g]
        return _detached(input), saved if collect and _forms(saved) == self.forms else None

    def rerun(self, input: Stream) -> Saved:
        if self.coupling:
            input = _detached(split(input), self.needs_grad)
        else:
            input = _detached(input, [any(self.needs_grad)] * 2)
        with self._as_before(collect=True) as saved:
            self._forward(input)
        found = _forms(saved)
        if (found if self.finished else found[: len(self.forms)]) != self.forms:
            raise RuntimeError(
                f"{self.label} saved other tensors for backward when it ran again. It must take "
                "the same path each time, and stay in train or eval mode until backward."
            )
        return saved

    def check(self, before: Stream, after: Stream) -> None:
        input, rebuilt = joined(before), joined(self.invert(after, collect=False)[0])
        allowed = torch.finfo(self.autocast or input.dtype).eps ** 0.5 * input.norm()
        error = (rebuilt - input).norm() if rebuilt.shape == input.shape else torch.inf
        if not error <= allowed:
            raise RuntimeError(
                f"{self.label}: expected inverse(forward(x)) to give x, found an error of "
                f"{error / input.norm():.2g} times its norm. Correct the inverse, and draw random "
                "numbers only in submodules, such as nn.Dropout."
            )

    def _forward(self, input: Stream) -> Stream:
        if self.coupling:
            halves: Stream = self.layer._add(*split(input))
            return halves
        output = self.layer(joined(input))
        if not isinstance(output, Tensor):
            raise TypeError(f"{self.label} must return one tensor, found {describe(output)}.")
        return (output,)

    @contextmanager
    def _as_before(self, collect: bool) -> Iterator[Saved]:
        if any(version(parameter) != before for parameter, before in self.versions):
            raise RuntimeError(
                f"{self.label}: a parameter changed in place between forward and backward. Step "
                "the optimizer after backward."
            )
        saved: Saved = []

        def keep(tensor: Tensor) -> Tensor:
            saved.append((tensor.detach(), version(tensor)))
            return saved[-1][0]

        kind, enabled = self.device.type, self.autocast is not None
        available = torch.amp.is_autocast_available(kind)
        # A cast that is cached without grad would cut the parameter from later graphs.
        autocast = (
            torch.autocast(kind, self.autocast, enabled, False) if available else nullcontext()
        )
        hooks = saved_tensors_hooks(keep, lambda tensor: tensor)
        with self.moment.revisited(), torch.set_grad_enabled(collect), autocast, hooks:
            yield saved


def _detached(stream: Stream, needs_grad: Sequence[bool] = (False, False)) -> Stream:
    return tuple(t.detach().requires_grad_(needs_grad[i]) for i, t in enumerate(stream))


def _forms(saved: Saved) -> list[tuple[torch.Size, torch.dtype]]:
    return [(tensor.shape, tensor.dtype) for tensor, _ in saved]


@contextmanager
def _watching(
    modules: Iterable[nn.Module], on_call: Callable[[nn.Module, int], None]
) -> Iterator[None]:
    """Report this thread's calls of `modules`, each with the number of such calls around it."""
    thread, depth = threading.get_ident(), 0

    def enter(module: nn.Module, _: Any) -> None:
        nonlocal depth
        if threading.get_ident() == thread:
            on_call(module, depth)
            depth += 1

    def leave(*_: Any) -> None:
        nonlocal depth
        if threading.get_ident() == thread:
            depth -= 1

    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
            hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        yield
