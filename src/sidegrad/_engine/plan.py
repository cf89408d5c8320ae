"""What a site's runs need to know, decided once.

Each plan is kept with a signature of all that it has read, and is built again when that differs.
So nothing has to clear a plan, and whatever a program changes takes effect in its next call.
"""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from sidegrad import _protocol
from sidegrad._engine.decisions import Plan, Route
from sidegrad._engine.site import Site
from sidegrad._protocol import Objective, Traits, traits_of
from sidegrad._reach.conv_linear import Wiring
from sidegrad._reach.torch_layers import op_of, signature_of_layer
from sidegrad._resizing import can_pool
from sidegrad._torch import private
from sidegrad._torch.sizing import has_no_size
from sidegrad._torch.snapshots import Snapshot

Rules = Mapping[nn.Module, nn.Module]  # the feedback rules, by their layers

_MOST_FORMS = 64  # of a plan's inputs, since sizes may change in every call
_WATCHED = (*Traits._fields, "needs_forward")


def route_of(site: Site) -> Route:
    """It is checked at each run, since a model may change a conv's dilation between two."""
    state, layer = site.state, signature_of_layer(site.module)
    signature, kept = (state.own_forward, layer), state.route
    if kept is None or layer is None or kept[0] != signature:
        kept = state.route = signature, new_route(site)
    return kept[1]


def new_route(site: Site) -> Route:
    stock, is_local = site.stock_route(), site.reach == "layer"
    if site.replaces_weight and stock is None and site.projection_route() is None:
        raise TypeError(
            f"{site.label} has become a {type(site.module).__name__} since attach, and its "
            "feedback rule needs a conv or linear layer. Call net.remove(), and attach again."
        )
    splits = is_local and stock is not None and site.pick is None
    op = op_of(site.module, stock)
    return Route(stock, op, splits, is_local and not splits, site.replaces_weight)


def plan_of(site: Site, rules: Rules) -> Plan:
    plan = site.state.plan
    is_plain_call = not private.transforms_active()
    if (
        plan is not None
        and plan.snapshot is not None
        and is_plain_call
        and plan.snapshot.is_current()
    ):
        return plan
    assert site.objective is not None
    plan = new_plan(site.objective, rules, site.needs.wants_layer, is_kept=is_plain_call)
    pools = (
        plan.formulas is not None and plan.shrink is not None and hasattr(site.objective, "_grid")
    )
    if pools and site.reach != "isolated" and site.pick is None and site.rule is None:
        grid_for = partial(_grid_for, site.objective, {})
        wiring = Wiring(copies=True, grid_for=grid_for, upstream=site.reach == "upstream")
        plan = plan._replace(pooling=wiring)
    site.state.plan = None if plan.snapshot is None else plan
    return plan


def new_plan(objective: Objective, rules: Rules, wants_layer: bool, is_kept: bool) -> Plan:
    parts, tensors = _contents(objective, rules)
    owners: Sequence[object] = parts or [objective]
    is_sized = not any(map(has_no_size, tensors))
    devices = {tensor.device for tensor in tensors}
    has_state = any(map(_protocol.has_state, parts))
    # An objective with the layer may send a gradient straight to its weights.
    needs_forward = wants_layer or any(map(_protocol.needs_forward, owners))
    scheduled = [(part, name) for part in parts for name in _protocol.scheduled_in(part)]
    plan = Plan(
        traits_of(objective),
        tensors,
        trained=[tensor for tensor in tensors if tensor.requires_grad],
        size=sum(map(Tensor.numel, tensors)) if is_sized else 0,
        device=next(iter(devices), None),
        has_state=has_state,
        needs_forward=needs_forward,
        # Backward visits the layers in reverse, but buffers must be updated in forward order.
        may_wait=is_sized and len(devices) < 2 and not (has_state or needs_forward),
        scheduled=([part for part, _ in scheduled], [name for _, name in scheduled]),
        shrink=_protocol.shrinker_of(objective),
    )
    if not (is_kept and is_sized and all(tensor.is_leaf for tensor in tensors)):
        return plan
    ours = list(filter(_is_plain_built_in, parts))
    others = [part for part in owners if part not in ours]
    plan = plan._replace(snapshot=Snapshot(parts, tensors, ours, others, _WATCHED))
    if objective in ours and not private.is_observed(*parts):
        return plan._replace(checked={}, formulas={})
    return plan


def form_of(output: Tensor, target: object) -> Hashable | None:
    """All that a built-in's checks read of its inputs. None for a target that is no tensor."""
    if type(target) is Tensor:
        return output.shape, output.dtype, output.device, target.shape, target.dtype
    return (output.shape, output.dtype, output.device) if target is None else None


def keep_form(known: dict[Hashable, Any], form: Hashable, value: object) -> None:
    if len(known) >= _MOST_FORMS:
        known.clear()
    known[form] = value


def _contents(objective: Objective, rules: Rules) -> tuple[list[nn.Module], list[Tensor]]:
    if not isinstance(objective, nn.Module):
        return [], []
    inner = [rules[part] for part in private.modules_in(objective) if part in rules]
    parts, parameters, buffers = private.contents(objective, *inner)
    return parts, parameters + buffers


def _is_plain_built_in(part: nn.Module) -> bool:
    """Not a subclass, nor a sum of objectives: those may read anything."""
    is_ours = type(part).__module__.startswith("sidegrad.")
    return is_ours and not hasattr(part, "_holds_objectives")


def _grid_for(objective: Any, known: dict[int, Any], output: Tensor) -> tuple[int, int] | None:
    """Called within a conv's Function. None unless pooling makes `output` smaller."""
    _, channels, height, width = output.shape
    if channels not in known:
        known[channels] = objective._grid(output)
    grid: tuple[int, int] | None = known[channels]
    if grid is None or height * width <= grid[0] * grid[1]:
        return None
    return grid if output.is_cpu or can_pool(output, grid) else None
