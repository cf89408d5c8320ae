"""A layer of another model as a target."""

import copy
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from sidegrad._engine.call import Call
from sidegrad._engine.sources import LocalTarget, Source, key_of, numbered
from sidegrad._protocol import Pick, check_pick, state_of
from sidegrad._text import add_context, describe, label
from sidegrad._torch import trees
from sidegrad._torch.axis_tags import is_sequence_first, mark_output
from sidegrad._torch.precision import casts_uncached
from sidegrad._torch.private import copy_on_write
from sidegrad.integrations._torchvision import refuse_other_sizes, refuse_own_boxes
from sidegrad.targets._layer import Layer, module_of
from sidegrad.targets._misfits import refuse_untrained_norms
from sidegrad.targets._stopping import Finished, Stopping

Inputs = Callable[..., Any] | LocalTarget | Layer | None


class Teacher(Source):
    """The output of a module of another model, which runs once for each view, without grad.

    `layer` is a name, or a mapping from our names to the teacher's; the default is the same name.
    If that module runs as often as the selected layer, run k gets its output k.

        inputs=None           the teacher gets the call's arguments
        inputs=f              `f(*args, **kwargs)`: a tuple of arguments, keywords, or one argument
        inputs=LocalTarget()  that part of `local_target`, in the same forms
        inputs=Layer(name)    that layer's output in this call; a tuple is several arguments
        training=True         train mode, so that BatchNorm uses and updates batch statistics
        swap_views=True       each of two `Views` gets the output for the other one, as in BYOL

    It gets copies of its inputs, and stops after the last layer that is needed. It is never
    copied, trained or saved. An `AveragedModel` works as a moving average, with the names of the
    model inside it.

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
        inputs: Inputs = None,
        training: bool | None = None,
        swap_views: bool = False,
    ) -> None:
        self._held = _Held(_checked(model))
        if not (layer is None or isinstance(layer, str | Mapping)):
            raise TypeError(f"Expected layer as a name or a mapping, found {describe(layer)}.")
        if not (inputs is None or callable(inputs) or isinstance(inputs, LocalTarget | Layer)):
            raise TypeError(
                "Expected inputs as a function, a LocalTarget or a Layer, found "
                f"{describe(inputs)}."
            )
        if isinstance(inputs, Layer) and (inputs.swap_views or not inputs.detach):
            raise ValueError(
                "A Layer as inputs takes neither swap_views nor detach, since a teacher runs "
                "without grad. Give swap_views to the Teacher."
            )
        check_pick(pick, "The pick of a Teacher")
        self.layers, self.pick, self.inputs = layer, pick, inputs
        self.training, self.swap_views = training, swap_views

    @property
    def model(self) -> nn.Module:
        """Assign another model, and that one teaches from the next call on."""
        return self._held.model

    @model.setter
    def model(self, model: nn.Module) -> None:
        self._held.replace(_checked(model))

    def bind(self, name: str, model: nn.Module) -> Source:
        theirs = name if self.layers is None else self.layers
        if isinstance(theirs, Mapping):
            for ours in theirs:
                module_of(model, ours, f"A Teacher's mapping names our {label(ours)}")
            theirs = theirs.get(name, name)
        if isinstance(self.inputs, Layer):
            module_of(model, self.inputs.name, f"The teacher of {label(name)} takes {self.inputs}")
        elif self.inputs is None:
            refuse_other_sizes(label(name), model, self.model)
        if self.training is None:
            refuse_untrained_norms(label(name), model, self.model)
        options = self.pick, self.inputs, bool(self.training), self.swap_views
        bound = _Taught(self._held, theirs, *options)
        bound.module(label(name))
        refuse_own_boxes(label(name), bound.inner, theirs)
        return bound


def _checked(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected an nn.Module as the teacher, found {describe(model)}.")
    return model


class _Held:
    """The model of one `Teacher`, which all of its sources share.

    The copy of a wrapper borrows the first one's. It gets its own only when it is converted.
    """

    def __init__(self, model: nn.Module, lender: "_Held | None" = None) -> None:
        self.own, self.lender, self.stopping = model, lender, Stopping()
        self.lock = threading.RLock()  # guards the teacher's modes

    @property
    def source(self) -> "_Held":
        return self if self.lender is None else self.lender.source

    @property
    def model(self) -> nn.Module:
        return self.source.own

    def replace(self, model: nn.Module) -> None:
        self.own, self.lender, self.stopping = model, None, Stopping()

    def before_converting(self, convert: Callable[[Tensor], Tensor]) -> None:
        if self.lender is not None:
            with torch.no_grad():
                changes = any(convert(t) is not t for t in state_of(self.model))
            if changes:
                self.replace(copy.deepcopy(self.model))

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Held":
        if id(self.model) in memo:  # a model may teach itself
            return _Held(memo[id(self.model)])
        return _Held(self.model, lender=self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, (self.model,)


@dataclass(frozen=True)
class _Taught(Source):
    held: _Held
    theirs: str
    pick: Pick | None = None
    inputs: Inputs = None
    training: bool = False
    _swaps_views: bool = False

    @property
    def teacher(self) -> nn.Module:
        return self.held.model

    def _before_converting(self, convert: Callable[[Tensor], Tensor]) -> None:
        self.held.before_converting(convert)

    @property
    def layer(self) -> str | None:  # type: ignore[override]
        return self.inputs.name if isinstance(self.inputs, Layer) else None

    @property
    def models(self) -> Sequence[nn.Module]:  # type: ignore[override]
        return [self.teacher]

    @property
    def inner(self) -> nn.Module:
        return self.teacher.module if isinstance(self.teacher, AveragedModel) else self.teacher

    def module(self, user: str) -> nn.Module:
        return module_of(self.inner, self.theirs, f"{user} takes its target from {self}")

    def _capture(self, call: Call, output: Any) -> Any:
        return call.captured(self.inputs, output)  # type: ignore[arg-type]

    def _check_runs(self, user: str, runs: int) -> None:
        check_runs(self, user, runs)

    def _fetch(self, call: Call) -> None:
        """One forward gives the values of all the call's sources that share it."""
        peers = [
            source
            for source, _ in call.wanted.values()
            if isinstance(source, _Taught)
            and source.teacher is self.teacher
            and source.inputs is self.inputs
            and source.training == self.training
        ]
        outputs = [[None]] if self.layer is None else [call.outputs.pop(key_of(p)) for p in peers]
        for output in outputs[0]:
            self._forward(call, peers, output)

    def _forward(self, call: Call, peers: list["_Taught"], output: object) -> None:
        seen: list[list[Any]] = [[] for _ in peers]
        hooks = [
            (source.module(call.user(source)), partial(_note, call, source, found))
            for source, found in zip(peers, seen, strict=True)
        ]
        teach_with_hooks(self, call, output, peers, hooks)
        for source, found in zip(peers, seen, strict=True):
            if not found:
                raise RuntimeError(
                    f"{call.user(source)} takes its target from {source}, which ran 0 times in "
                    "the teacher's forward. Name a module that the teacher calls."
                )
            call.store(source, found)

    def _teach(self, call: Call, output: object) -> None:
        modules = list(self.teacher.modules())
        modes = [module.training for module in modules]
        switches = any(mode != self.training for mode in modes)
        # Their fast path would hand their layers nested tensors.
        nesting = [m for m in modules if getattr(m, "use_nested_tensor", False) is True]
        try:
            if switches:
                self.teacher.train(self.training)
            for module in nesting:
                module.use_nested_tensor = False  # type: ignore[assignment]
            # A cast that is cached without grad would cut a weight that the student shares.
            with torch.no_grad(), casts_uncached(next(iter(self.teacher.parameters()), None)):
                args, kwargs = self._arguments(call, output)
                self.teacher(*args, **kwargs)
        except Finished:
            pass
        except Exception as error:
            add_context(error, f"Raised by the teacher of {call.user(self)}.")
            raise
        finally:
            for module in nesting:
                module.use_nested_tensor = True  # type: ignore[assignment]
            if switches:
                for module, mode in zip(modules, modes, strict=True):
                    module.training = mode

    def _arguments(self, call: Call, output: object) -> tuple[Any, Any]:
        """Copies, since a model may change what it is given, as it fills a cache."""
        if isinstance(self.inputs, Layer):
            return output if type(output) is tuple else (output,), {}
        if isinstance(self.inputs, LocalTarget):
            given = trees.map_tensors(copy_on_write, self.inputs.value(call), copies_all=True)
            if given is None:
                raise TypeError(
                    "The teacher's input is local_target, and this call has none. Call net(x, "
                    "local_target=...)."
                )
        else:
            args, kwargs = trees.map_tensors(copy_on_write, (call.args, call.kwargs), True)
            if self.inputs is None:
                return args, kwargs
            given = self.inputs(*args, **kwargs)
        if isinstance(given, Mapping):
            return (), dict(given)
        return given if isinstance(given, tuple) else (given,), {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Source:
        return numbered(replace(self, held=copy.deepcopy(self.held, memo)), self._number)

    def __str__(self) -> str:
        return f"the teacher's {label(self.theirs) if self.theirs else 'output'}"


Hooks = Sequence[tuple[nn.Module, Callable[..., None]]]


def teach_with_hooks(
    first: _Taught, call: Call, output: object, peers: list[_Taught], hooks: Hooks
) -> None:
    """Run the teacher as far as `peers` need it. `hooks` come before any of the user's."""
    held = first.held.source
    with held.lock, ExitStack() as undo:
        stops, counts = held.stopping.hooks(first.inner, [each.theirs for each in peers])
        stops = [(module, partial(_stop, hook)) for module, hook in stops]
        for module, hook in [*hooks, *stops][::-1]:
            own = partial(_in_thread, threading.get_ident(), hook)
            undo.enter_context(module.register_forward_hook(own, prepend=True))
        first._teach(call, output)
        held.stopping.learn(counts)


def check_runs(source: _Taught, user: str, runs: int) -> None:
    source.held.source.stopping.check(user, source.theirs, runs)


def _stop(hook: Callable[[], None], *_: object) -> None:
    """A teacher that is compiled by itself runs to its end."""
    if not torch.compiler.is_dynamo_compiling():
        hook()


def _in_thread(thread: int, hook: Callable[..., None], *module_and_io: object) -> None:
    if torch.compiler.is_dynamo_compiling() or thread == threading.get_ident():
        hook(*module_and_io)


def _note(call: Call, source: _Taught, found: list[Any], *module_and_io: object) -> None:
    output = module_and_io[2]
    if call.tracks:
        sequence_first = is_sequence_first(source.inner, source.theirs)
        for tensor in trees.tensors(output):
            mark_output(tensor, sequence_first, None)
    found.append(call.captured(source, output))
