"""The axes of a layer's output: its samples, its channels and its positions."""

from torch import Tensor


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
                "for the second."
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


def mean_or_zero(values: Tensor) -> Tensor:
    """The mean. An empty batch gives zero."""
    return values.mean() if values.numel() else values.sum()
