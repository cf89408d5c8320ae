"""Follow the batch and channel axes through a model's operators.

Sizes are ambiguous, but the operator that made a tensor is not: a conv puts the channels on axis 1,
a linear map or a layer norm puts them last, and other operators carry that along. What is known is
a tag on the tensor, which holds plain numbers.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sidegrad._torch.private import is_alias

Tag = tuple[int | None, int | None, int]  # the batch axis, the channel axis, and the tag's age

UNKNOWN: Tag = None, None, 0
TAG = "_axis_tag"
_ASSUMED = (
    "_axis_assumed"  # the layer whose batch was taken to be first, with no move of axes since
)
_JOINED = "_axis_joined"  # the number of tokens after a `cat`, and how many of them it added
_FIRST = {"batch_norm", "group_norm", "instance_norm", "convolution", "deform_conv2d"}
_FIRST |= {f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)}
_LAST = {"linear", "bilinear", "addmm", "embedding", "layer_norm", "rms_norm"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "ravel"}
_VIEWS = {"permute", "transpose", "swapaxes", "swapdims", "movedim", "moveaxis", "t", "unbind"}
_VIEWS |= {"select", "get", "getattr", "getitem", "einsum", "rearrange"}
_REDUCTIONS = {"mean", "sum", "amax", "amin", "max", "min", "var", "std", "logsumexp", "prod"}
_SEQUENCES = (nn.MultiheadAttention, nn.RNNBase, nn.TransformerEncoder, nn.TransformerDecoder)
_SEQUENCES += (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer)  # type: ignore[assignment]
_PRODUCTS = {"matmul", "bmm", "mm"}


def tag_of(tensor: Tensor) -> Tag | None:
    """None for a tensor that no tracked operator made, such as one from the user."""
    return getattr(tensor, TAG, None)


def set_tag(tensor: Tensor, tag: Tag | None) -> None:
    if tag is not None and not isinstance(tensor, nn.Parameter):
        setattr(tensor, TAG, tag)


def added_tokens(tensor: Tensor) -> int:
    """How many of its tokens, such as class tokens, were joined to the others by `cat`."""
    total, added = getattr(tensor, _JOINED, (0, 0))
    return added if tensor.ndim == 3 and total in tensor.shape[:2] else 0


def copy_tags(source: Tensor, result: Tensor) -> None:
    set_tag(result, tag_of(source))
    if hasattr(source, _JOINED):
        setattr(result, _JOINED, getattr(source, _JOINED))


def mark_output(
    tensor: Tensor, sequence_first: bool, input: Tensor | None, layer: str = ""
) -> None:
    """Tag a module's output, so that its unknown axes raise and do not get a default.

    It has the batch axis of `input`, if that is given. `layer` is given if its objective takes an
    unknown batch axis to be the first; a later operator may yet show that to be wrong.
    """
    batch, channel, age = tag_of(tensor) or UNKNOWN
    if batch is None and input is not None and input.ndim == tensor.ndim:
        batch = (tag_of(input) or UNKNOWN)[0]
    if batch is None and sequence_first and tensor.ndim == 3:
        batch, channel = 1, 2 if channel is None else channel
    set_tag(tensor, (None if batch == channel else batch, channel, age))
    if layer and batch is None and tensor.ndim == 3:
        setattr(tensor, _ASSUMED, layer)


def is_sequence_first(model: nn.Module, name: str) -> bool:
    """Whether that module is, or lies in, one of torch's with `batch_first=False`."""
    parts = name.split(".") if name else []
    for depth in reversed(range(len(parts) + 1)):
        if isinstance(module := model.get_submodule(".".join(parts[:depth])), _SEQUENCES):
            return not any(getattr(part, "batch_first", False) for part in module.modules())
    return False


