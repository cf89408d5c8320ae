"""Where an objective's target or mask comes from. Pass one to `attach` as `target` or `mask`."""

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.optim.swa_utils import AveragedModel

from sidegrad._engine.sources import Call, LocalTarget, Source, key_of, numbered
from sidegrad._protocol import Pick, check_pick
from sidegrad._text import add_context, describe, label, nearest
from sidegrad._torch import trees
from sidegrad._torch.axis_tags import is_sequence_first
from sidegrad._torch.precision import casts_uncached
from sidegrad._torch.private import ForwardHooks, copy_on_write
from sidegrad._torch.tracing import mark

__all__ = ["Argument", "Layer", "LocalTarget", "Source", "Teacher"]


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

    def bind(self, name: str, model: nn.Module) -> Source:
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

    def value(self, call: Call) -> Any:
        if self.position is not None and self.position < len(call.args):
            return call.captured(self, call.args[self.position])
        if self.keyword is not None and self.keyword in call.kwargs:
            return call.captured(self, call.kwargs[self.keyword])
        if self.keyword is not None and self.keyword in call.withheld:
            return call.captured(self, call.withheld[self.keyword])
        raise TypeError(
            f"{call.user(self)} takes {self}, which this call lacks. Pass it, or call net.model "
            "to run without objectives."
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

    def bind(self, name: str, model: nn.Module) -> Source:
        _module(model, self.name, f"{label(name)} takes its target from {label(self.name)}")
        return _Layer(self.name, self.pick)


@dataclass(frozen=True)
class _Layer(Source):
    layer: str = ""
    pick: Pick | None = None

    def __str__(self) -> str:
        return label(self.layer)


class Teacher(Source):
    """The output of a module of another model, which runs once per call: in eval mode, no grad.

    `layer` is a name, or a mapping from our names to the teacher's; the default is the same name.
    The teacher gets the call's arguments, or what `inputs(*args, **kwargs)` returns: a tuple of
    arguments, a dict of keywords, or one argument. A `LocalTarget` as `inputs` gives it that part
    of `local_target` instead. It gets copies of all these, and is itself never copied, trained or
    saved. An `AveragedModel` serves as a moving average, with the names of the model inside it.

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
        inputs: Callable[..., Any] | LocalTarget | None = None,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"Expected an nn.Module as the teacher, found {describe(model)}.")
        if not (layer is None or isinstance(layer, str | Mapping)):
            raise TypeError(f"Expected layer as a name or a mapping, found {describe(layer)}.")
        if not (inputs is None or callable(inputs) or isinstance(inputs, LocalTarget)):
            raise TypeError(
                f"Expected inputs as a function or a LocalTarget, found {describe(inputs)}."
            )
        check_pick(pick, "The pick of a Teacher")
        self.model, self.layers, self.pick, self.inputs = model, layer, pick, inputs
        self._lock = _Lock()

    def bind(self, name: str, model: nn.Module) -> Source:
        theirs = name if self.layers is None else self.layers
        if isinstance(theirs, Mapping):
            for ours in theirs:
                _module(model, ours, f"A Teacher's mapping names our {label(ours)}")
            theirs = theirs.get(name, name)
        bound = _Taught(self.model, theirs, self.pick, self.inputs, self._lock)
        bound.module(label(name))
        return replace(bound, sequence_first=is_sequence_first(bound.inner, theirs))


class _Lock:
    """Guards a teacher's modes. Unlike a lock itself, it can be copied."""

    def __init__(self) -> None:
        self.held = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Lock, ()


@dataclass(frozen=True)
class _Taught(Source):
    teacher: nn.Module
    theirs: str
    pick: Pick | None = None
    inputs: Callable[..., Any] | LocalTarget | None = None
    lock: _Lock = field(default_factory=_Lock, compare=False)
    sequence_first: bool = False

    @property
    def models(self) -> Sequence[nn.Module]:  # type: ignore[override]
        return [self.teacher]

    @property
    def inner(self) -> nn.Module:
        return self.teacher.module if isinstance(self.teacher, AveragedModel) else self.teacher

    def module(self, user: str) -> nn.Module:
        return _module(self.inner, self.theirs, f"{user} takes its target from {self}")

    def value(self, call: Call) -> Any:
        """One forward gives the values of all the call's sources that share it."""
        peers = [
            source
            for source, _ in call.wanted.values()
            if isinstance(source, _Taught)
            and source.teacher is self.teacher
            and source.inputs is self.inputs
        ]
        seen: list[list[Any]] = [[] for _ in peers]
        hooks = [
            (source.module(call.user(source)), partial(_capture, call, source, _thread(), found))
            for source, found in zip(peers, seen, strict=True)
        ]
        with nullcontext() if is_dynamo_compiling() else self.lock.held, ForwardHooks(hooks):
            self._teach(call)
        for source, found in zip(peers, seen, strict=True):
            if len(found) != 1:
                raise RuntimeError(
                    f"{call.user(source)} takes its target from {source}, which ran {len(found)} "
                    "times in the teacher's forward. Name a module that runs once."
                )
            call.values[key_of(source)] = found[0]
        return call.values[key_of(self)]

    def _teach(self, call: Call) -> None:
        modules = list(self.teacher.modules())
        modes = [module.training for module in modules]
        # Their fast path would hand their layers nested tensors.
        nesting = [m for m in modules if getattr(m, "use_nested_tensor", False) is True]
        try:
            if any(modes):
                self.teacher.eval()
            for module in nesting:
                module.use_nested_tensor = False  # type: ignore[assignment]
            # A cast that is cached without grad would cut a weight that the student shares.
            with torch.no_grad(), casts_uncached(next(iter(self.teacher.parameters()), None)):
                args, kwargs = self._arguments(call)
                self.teacher(*args, **kwargs)
        except Exception as error:
            add_context(error, f"Raised by the teacher of {call.user(self)}.")
            raise
        finally:
            for module in nesting:
                module.use_nested_tensor = True  # type: ignore[assignment]
            for module, mode in zip(modules, modes, strict=True) if any(modes) else ():
                module.training = mode

    def _arguments(self, call: Call) -> tuple[Any, Any]:
        """Copies, since a model may change what it is given, as it fills a cache."""
        if isinstance(self.inputs, LocalTarget):
            given = trees.map_tensors(copy_on_write, self.inputs.value(call), copies_all=True)
            if given is None:
                raise TypeError("The teacher's input is local_target, and this call has none.")
        else:
            args, kwargs = trees.map_tensors(copy_on_write, (call.args, call.kwargs), True)
            if self.inputs is None:
                return args, kwargs
            given = self.inputs(*args, **kwargs)
        if isinstance(given, Mapping):
            return (), dict(given)
        return given if isinstance(given, tuple) else (given,), {}

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Taught":
        teacher = memo.get(id(self.teacher), self.teacher)  # a model may teach itself
        return numbered(replace(self, teacher=teacher), self._number)  # type: ignore[return-value]

    def __str__(self) -> str:
        return f"the teacher's {label(self.theirs) if self.theirs else 'output'}"


def _thread() -> int | None:
    return None if is_dynamo_compiling() else threading.get_ident()


def _capture(
    call: Call, source: _Taught, thread: int | None, found: list[Any], *module_and_io: Any
) -> None:
    if is_dynamo_compiling() or thread in (None, threading.get_ident()):
        output = module_and_io[2]
        for tensor in trees.tensors(output) if call.tracks else ():
            mark(tensor, source.sequence_first, None)
        found.append(call.captured(source, output))


def _module(model: nn.Module, name: str, need: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        names = nearest(name, dict(model.named_modules(remove_duplicate=False)))
        raise ValueError(f"{need}, which does not exist. Nearest names: {names}.") from None
