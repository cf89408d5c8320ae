"""What a module suggests about the axes of its output."""

import warnings
from dataclasses import dataclass

from torch import Tensor, nn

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
