"""The axes of a layer's output: its samples, its channels and its positions."""

from typing import Any

import torch
from torch import Tensor

from sidegrad.objectives._masks import valid_in


def channels_first(output: Tensor, channel_dim: int | None) -> Tensor:
    """View `output` as (samples, channels, *positions)."""
    shape = tuple(output.shape)
    if output.ndim < 2:
        raise ValueError(
            f"Expected an output with a batch axis and a channel axis, found shape {shape}. "
            "Call the model on a batch."
        )
    if channel_dim is None:
        if output.ndim == 3:
            raise ValueError(
                f"An output of shape {shape} may be (batch, channels, length) or (batch, tokens, "
                "features). Give the objective channel_dim=1 for the first, or channel_dim=-1 "
                "for the second. If it is (batch, views, features), put the views on the batch "
                "axis with pick=lambda y: y.flatten(0, 1), and repeat each label for its views."
            )
        return output
    if not 0 < abs(channel_dim) < output.ndim:
        raise ValueError(
            f"Expected channel_dim to name an axis after the batch axis, found {channel_dim} for "
            f"an output of shape {shape}. Conv maps have channel_dim=1 and tokens channel_dim=-1."
        )
    return output.movedim(channel_dim, 1)


def samples_of(output: Tensor) -> int:
    """The size of the batch, once `output` is seen to be one."""
    return len(channels_first(output, channel_dim=1))


def valid_beside(output: Tensor, mask: Any, channel_dim: int | None) -> Tensor | None:
    """The user's `mask`, laid out to broadcast with `output` as that is."""
    if mask is None:
        return None
    if channel_dim is None and output.ndim == 3:  # the mask's length tells, unless both fit
        fits = [
            axis for axis in (1, -1) if torch.as_tensor(mask).shape[1:] != (output.shape[axis],)
        ]
        channel_dim = fits[0] if fits else None
    valid = valid_in(channels_first(output, channel_dim), mask)
    return None if valid is None else valid.movedim(1, channel_dim or 1)
