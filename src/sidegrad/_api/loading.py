"""Load a stored state whole, or not at all."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sidegrad._protocol import is_built_in
from sidegrad._text import describe
from sidegrad._torch.randomness import StoredGenerator
from sidegrad._torch.sizing import LazyModule, unsized_in

STATE_FORMAT = 1


def refuse_bare_keys(model: nn.Module, state: Mapping[str, object]) -> None:
    """With `strict=False`, such a state would load nothing, and say nothing."""
    if not isinstance(state, Mapping):
        return
    own = model.state_dict(keep_vars=True)
    bare = [key for key in state if key in own and key != "_extra_state"]
    if bare and not any(f"model.{key}" in state for key in own):
        raise RuntimeError(
            f'The state has the keys of the bare model, such as "{bare[0]}". Nothing was loaded. '
            "Call net.model.load_state_dict(state)."
        )


def refuse_misfits(net: nn.Module, state: Mapping[str, Any], prefix: str, *_: object) -> None:
    """Check the format, the heads and the matrices. This runs before any tensor is loaded."""
    if (found := int(state.get(f"{prefix}_extra_state", STATE_FORMAT))) != STATE_FORMAT:
        raise ValueError(
            f"Expected a state of format {STATE_FORMAT}, found format {found}. Upgrade sidegrad "
            "to load it."
        )
    widths = _input_widths(net)
    for group in ("objectives", "feedback"):
        for path, part in net.get_submodule(group).named_modules(prefix=prefix + group):
            misfits = _misfits(part, path, state), _unfit_parts(part, path, state, widths.get(part))
            if (misfit := next(chain(*misfits), None)) is not None:
                name, expected = misfit
                raise RuntimeError(
                    f'Expected {expected} as "{path}.{name}", found '
                    f"{describe(state[f'{path}.{name}'])}. Nothing was loaded. Attach as you did "
                    "when the state was saved, and check that its file is whole."
                )


def _misfits(part: nn.Module, path: str, state: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """The entries of `part` that do not fit it, each with what was expected."""
    if isinstance(part, StoredGenerator) and f"{path}._extra_state" in state:
        try:
            StoredGenerator().set_extra_state(state[f"{path}._extra_state"])
        except (RuntimeError, TypeError, AttributeError):
            yield "_extra_state", f"a generator's state of {describe(part.get_extra_state())}"
    for name, own in (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)):
        stored = state.get(f"{path}.{name}")
        if not isinstance(stored, Tensor) or is_lazy(stored):
            continue
        if not is_lazy(own):
            is_other = isinstance(part, LazyModule) and own.numel() and own.shape != stored.shape
            if is_other and not part._can_take(stored.shape):  # type: ignore[operator]
                yield name, f"the shape {tuple(own.shape)}"
        elif stored.shape != (0,):
            axis = int(name == "weight" and getattr(part, "transposed", False) is True)
            rows = _declared_rows(part, stored.shape, axis)
            if rows is not None and stored.shape[axis : axis + 1] != (rows,):
                yield name, f"a size of {rows} along axis {axis}"


def _unfit_parts(
    part: nn.Module, path: str, state: Mapping[str, object], channels: int | None
) -> Iterator[tuple[str, str]]:
    """The stored tensors of a head with no size yet that do not fit each other."""
    if not any(True for _ in unsized_in(part)):
        return
    names = [*part.state_dict(keep_vars=True)]
    stored = {name: state.get(f"{path}.{name}") for name in names}
    shapes = {n: t.shape for n, t in stored.items() if isinstance(t, Tensor) and not is_lazy(t)}
    if "weight" in shapes and not getattr(part, "transposed", False):
        for name in shapes.keys() & {"bias", "running_mean", "running_var"}:
            if shapes[name] != shapes["weight"][:1]:
                yield name, f"the shape {tuple(shapes['weight'][:1])}, as its weight has,"
    if hasattr(part, "stored_misfits"):
        sized = {name: shape for name, shape in shapes.items() if shape != (0,)}
        yield from part.stored_misfits(sized, channels)  # type: ignore[operator]


def _input_widths(net: Any) -> dict[nn.Module, int]:
    """The channels that each built-in's head reads, where its layer says how many it gives."""
    widths = {}
    for site in net._sites:
        head = getattr(site.objective, "head", None)
        is_plain = site.pick is None and site.stock_route() is not None
        reads_output = is_built_in(site.objective) and hasattr(site.objective, "is_settled")
        if is_plain and reads_output and isinstance(head, nn.Module):
            stated = [getattr(each, "channel_dim", None) for each in (site.objective, head)]
            if stated == [None, None]:
                widths[head] = (
                    getattr(site.module, "out_channels", None) or site.module.out_features
                )
    return widths


def _declared_rows(part: Any, shape: torch.Size, axis: int) -> int | None:
    if isinstance(part, LazyModule):
        return part._rows_for(shape)
    if isinstance(part, nn.Linear):
        return part.out_features
    is_conv = type(part).__module__ == nn.Conv2d.__module__
    return part.out_channels // (part.groups if axis else 1) if is_conv else None


@contextmanager
def undone_on_error(net: nn.Module, state: Mapping[str, object], assign: bool) -> Iterator[None]:
    """Put the net back if loading `state` fails. One that plainly fits needs no copy for that."""
    before = net.state_dict(keep_vars=True)
    unsized = dict(unsized_in(net))
    fits = isinstance(state, Mapping) and state.keys() == before.keys()
    if fits and all(_same_form(own, state[key], key in unsized) for key, own in before.items()):
        yield
        return
    blanks = [(t, type(t), dict(vars(t))) for t in unsized.values()]
    for key, value in before.items():
        if not isinstance(value, Tensor):
            before[key] = copy.deepcopy(value)
        elif not assign and not is_lazy(value):
            before[key] = value.detach().clone()
    try:
        yield
    except Exception:
        for tensor, kind, attributes in blanks:
            tensor.data = torch.empty(0, device=tensor.device, dtype=tensor.dtype)
            tensor.__class__ = kind
            vars(tensor).update(attributes)
        sized = type(before)((key, value) for key, value in before.items() if key not in unsized)
        vars(sized).update(vars(before))  # the modules' versions
        nn.Module.load_state_dict(net, sized, strict=False, assign=assign)
        for key, tensor in unsized.items():
            path, _, name = key.rpartition(".")
            setattr(net.get_submodule(path), name, tensor)
        raise


def _same_form(own: object, stored: object, unsized: bool) -> bool:
    if not isinstance(own, Tensor) or not isinstance(stored, Tensor) or is_lazy(stored):
        return False
    return not stored.is_meta and (unsized or own.shape == stored.shape)
