"""Run a net with no side effects, except that lazy parameters are initialized."""

import copy
import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sidegrad._torch import private, trees
from sidegrad._torch.compiling import never_compiled
from sidegrad._torch.replay import RandomState

_TORCH_S_OWN = {*vars(nn.Module()), "forward"}
_COPIED = np.ndarray, np.random.Generator, np.random.RandomState, random.Random, torch.Generator


@contextmanager
def trial(roots: Sequence[object], arguments: object, evaluating: bool = False) -> Iterator[Any]:
    """Undo what a step does to these modules and to any random state. Yields `arguments`' copy."""
    modules = private.modules_in(*(root for root in roots if isinstance(root, nn.Module)))
    tensors = [*private.contents(*modules)[1], *trees.tensors(arguments)]
    with ExitStack() as undo, torch.inference_mode(False), torch.enable_grad(), never_compiled():
        undo.callback(RandomState({tensor.device for tensor in tensors}).restore)
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        copies = _Copies(undo)
        for module in modules:
            if type(module).set_extra_state is not nn.Module.set_extra_state:
                undo.callback(module.set_extra_state, copy.deepcopy(module.get_extra_state()))
            undo.enter_context(_on_copies(module, copies))
            if evaluating and module.training:
                module.training = False
                undo.callback(setattr, module, "training", True)
        yield trees.map_tensors(lambda t: t.detach().clone(), arguments, copies_all=True)


@contextmanager
def _on_copies(module: nn.Module, copies: "_Copies") -> Iterator[None]:
    """Give a module copies of its buffers and plain attributes, and then the originals again."""
    attributes, (parameters, buffers, children) = vars(module), private.registries(module)
    plain = {name: value for name, value in attributes.items() if name not in _TORCH_S_OWN}
    held, had_lazy = dict(buffers), any(map(is_lazy, buffers.values()))

    def form() -> Any:
        return [*parameters, *children], [is_lazy(t) for t in parameters.values()]

    before = form()
    for holder, values in ((attributes, plain), (buffers, held)):
        holder.update({name: copies.of(value) for name, value in values.items()})
    try:
        yield
    finally:
        is_sized = had_lazy and not any(map(is_lazy, buffers.values()))
        has_grown = is_sized or form() != before  # it keeps what it has noted of its own building
        is_ours = getattr(module, "_settles_in_first_call", False)
        for name in (attributes.keys() | plain.keys()) - _TORCH_S_OWN:
            is_note = has_grown or (is_ours and name.startswith("_"))
            if is_note and not trees.tensors([attributes.get(name), plain.get(name)]):
                continue
            attributes.pop(name, None)
            attributes.update({name: plain[name]} if name in plain else {})
        if not (has_grown or is_ours):
            for name in buffers.keys() - held.keys():
                del buffers[name]
        for name, buffer in held.items():
            if not (is_ours and buffer is not None and not is_lazy(buffer) and not buffer.numel()):
                buffers[name] = buffer
        if is_sized:
            for restart in ("reset_running_stats", "_restart"):
                getattr(
                    module, restart, lambda: None
                )()  # its first values were made, and then changed


class _Copies:
    """Containers and plain objects keep their identity: only what they hold is exchanged."""

    def __init__(self, undo: ExitStack) -> None:
        self.undo = undo
        self.known: dict[int, tuple[Any, Any]] = {}

    def of(self, value: object, opens_objects: bool = True) -> Any:
        if value is None or isinstance(value, (int, float, str, nn.Parameter, nn.Module)):
            return value
        if id(value) not in self.known:
            self.known[id(value)] = value, value  # this also ends a cycle
            self.known[id(value)] = value, self._copy(value, opens_objects)
        return self.known[id(value)][1]

    def _copy(self, value: object, opens_objects: bool) -> Any:
        if isinstance(value, Tensor):
            is_kept = is_lazy(value) or (value.is_leaf and value.requires_grad)
            return value if is_kept else value.detach().clone()
        if isinstance(value, _COPIED):
            return copy.deepcopy(value)
        if isinstance(value, tuple):
            items = [self.of(item, opens_objects) for item in value]
            is_same = all(a is b for a, b in zip(items, value, strict=True))
            return value if is_same else trees.tuple_like(type(value), items)
        if isinstance(value, dict):
            self.undo.callback(_refill, value, dict(value))
            _refill(value, {key: self.of(item, opens_objects) for key, item in value.items()})
        elif isinstance(value, (list, deque, set)):
            self.undo.callback(_refill, value, list(value))
            if not isinstance(value, set):
                _refill(value, [self.of(item, opens_objects) for item in value])
        elif opens_objects and not isinstance(value, (type, ModuleType)):
            # No further, since an object such as a trainer leads to all of the user's program.
            self.of(getattr(value, "__dict__", None), opens_objects=False)
        return value


def _refill(holder: Any, items: Any) -> None:
    """Where nothing has changed it writes nothing, since some containers are read-only."""
    if isinstance(holder, dict):
        for key in holder.keys() - items.keys():
            del holder[key]
        for key, item in items.items():
            if key not in holder or holder[key] is not item:
                holder[key] = item
    elif list(map(id, holder)) != list(map(id, items)):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(items)
