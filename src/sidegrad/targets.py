"""Where an objective's target or mask comes from. Pass one to `attach` as `target` or `mask`."""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from sidegrad._protocol import Pick, check_pick
from sidegrad._step.supply import Call, Source
from sidegrad._text import add_context, describe, label, nearest
from sidegrad._torch import trees
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.private import copy_on_write, refuse_fullgraph

__all__ = ["Argument", "Layer", "Teacher"]

_TEACHER_IS_EAGER = "A teacher runs outside compiled graphs. Use fullgraph=False."


class Argument(Source):
    """That argument of the model's call, by name or by position, however it was passed.

    >>> import sidegrad as sg
    >>> net = sg.attach(nn.Linear(2, 2), nn.MSELoss(), target=Argument("input"))
    >>> net(torch.ones(2)).sum().backward()
    """

    def __init__(self, name: str | int) -> None:
        if isinstance(name, bool) or not isinstance(name, str | int) or str(name).startswith("-"):
            raise TypeError(f"Expected an argument's name or its position from 0, found {name!r}.")
        self.name = name

    def _bound(self, name: str, model: nn.Module) -> Source:
        signature = inspect.signature(model.forward)
        kinds = {p.name: p.kind for p in signature.parameters.values()}
        P = inspect.Parameter
        named = [n for n, kind in kinds.items() if kind <= P.POSITIONAL_OR_KEYWORD]
        key = self.name
        if isinstance(key, int) and (key < len(named) or P.VAR_POSITIONAL in kinds.values()):
            return _Argument(named[key] if key < len(named) else None, key)
        if isinstance(key, str) and (key in kinds or P.VAR_KEYWORD in kinds.values()):
            return _Argument(key, named.index(key) if key in named else None)
        raise ValueError(
            f"{label(name)} takes the argument {key!r}, which the model's forward lacks. It has: "
            f"{', '.join(kinds) or 'none'}."
        )


@dataclass(frozen=True)
class _Argument(Source):
    keyword: str | None
    position: int | None
    _in_predict = True

    def _value(self, call: Call, user: str) -> Any:
        if self.position is not None and self.position < len(call.args):
            return self._captured(call.args[self.position], user)
        if self.keyword is not None and self.keyword in call.kwargs:
            return self._captured(call.kwargs[self.keyword], user)
        raise TypeError(
            f"{user} takes {self}, which this call lacks. Pass it, or call net.model to run "
            "without objectives."
        )

    def __str__(self) -> str:
        return f"the argument {self.keyword or self.position!r}"


class Layer(Source):
    """The detached output of another module of the model, which may run earlier or later.

    `""` is the model itself. `pick` chooses from an output that is not a tensor.

    >>> import sidegrad as sg
    >>> model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    >>> sg.attach(model, {"0": nn.MSELoss()}, target=Layer("1"))(torch.ones(2)).sum().backward()
    """

    def __init__(self, name: str, *, pick: Pick | None = None) -> None:
        if not isinstance(name, str):
            raise TypeError(f"Expected a module's name, found {describe(name)}.")
        check_pick(pick, "The pick of a Layer")
        self.name, self.pick = name, pick

    def _bound(self, name: str, model: nn.Module) -> Source:
        _module(model, self.name, f"{label(name)} takes its target from {label(self.name)}")
        return _Layer(self.name, self.pick)


@dataclass(frozen=True)
class _Layer(Source):
    _layer: str = ""
    pick: Pick | None = None

    def __str__(self) -> str:
        return label(self._layer)


