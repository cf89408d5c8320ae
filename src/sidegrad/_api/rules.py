"""Check feedback rules, and fit them to their layers."""

from collections.abc import Mapping
from functools import partial
from itertools import chain

from torch import Tensor, nn

from sidegrad._engine.site import Site
from sidegrad._reach.projections import projection_route, projection_weight
from sidegrad._reach.rule import Rule
from sidegrad._reach.torch_layers import weight_shape
from sidegrad._torch.precision import can_have_gradient
from sidegrad._torch.sizing import converted, has_no_size


def check_rule(rule: object, layer: str) -> None:
    if isinstance(rule, type) and issubclass(rule, Rule):
        name = rule.__name__
        raise TypeError(
            f"{layer}: expected a feedback rule, found the class {name}. Pass {name}()."
        )
    if not isinstance(rule, Rule):
        raise TypeError(
            f"{layer}: expected a rule from sg.feedback, found {type(rule).__name__}. For a "
            "matrix of your own, pass sg.feedback.Fixed(matrix)."
        )


def fit_rule(site: Site, rule: Rule) -> None:
    """Place `rule` beside its layer, and size it if the layer has a size."""
    projects = site.projection_route() is not None
    if rule._replaces_weight and site.stock_route() is None and not projects:
        raise TypeError(
            f"{site.label}: {type(rule).__name__} needs a conv or linear layer, found a "
            f"{type(site.module).__name__}. Select those layers, as in "
            "feedback={(nn.Linear, nn.MultiheadAttention): rule}, or use Direct."
        )
    if type(rule).matrix is Rule.matrix and rule._replaces_weight:
        raise TypeError(f"{site.label}: {type(rule).__name__} must define matrix(weight).")
    rule._layer = site.name
    parameters = chain(site.module.parameters(), site.model.parameters())
    like = next((p for p in parameters if can_have_gradient(p)), None)
    if like is None or like.is_meta:
        return
    for owner in rule.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            floating = has_no_size(buffer) or can_have_gradient(buffer)
            move = partial(Tensor.to, device=like.device, dtype=like.dtype if floating else None)
            setattr(owner, name, converted(buffer, move))
    if not rule._replaces_weight:
        return
    if projection_route(site.module) is not None:
        weight = projection_weight(site.module)
        rule._ask(rule._size, weight.shape, weight)
    elif (shape := weight_shape(site.module)) is not None:
        own = dict(site.module.named_parameters(recurse=False))
        rule._ask(rule._size, shape, own.get("weight", like))


def attention_around(
    modules: Mapping[str, nn.Module], rules: Mapping[str, Rule]
) -> dict[str, nn.Module]:
    """The attention layers whose `out_proj` has a rule. They must be made to call it."""
    parents = {name.rpartition(".")[0] for name in rules if name.rpartition(".")[2] == "out_proj"}
    return {
        name: modules[name]
        for name in parents
        if type(modules[name]).forward is nn.MultiheadAttention.forward
    }
