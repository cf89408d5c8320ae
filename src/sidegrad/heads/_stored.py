"""Find the tensors of a stored head that do not fit each other, or the layer that it reads."""

from collections.abc import Iterator, Mapping

from torch import nn

from sidegrad.heads._norm import Norm

Shapes = Mapping[str, tuple[int, ...]]  # of the stored tensors that have a size, by their names
Misfits = Iterator[tuple[str, str]]  # each name, with what was expected


def chain_misfits(
    layers: list[tuple[str, nn.Module]], shapes: Shapes, channels: int | None, pooled_at: str
) -> Misfits:
    """`layers` run one after another, on `channels` if that is known.

    The layer `pooled_at` gets several cells of each channel.
    """
    for name, layer in layers:
        if isinstance(layer, Norm):
            for key, shape in shapes.items():
                if key.startswith(f"{name}.") and shape and channels not in (None, shape[0]):
                    yield key, f"the shape ({channels},)"
        elif len(shape := shapes.get(key := f"{name}.weight".lstrip("."), ())) > 1:
            if channels and (shape[1] % channels if name == pooled_at else shape[1] != channels):
                yield key, f"a weight for {channels} input channels"
            if any(size not in (1, 3) for size in shape[2:]):
                yield key, "a kernel of 3"
            channels = shape[0]
