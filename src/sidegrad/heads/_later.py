"""Heads that are made like later layers of the model."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._layout import channels_first
from sidegrad._resizing import averaged, interpolated
from sidegrad._text import describe, label, nearest
from sidegrad._torch.axis_tags import UNKNOWN, Tracking, tag_of
from sidegrad._torch.sizing import has_no_size
from sidegrad._torch.trial import trial
from sidegrad.heads._layer import Pointwise
from sidegrad.heads._mlp import MLP
from sidegrad.heads._residual import residual_heads


def from_later_layers(
    model: nn.Module,
    layers: Sequence[str],
    outputs: int,
    *args: object,
    depth: int | None = None,
    form: str = "copies",
    **kwargs: object,
) -> dict[str, nn.Module]:
    """Heads that are made like `depth` later layers, taken at even steps up to the last.

    `layers` are names, in the order in which `model(*args, **kwargs)` runs them. Each must map one
    tensor to one tensor. The depth falls to half towards the output, and a head ends in a linear
    map to `outputs`.

    `form="copies"` works for any layers, with depth 2 by default. Each but the last gets a head of
    fresh copies. Where layers are left out, a resizing and a linear map make the shapes fit.

    `form="auglocal"` is that of Ma et al. 2024, for conv nets, with depth 3 by default. A head has
    residual blocks as wide as the later layers, with the strides inside, and then the global mean.
    The last `depth + 1` layers get no head: they train together, on the task's loss.

    >>> model = nn.Sequential(*(nn.Conv2d(n, 2 * n, 3, 2) for n in (1, 2, 4)))
    >>> heads = from_later_layers(model, ["0", "1", "2"], 10, torch.ones(2, 1, 31, 31), depth=1)
    >>> list(heads), heads["0"](torch.ones(2, 2, 15, 15)).shape
    (['0', '1'], torch.Size([2, 10]))
    """
    _checks.one_of(form, ("copies", "auglocal"), "form")
    depth = (2 if form == "copies" else 3) if depth is None else _checks.count(depth, "depth")
    modules = dict(model.named_modules(remove_duplicate=False))
    for name in layers:
        if name not in modules:
            raise ValueError(
                f'"{name}" matches no module. Nearest names: {nearest(name, modules)}.'
            )
    forms, heads = _forms(model, {name: modules[name] for name in layers}, args, kwargs), {}
    with torch.random.fork_rng([]):
        if form == "auglocal":
            beside = next(model.parameters())
            found = residual_heads({name: each[1] for name, each in forms.items()}, outputs, depth)
            return {name: head.to(beside.device, beside.dtype) for name, head in found.items()}
        for i, name in enumerate(layers[:-1]):
            left, share = len(layers) - 1 - i, 1 - i / max(len(layers) - 2, 1) / 2
            count = min(left, max(1, round(depth * share)))
            parts: list[nn.Module] = []
            before = name
            for later in (layers[i + round(k * left / count)] for k in range(1, count + 1)):
                given, wanted = forms[before][1], forms[later][0]
                axis = _channel_dim(given)
                if given.shape[1:] != wanted.shape[1:]:
                    parts.append(_Fitting(given, wanted, axis))
                parts.append(_afresh(modules[later]))
                before = later
            last = _channel_dim(forms[before][1])
            heads[name] = nn.Sequential(*parts, MLP(outputs, (), channel_dim=last))
    return dict(heads)


def _channel_dim(output: Tensor) -> int | None:
    channel = (tag_of(output) or UNKNOWN)[1]
    return None if output.ndim < 3 else -1 if channel == output.ndim - 1 else channel


class _Fitting(nn.Module):
    """Gives one layer's output the channels, and the size, of another one's input."""

    def __init__(self, given: Tensor, wanted: Tensor, channel_dim: int | None) -> None:
        super().__init__()
        ours, theirs = (channels_first(t, channel_dim).shape for t in (given, wanted))
        if len(ours) != len(theirs):
            raise ValueError(
                f"An output of {tuple(given.shape)} cannot be fitted to a later layer's input of "
                f"{tuple(wanted.shape)}. Give layers that all work on maps, or all on tokens."
            )
        self.channel_dim = channel_dim
        self.ratios = [new / old for old, new in zip(ours[2:], theirs[2:], strict=True)]
        self.linear = None if ours[1] == theirs[1] else Pointwise(theirs[1])

    def forward(self, output: Tensor) -> Tensor:
        maps = channels_first(output, self.channel_dim)
        size = [max(1, round(n * r)) for n, r in zip(maps.shape[2:], self.ratios, strict=True)]
        maps = (averaged if max(self.ratios, default=1) <= 1 else interpolated)(maps, size)
        if self.linear is not None:
            if has_no_size(self.linear.weight):
                self.linear.size((self.linear.rows or 0, maps.shape[1]), maps)
            maps = self.linear.transform(maps)
        return maps.movedim(1, self.channel_dim or 1)


def _forms(
    model: nn.Module, layers: dict[str, nn.Module], args: object, kwargs: object
) -> dict[str, tuple[Tensor, Tensor]]:
    """Each layer's input and output, with no values."""
    seen: dict[nn.Module, Any] = {}

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        both = (*inputs, output)
        seen[module] = [t.to("meta") if isinstance(t, Tensor) else t for t in both]

    with ExitStack() as undo:
        args, kwargs = undo.enter_context(trial([model], (args, kwargs)))
        for module in layers.values():
            undo.enter_context(module.register_forward_hook(note))
        with torch.no_grad(), Tracking():
            model(*args, **kwargs)
    for name, module in layers.items():
        both = seen.get(module, [])
        if len(both) != 2 or not all(isinstance(each, Tensor) for each in both):
            found = ", ".join(map(describe, both)) or "that it never ran"
            raise ValueError(f"Expected {label(name)} to map a tensor to a tensor, found {found}.")
    if list(seen) != list(layers.values()):
        raise ValueError("Expected the layers in the order in which the model runs them.")
    return {name: seen[module] for name, module in layers.items()}


def _afresh(module: nn.Module) -> nn.Module:
    """A copy that is initialised anew, as far as its parts know how."""
    twin = copy.deepcopy(module).requires_grad_()
    for part in twin.modules():
        getattr(part, "reset_parameters", getattr(part, "_reset_parameters", lambda: None))()
    return twin
