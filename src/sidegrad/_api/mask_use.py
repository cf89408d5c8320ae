"""Learn what a model of the user's own means by `attention_mask`, from what its attention gets.

In transformers it is true for valid tokens. Other models pass it on as torch's `key_padding_mask`,
which is true for padding, or as a causal mask, which says nothing of padding.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_ATTENTION = inspect.signature(F.multi_head_attention_forward)


def valid_by(key_padding_mask: Any) -> Any:
    """As floats, such a mask is added to the scores."""
    if not isinstance(key_padding_mask, Tensor):
        return key_padding_mask
    is_additive = key_padding_mask.is_floating_point()
    return key_padding_mask > -1e4 if is_additive else key_padding_mask == 0


class MaskUse:
    def __init__(self, model: nn.Module) -> None:
        is_transformers = any(
            c.__module__ == "transformers.modeling_utils" for c in type(model).__mro__
        )
        self.role = "padding" if is_transformers else None  # or "inverted", or "attention"
        self.has_attention = any(isinstance(m, nn.MultiheadAttention) for m in model.modules())

    def is_unclear(self, mask: Any) -> bool:
        return mask.ndim == 2 and (self.has_attention or mask.shape[0] == mask.shape[1])

    def learn(self, mask: Tensor, trial_call: Callable[[], Any], layer: str) -> None:
        with (watch := _AttentionWatch(mask)):
            if self.is_unclear(mask) and not mask.is_meta:
                trial_call()
        is_square = mask.ndim == 2 and mask.shape[0] == mask.shape[1] > 2 and not mask.is_meta
        if not watch.roles and is_square and _alike(mask != 0, torch.ones_like(mask).tril() != 0):
            raise ValueError(
                f"{layer}: the call's attention_mask is square and triangular, so it may be causal "
                "or may mark padding. If it is causal, pass mask=False to attach. If it marks "
                'padding, pass mask=sg.targets.Argument("attention_mask").'
            )
        self.role = min(
            watch.roles, key=("padding", "inverted", "attention").index, default="padding"
        )


class _AttentionWatch(TorchFunctionMode):
    """Compares values, since the mask is converted on its way."""

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        self.flags = mask != 0
        self.roles: set[str] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, given = kwargs or {}, {}
        if func is F.multi_head_attention_forward:
            given = _ATTENTION.bind(*args, **kwargs).arguments
        elif func is F.scaled_dot_product_attention:
            given = {"attn_mask": kwargs.get("attn_mask", args[3] if len(args) > 3 else None)}
        padding, pairs = given.get("key_padding_mask"), given.get("attn_mask")
        if padding is not None and _alike(valid := valid_by(padding), self.flags):
            self.roles.add(
                "padding" if torch.equal(valid.to(self.flags), self.flags) else "inverted"
            )
        if pairs is not None and pairs.shape[-2:] == self.flags.shape and pairs.shape[-2] > 1:
            first = pairs.reshape(-1, *self.flags.shape)[0]
            if _alike(first != 0, self.flags) and self.flags.any() and not self.flags.all():
                self.roles.add("attention")
        return func(*args, **kwargs)


def _alike(first: Tensor, second: Tensor) -> bool:
    """Whether two masks are equal or opposite."""
    first = first.to(second.device)
    return torch.equal(first, second) or torch.equal(~first, second)