class Tracking(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.age = 0

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_dynamo_compiling():
            self.age += 1
            note(getattr(func, "__name__", ""), args, kwargs or {}, result, self.age)
        return result


def note(
    name: str, args: Sequence[object], kwargs: dict[str, Any], result: object, age: int
) -> None:
    """Tag what the operator `name` has returned."""
    if results := _dense(result if isinstance(result, tuple | list) else [result]):
        values = [*args, *kwargs.values()]
        inputs = _dense(t for v in values for t in (v if isinstance(v, tuple | list) else [v]))
        _follow_assumption(name, args, inputs, results)
        _follow_joining(name, inputs, results)
        for i, tensor in enumerate(results):
            if name == "multi_head_attention_forward" and tensor.ndim > 2:
                set_tag(tensor, (0, None, age) if i else (1, 2, age))  # the weights come second
            elif name in _RECURRENT and tensor.ndim == 3:
                set_tag(tensor, (int(bool(i) or args[-1] is not True), 2, age))
            else:
                set_tag(tensor, _tag(name.strip("_"), args, kwargs, inputs, tensor, age))


def _follow_assumption(name: str, args: Any, inputs: list[Tensor], results: list[Tensor]) -> None:
    if not (layers := [getattr(t, _ASSUMED) for t in inputs if hasattr(t, _ASSUMED)]):
        return
    is_attention = name == "multi_head_attention_forward"
    if not (is_attention or name in _RECURRENT):
        moves = name.strip("_") in _VIEWS | _RESHAPES | _PRODUCTS or name.endswith("_as")
        for tensor in (tensor for tensor in results if tensor.ndim == 3 and not moves):
            setattr(tensor, _ASSUMED, layers[0])
    elif hasattr(inputs[0], _ASSUMED) and (is_attention or args[-1] is not True):
        raise ValueError(
            f"The output of {layers[0]} goes on to a layer with batch_first=False, so its first "
            "axis is time, but its objective has taken that for the samples. Give attach "
            "pick=lambda output: output.transpose(0, 1)."
        )


def _follow_joining(name: str, inputs: list[Tensor], results: list[Tensor]) -> None:
    joined = next((getattr(t, _JOINED) for t in inputs if hasattr(t, _JOINED)), None)
    if name in ("cat", "concat", "concatenate") and all(t.ndim == 3 for t in inputs):
        total, parts = _sizes(results[0].shape), [_sizes(t.shape) for t in inputs]
        for axis in (0, 1):
            longest = max(part[axis] for part in parts)
            if 2 * longest > total[axis] > longest and axis != (tag_of(results[0]) or UNKNOWN)[1]:
                before = joined[1] if joined is not None and joined[0] == longest else 0
                joined = total[axis], total[axis] - longest + before
    if joined is not None:
        for tensor in results:
            if not isinstance(tensor, nn.Parameter):
                setattr(tensor, _JOINED, joined)


def _dense(values: Iterable[object]) -> list[Tensor]:
    tensors = [v for v in values if isinstance(v, Tensor) and not nn.parameter.is_lazy(v)]
    return [t for t in tensors if t.layout == torch.strided and not t.is_nested]


def _tag(
    name: str, args: Any, kwargs: Any, inputs: list[Tensor], result: Tensor, age: int
) -> Tag | None:
    last = result.ndim - 1
    if last < 1 or not inputs:
        return None
    source = inputs[1] if name == "addmm" else inputs[0]
    batch = (tag_of(source) or UNKNOWN)[0]
    if name in _FIRST:
        return (0, 1, age) if "conv" not in name or result.ndim == inputs[1].ndim else UNKNOWN
    if name in _LAST or (name in _PRODUCTS and isinstance(inputs[1], nn.Parameter)):
        shape = kwargs.get("normalized_shape", args[1] if len(args) > 1 else ())
        if "norm" not in name or isinstance(shape, int) or len(shape) == 1:
            return batch if batch != last else None, last, age
    if name in ("view_as", "expand_as", "reshape_as") and tag_of(inputs[-1]) is not None:
        return tag_of(inputs[-1])
    tagged = [(tensor, tag) for tensor in inputs if (tag := tag_of(tensor)) is not None]
    if not tagged:
        return None
    if name == "getitem" and isinstance(args[0], tuple | list):
        return tag_of(result)
    if name in _RESHAPES or name in ("view_as", "reshape_as"):
        return _reshaped(source, result)
    if name in _VIEWS and len(inputs) == 1 and is_alias(source, result):
        return _viewed(source, result)
    if name in _REDUCTIONS and result.ndim < source.ndim:
        return _reduced(source, args[1] if args[1:] else kwargs.get("dim", kwargs.get("axis")))
    if name in _PRODUCTS or name == "einsum":
        return _multiplied(name, inputs, result)
    return _carried(tagged, result)


def _sizes(values: Iterable[Any]) -> list[int]:
    """The compiler's symbolic sizes are read with no guard."""
    return [value if isinstance(value, int) else value.node.hint for value in values]


def _reshaped(source: Tensor, result: Tensor) -> Tag:
    """The channels stay with the axis that holds their innermost part."""
    batch, channel, age = tag_of(source) or UNKNOWN
    old, new = _sizes(source.shape), _sizes(result.shape)

    def moved(axis: int | None, whole: bool) -> int | None:
        if axis is None:
            return None
        step = math.prod(old[axis + 1 :])
        steps = [math.prod(new[i + 1 :]) for i in range(len(new))]
        found = [i for i, n in enumerate(new) if (steps[i], n) == (step, old[axis])]
        if not whole and not found:
            found = [i for i, n in enumerate(new) if steps[i] <= step < steps[i] * n]
        preferred = len(new) - 1 if axis == len(old) - 1 else axis
        return preferred if preferred in found else next(iter(found), None)

    return moved(batch, whole=True), moved(channel, whole=False), age


def _viewed(source: Tensor, result: Tensor) -> Tag:
    """An axis of a view is known by its stride."""
    batch, channel, age = tag_of(source) or UNKNOWN
    old, new = (
        list(zip(_sizes(t.stride()), _sizes(t.shape), strict=True)) for t in (source, result)
    )

    def moved(axis: int | None) -> int | None:
        if axis is None:
            return None
        found = [i for i, form in enumerate(new) if form == old[axis]]
        found = found or [i for i, (step, n) in enumerate(new) if step == old[axis][0] and n > 1]
        if not found and len(old) == len(new):  # a slice with a step
            return axis
        return axis if axis in found else next(iter(found[::-1]), None)

    batch, channel = moved(batch), moved(channel)
    return None if batch == channel else batch, channel, age


def _reduced(source: Tensor, dim: object) -> Tag:
    batch, channel, age = tag_of(source) or UNKNOWN
    dims = [dim] if isinstance(dim, int) else dim if isinstance(dim, tuple | list) else None
    if dims is None:
        return UNKNOWN
    left = [axis for axis in range(source.ndim) if axis not in [d % source.ndim for d in dims]]
    return (*(left.index(axis) if axis in left else None for axis in (batch, channel)), age)  # type: ignore[return-value]


def _multiplied(name: str, inputs: list[Tensor], result: Tensor) -> Tag:
    """Attention mixes positions, and leaves the channels of its values where they were."""
    left, right, last = inputs[0], inputs[-1], result.ndim - 1
    (batch, first, age), second = tag_of(left) or UNKNOWN, (tag_of(right) or UNKNOWN)[1]
    batch = batch if left.ndim == result.ndim and batch is not None and batch < last - 1 else None
    if name != "einsum" and second == right.ndim - 1:
        return batch, last, age
    if name != "einsum" and first == left.ndim - 2:
        return batch, last - 1, age
    return UNKNOWN


def _carried(tagged: list[tuple[Tensor, Tag]], result: Tensor) -> Tag:
    """Full-sized operands count before broadcast ones, and a residual stream before its branch."""
    size = _sizes(result.shape)
    alike = [(_sizes(t.shape) != size, tag[2], tag) for t, tag in tagged if t.ndim == result.ndim]
    tags = [tag for *_, tag in sorted(alike, key=lambda each: each[:2])]
    _, channel, age = next((tag for tag in tags if tag[1] is not None), UNKNOWN)
    return next((tag[0] for tag in tags if tag[0] not in (None, channel)), None), channel, age
