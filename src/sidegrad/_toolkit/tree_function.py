"""A custom Function whose arguments, outputs and gradients are trees.

The user's forward runs first, and the autograd node is made afterwards, from the arguments as they
are then. That is how a parameter that the forward itself adds gets a gradient.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from sidegrad._toolkit.outline import outline_of
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.private import base, running_ddp


class TreeFunction:
    """Subclass this as you would `torch.autograd.Function`, and pass trees to `apply`.

    A tree is any nesting of dicts, lists, tuples, dataclasses and modules. `backward` gets the
    outputs' gradients in their structure, and returns one tree per argument. A missing key or None
    means no gradient. `ctx.save_for_backward` takes trees too.

    >>> class Scale(TreeFunction):
    ...     @staticmethod
    ...     def forward(ctx, params, x):
    ...         ctx.save_for_backward(x)
    ...         return params["gain"] * x
    ...     @staticmethod
    ...     def backward(ctx, grad):
    ...         return {"gain": grad * ctx.saved_tensors[0]}, None
    >>> params = torch.nn.ParameterDict({"gain": torch.tensor(2.0)})
    >>> Scale.apply(params, torch.tensor(3.0)).backward()
    >>> params["gain"].grad
    tensor(3.)
    """

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("Define the static method forward(ctx, ...) in your subclass.")

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        raise NotImplementedError("Define the static method backward(ctx, ...) in your subclass.")

    @classmethod
    @uncompiled("A TreeFunction runs outside compiled graphs. Use fullgraph=False.")
    def apply(cls, *args: Any) -> Any:
        """Run `forward`, and have autograd call `backward`."""
        ctx = Context(cls, args)
        before = len(ctx._read_arguments(args))
        with torch.no_grad():
            if hasattr(cls, "setup_context"):
                result = cls.forward(*args)
                cls.setup_context(ctx, args, result)
            else:
                result = cls.forward(ctx, *args)
        inputs = ctx._read_arguments(args)
        if len(inputs) > before and running_ddp() is not None:
            raise RuntimeError(
                f"{cls.__name__} added parameters inside DistributedDataParallel, which would not "
                "average their gradients. Add them on every rank, then wrap the model anew."
            )
        outputs = _Node.apply(ctx, *inputs, *ctx._read_results(result, inputs))
        return ctx._result.filled(outputs)


class Context:
    """The `ctx` of a TreeFunction. Like torch's, it also takes any attribute."""

    def __init__(self, function: type[TreeFunction], args: tuple[Any, ...]) -> None:
        self._function = function
        signature = inspect.signature(function.forward).parameters.values()
        names = [p.name for p in signature if p.kind is p.POSITIONAL_OR_KEYWORD]
        names = names if hasattr(function, "setup_context") else names[1:]
        self._names = [*names, *(f"argument {i}" for i in range(len(names), len(args)))]
        self._to_save: tuple[Any, ...] = ()
        self._dirty: tuple[Tensor, ...] = ()
        self._constant: tuple[Tensor, ...] = ()
        self._materialize = True
        self._node: Any = None  # only during backward

    def save_for_backward(self, *trees: Any) -> None:
        self._to_save = trees

    def mark_dirty(self, *tensors: Tensor) -> None:
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self._materialize = value

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        """What was saved. Modules come back as plain dicts and lists."""
        if self._node is None:
            raise RuntimeError("ctx.saved_tensors is available only in backward.")
        return tuple(self._saved.filled(self._node.saved_tensors))

    @property
    def needs_input_grad(self) -> tuple[Any, ...]:
        """For each argument, a tree of flags."""
        return tuple(outline.filled(self._needs, constants=False) for outline in self._arguments)

    @property
    def metadata(self) -> dict[Any, Any]:
        metadata: dict[Any, Any] = self._node.metadata
        return metadata

    def name(self) -> str:
        return f"{self._function.__name__}Backward"

    def _read_arguments(self, args: tuple[object, ...]) -> list[Tensor]:
        inputs: list[Tensor] = []
        self._arguments = [
            outline_of(a, inputs, n) for a, n in zip(args, self._names, strict=False)
        ]
        self._needs = [tensor.requires_grad for tensor in inputs]
        return inputs

    def _read_results(self, result: object, inputs: list[Tensor]) -> list[Tensor]:
        """Return the outputs, then the saved tensors, and keep only their roles."""
        outputs: list[Tensor] = []
        saved: list[Tensor] = []
        self._result, self._saved = (
            outline_of(result, outputs, ""),
            outline_of(self._to_save, saved, ""),
        )
        places = {id(tensor): i for i, tensor in enumerate(outputs)}
        given, bases = {id(t) for t in inputs}, {id(base(t)) for t in inputs}
        if any(id(tensor) not in places or id(tensor) not in given for tensor in self._dirty):
            raise RuntimeError(
                f"{self._function.__name__}: a tensor marked dirty must be an argument, and be "
                "returned."
            )
        self._dirty_places = [places[id(tensor)] for tensor in self._dirty]
        self._constant_places = [places[id(t)] for t in self._constant if id(t) in places]
        self._aliased = [id(base(tensor)) in bases for tensor in outputs]
        # A saved output is saved as the node's output, so that a second derivative reaches it.
        given -= {id(tensor) for tensor in self._dirty}
        self._saved_places = [None if id(t) in given else places.get(id(t)) for t in saved]
        self._to_save = self._dirty = self._constant = ()
        outputs = [t if i in self._dirty_places else t.detach() for i, t in enumerate(outputs)]
        return outputs + saved

    def _backward(self, node: Any, grads: tuple[Tensor | None, ...]) -> list[Tensor | None]:
        incoming = self._result.filled(grads)
        self._node, before = node, self._node
        try:
            spread = incoming if isinstance(incoming, tuple) else (incoming,)
            returned = self._function.backward(self, *spread)
        finally:
            self._node = before
        found: list[Tensor | None] = [None] * len(self._needs)
        try:
            for outline, tree in zip(self._arguments, self._per_argument(returned), strict=False):
                outline.collect(tree, found)
        except ValueError as error:
            raise ValueError(f"{self._function.__name__}.backward: {error}.") from None
        return [grad if needed else None for grad, needed in zip(found, self._needs, strict=True)]

    def _per_argument(self, returned: object) -> tuple[Any, ...]:
        count = len(self._arguments)
        if not isinstance(returned, tuple):
            returned = (returned,)
        elif count == 1 and self._arguments[0].is_sequence:  # its gradients may come bare
            bare = len(returned) != 1 or isinstance(returned[0], Tensor)
            returned = (returned,) if bare else returned
        if len(returned) < count or any(extra is not None for extra in returned[count:]):
            raise ValueError(f"expected {count} results, one per argument, found {len(returned)}")
        return tuple(returned)


class _Node(torch.autograd.Function):
    """Takes the inputs, the finished outputs and the saved tensors, and links them to the graph."""

    generate_vmap_rule = True

    @staticmethod
    def forward(context: Context, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs = tensors[len(context._needs) :]
        return tuple(
            tensor if i in context._dirty_places else tensor.clone() if aliased else tensor.detach()
            for i, (tensor, aliased) in enumerate(zip(outputs, context._aliased, strict=False))
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        context = ctx.users_ctx = inputs[0]
        ctx.label = context.name()
        ctx.extras = len(output) + len(context._saved_places)
        saved = zip(inputs[len(inputs) - len(context._saved_places) :], context._saved_places)  # noqa: B905
        ctx.save_for_backward(*(t if place is None else output[place] for t, place in saved))
        if context._dirty_places:
            ctx.mark_dirty(*(output[place] for place in context._dirty_places))
        if context._constant_places:
            ctx.mark_non_differentiable(*(output[place] for place in context._constant_places))
        ctx.set_materialize_grads(context._materialize)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.users_ctx._backward(ctx, grads), *[None] * ctx.extras
