"""Check feedback rules, and fit them to their layers."""

from itertools import chain

from sidegrad._routes.rule import Rule
from sidegrad._routes.site import Site
from sidegrad._routes.torch_layers import weight_shape
from sidegrad._torch.precision import can_have_gradient
from sidegrad._torch.sizing import converted


def check_rule(rule: object, layer: str) -> None:
    if isinstance(rule, type) and issubclass(rule, Rule):
        name = rule.__name__
        raise TypeError(
            f"{layer}: expected a feedback rule, found the class {name}. Pass {name}()."
        )
    if not isinstance(rule, Rule):
        raise TypeError(
            f"{layer}: expected a rule from sidegrad.feedback, found {type(rule).__name__}. For a "
            "matrix of your own, pass sidegrad.feedback.Fixed(matrix)."
        )


def fit_rule(site: Site, rule: Rule) -> None:
    """Place `rule` beside its layer, and size it if the layer has a size."""
    if rule._replaces_weight and site.stock_route() is None:
        raise TypeError(
            f"{site.label}: {type(rule).__name__} needs a conv or linear layer with torch's own "
            f"forward, found a {type(site.module).__name__} with another. Select those layers, as "
            "in feedback={nn.Linear: rule}, or use Direct."
        )
    rule._layer = site.name
    parameters = chain(site.module.parameters(), site.model.parameters())
    like = next((p for p in parameters if can_have_gradient(p)), None)
    if like is None or like.is_meta:
        return
    for name, buffer in rule.named_buffers():
        setattr(rule, name, converted(buffer, lambda t: t.to(like.device, like.dtype)))
    if rule._replaces_weight and (shape := weight_shape(site.module)) is not None:
        rule._ask(rule._size, shape, like)
