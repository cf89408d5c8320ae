"""With `inplace=True`, a call of the model is a call of its wrapper."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from sidegrad._api.tap import Attachment, Tap, own_forward, taps_on
from sidegrad._engine.current import Serving
from sidegrad._engine.site import bare_site
from sidegrad._engine.views import Views
from sidegrad._text import describe
from sidegrad._torch.compiling import entry_point

THROUGH_MODEL = "through the model"  # in place of a step: its forward is calling the wrapper

_KEYWORDS = "local_target", "local_scale", "return_local_loss", "local_portions", "local_arguments"


class ModelTap(Tap):
    """Replaces the model's own forward. It keeps the wrapper alive."""

    def __init__(self, net: nn.Module, model: nn.Module, attachment: Attachment) -> None:
        self.net = net
        super().__init__(bare_site("", model, model, own_forward(model)), attachment)

    @entry_point
    def __call__(self, *args: object, **kwargs: object) -> Any:
        is_outermost = len(self.current.steps) == 1 and self.attachment.is_in_place
        if is_outermost and (torch.is_grad_enabled() or _is_for_wrapper(args, kwargs)):
            with Serving(self.current, THROUGH_MODEL):
                return self.net(*args, **kwargs)
        return self.site.forward(*args, **kwargs)

    def _function(self) -> Callable[..., Any]:
        """A trainer may take the function out of a forward, and bind it to the model itself."""
        reference = weakref.ref(self)

        @entry_point
        def forward(bound: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(bound, nn.Module):
                return bound(*args, **kwargs)
            if (tap := reference()) is not None and bound is tap.site.module:
                return tap(*args, **kwargs)
            return type(bound).forward(bound, *args, **kwargs)  # a copy of that model

        forward.__name__ = "__call__"
        return forward


def _is_for_wrapper(args: tuple[object, ...], kwargs: dict[str, Any]) -> bool:
    has_views = any(isinstance(value, Views) for value in (*args, *kwargs.values()))
    return has_views or any(keyword in kwargs for keyword in _KEYWORDS)


def remove(model: nn.Module) -> nn.Module:
    """Remove all that is attached to `model`, and return it. No wrapper need be at hand.

    >>> import sidegrad as sg
    >>> model = nn.Linear(2, 2)
    >>> _ = sg.attach(model, lambda y, _: y.sum(), inplace=True)
    >>> "forward" in vars(remove(model))
    False
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected an nn.Module as the model, found {describe(model)}.")
    taps = [tap for module in model.modules() for tap in taps_on(module)]
    own = getattr(model, "_attachment", None)
    for attachment in {tap.attachment for tap in taps}:
        attachment.end("was removed")
    return model.get_submodule("model") if isinstance(own, Attachment) else model