class Teacher(Source):
    """The output of a module of another model, which runs once per call: in eval mode, no grad.

    `layer` is a name, or a mapping from our names to the teacher's; the default is the same name.
    The teacher gets the call's arguments, or what `inputs(*args, **kwargs)` returns: a tuple of
    arguments, a dict of keywords, or one argument. It is never copied, trained or saved. An
    `AveragedModel` serves as a moving average, with the names of the model inside it.

    >>> import sidegrad as sg
    >>> student, teacher = nn.Sequential(nn.Linear(2, 3)), nn.Sequential(nn.Linear(2, 8))
    >>> net = sg.attach(student, {"0": sg.objectives.Hint()}, target=Teacher(teacher))
    >>> net(torch.ones(4, 2)).sum().backward()
    """

    def __init__(
        self,
        model: nn.Module,
        layer: str | Mapping[str, str] | None = None,
        *,
        pick: Pick | None = None,
        inputs: Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Expected an nn.Module as the teacher, found {describe(model)}.")
        if not (layer is None or isinstance(layer, str | Mapping)):
            raise TypeError(f"Expected layer as a name or a mapping, found {describe(layer)}.")
        if not (inputs is None or callable(inputs)):
            raise TypeError(f"Expected inputs as a function, found {describe(inputs)}.")
        check_pick(pick, "The pick of a Teacher")
        self.model, self.layer, self.pick, self.inputs = model, layer, pick, inputs

    def _bound(self, name: str, model: nn.Module) -> Source:
        theirs = name if self.layer is None else self.layer
        if isinstance(theirs, Mapping):
            for ours in theirs:
                _module(model, ours, f"A Teacher's mapping names our {label(ours)}")
            theirs = theirs.get(name, name)
        bound = _Taught(self.model, theirs, self.pick, self.inputs)
        bound.module(label(name))
        return bound


@dataclass(frozen=True)
class _Taught(Source):
    _model: nn.Module = None  # type: ignore[assignment]
    theirs: str = ""
    pick: Pick | None = None
    inputs: Callable[..., Any] | None = None

    def module(self, user: str) -> nn.Module:
        inner = self._model.module if isinstance(self._model, AveragedModel) else self._model
        return _module(inner, self.theirs, f"{user} takes its target from {self}")

    def _fetch(self, call: Call, group: Sequence[tuple[Any, str]]) -> list[Any]:
        refuse_fullgraph(f"{group[0][1]}: {_TEACHER_IS_EAGER}")
        return _ask_teachers(call, group)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Taught":
        model = memo.get(id(self._model), self._model)  # a model may teach itself
        return _Taught(model, self.theirs, self.pick, self.inputs)

    def __str__(self) -> str:
        return f"the teacher's {label(self.theirs) if self.theirs else 'output'}"


@uncompiled(_TEACHER_IS_EAGER)
def _ask_teachers(call: Call, group: Sequence[tuple[_Taught, str]]) -> list[Any]:
    runs: dict[tuple[int, int], list[tuple[_Taught, str]]] = {}
    for source, user in group:
        runs.setdefault((id(source._model), id(source.inputs)), []).append((source, user))
    seen: dict[_Taught, list[Any]] = {source: [] for source, _ in group}
    for wanted in runs.values():
        _run(call, wanted, seen)
    for source, user in group:
        if len(seen[source]) != 1:
            raise RuntimeError(
                f"{user} takes its target from {source}, which ran {len(seen[source])} times in "
                "the teacher's forward. Name a module that runs once."
            )
    return [seen[source][0] for source, _ in group]


def _run(call: Call, wanted: list[tuple[_Taught, str]], seen: dict[_Taught, list[Any]]) -> None:
    (first, first_user), thread = wanted[0], threading.get_ident()
    teacher = first._model

    def capture(source: _Taught, user: str, module: nn.Module, _: Any, output: Any) -> None:
        if threading.get_ident() == thread:
            seen[source].append(source._captured(output, user))

    with call.lock, ExitStack() as undo, torch.no_grad():  # the lock guards the modes
        for source, user in wanted:
            hook = partial(capture, source, user)
            undo.enter_context(source.module(user).register_forward_hook(hook))
        if any(module.training for module in teacher.modules()):
            for module in teacher.modules():
                undo.callback(setattr, module, "training", module.training)
            teacher.eval()
        # A cast that is cached without grad would cut a weight that the student shares.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        args, kwargs = trees.map_tensors(copy_on_write, (call.args, call.kwargs))
        try:
            if first.inputs is not None:
                given = first.inputs(*args, **kwargs)
                args = given if isinstance(given, tuple) else (given,)
                args, kwargs = ((), dict(given)) if isinstance(given, Mapping) else (args, {})
            teacher(*args, **kwargs)
        except Exception as error:
            add_context(error, f"Raised by the teacher of {first_user}.")
            raise


def _module(model: nn.Module, name: str, need: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        names = nearest(name, dict(model.named_modules(remove_duplicate=False)))
        raise ValueError(f"{need}, which does not exist. Nearest names: {names}.") from None
