"""The one hook on all optimizers. It exists only while something listens, and holds that weakly."""

import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from sidegrad._torch.compiling import uncompiled


class Listener(Protocol):
    def before_step(self, optimizer: Optimizer, parameters: list[Tensor]) -> None:
        """An optimizer is about to step these parameters, whose gradients are complete."""


_listeners: dict[int, weakref.ref[Listener]] = {}
_handles: list[Any] = []
_lock = threading.RLock()
_kept_alive = WeakIdKeyDictionary()


def listen(listener: Listener) -> None:
    with _lock:
        _listeners[id(listener)] = weakref.ref(listener, partial(stop_listening, id(listener)))
        if not _handles:
            _handles.append(register_optimizer_step_pre_hook(_hook))


def stop_listening(key: int, _: object = None) -> None:
    with _lock:
        _listeners.pop(key, None)
        if not _listeners and _handles:
            _handles.pop().remove()


def listener_of(owner: object, build: Callable[[], Listener]) -> Any:
    """A listener that lives as long as `owner`, for an owner that is not ours to add to."""
    if owner not in _kept_alive:
        _kept_alive[owner] = build()
    return _kept_alive[owner]


@uncompiled("sidegrad checks each optimizer step outside compiled graphs. Use fullgraph=False.")
def _hook(optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
    """A closure runs the last backward within the step. The check follows it."""
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": partial(_tell_after, closure, optimizer)}
    if len(args) > 1 and callable(args[1]):
        return (optimizer, partial(_tell_after, args[1], optimizer), *args[2:]), kwargs
    return _tell(optimizer)


def _tell_after(
    closure: Callable[..., Any], optimizer: Optimizer, *args: object, **kw: object
) -> Any:
    loss = closure(*args, **kw)
    _tell(optimizer)
    return loss


def _tell(optimizer: Optimizer) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    try:
        for reference in list(_listeners.values()):
            if parameters and (listener := reference()) is not None:
                listener.before_step(optimizer, parameters)
    except RuntimeError:
        for name in ("grad_scale", "found_inf"):  # a GradScaler would leave them for the next step
            vars(optimizer).pop(name, None)
        raise
