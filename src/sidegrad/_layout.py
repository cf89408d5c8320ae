"""The axes of a layer's output: its samples, its channels and its positions."""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._masks import valid_in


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


_CHANNELS_FIRST = ("out_channels", "num_features", "num_channels")
_CHANNELS_LAST = ("out_features", "embedding_dim", "embed_dim", "hidden_size", "nf")
_SEQUENCES = (nn.TransformerEncoderLayer, nn.TransformerDecoderLayer, nn.MultiheadAttention)
_STACKS = (nn.TransformerEncoder, nn.TransformerDecoder)


@dataclass(frozen=True)
class Axes:
    """The widths of the layers in a module, by where those put their channels."""

    first: tuple[int, ...]
    last: tuple[int, ...]
    is_linear: bool
    sequence_first: bool

    @staticmethod
    def of(module: nn.Module) -> "Axes":
        parts = [vars(part) for part in module.modules()]
        first = [part.get(name) for part in parts for name in _CHANNELS_FIRST]
        last = [part.get(name) for part in parts for name in _CHANNELS_LAST]
        shapes = [part.get("normalized_shape") for part in parts]
        last += [shape[-1] for shape in shapes if isinstance(shape, tuple) and shape]
        last += [2 * m.hidden_size for m in module.modules() if isinstance(m, nn.RNNBase)]
        sequences = isinstance(module, (*_SEQUENCES, *_STACKS, nn.RNNBase))
        batch_first = any(part.get("batch_first") for part in parts)
        a, b = (tuple({w for w in each if isinstance(w, int)}) for each in (first, last))
        return Axes(a, b, isinstance(module, nn.Linear), sequences and not batch_first)

    def channel_dim(self, output: Tensor) -> int | None:
        """1 or -1, or None where the module does not tell."""
        if output.ndim < 3:
            return None
        if self.is_linear:
            return -1
        if any(output.shape[1] == width for width in self.first):
            return 1
        return -1 if any(output.shape[-1] == width for width in self.last + self.first) else None

    def warn(self, layer: str, output: Tensor, assumes_first: bool) -> None:
        shape = tuple(output.shape)
        if self.sequence_first and output.ndim == 3:
            warnings.warn(
                f"{layer} has batch_first=False, so the batch axis of its output {shape} is 1, "
                "but its objective takes axis 0 for the samples. Put the batch first with a "
                "function as pick, such as pick=lambda y: y.transpose(0, 1).",
                stacklevel=2,
            )
        elif assumes_first and output.ndim > 3 and self.channel_dim(output) == -1:
            warnings.warn(
                f"{layer} seems to put the channels of its output {shape} last, but its objective "
                "takes axis 1 for them. Give the objective channel_dim=-1, or channel_dim=1 if "
                "that is right.",
                stacklevel=2,
            )


class FollowsAxes:
    """A part of an objective whose channel axis, unless stated, is the one its layer suggests."""

    channel_dim: int | None = None
    _axes: Axes | None = None

    def _channel_dim(self, output: Tensor) -> int | None:
        stated = self.channel_dim is not None or self._axes is None
        return self.channel_dim if stated else self._axes.channel_dim(output)  # type: ignore[union-attr]
