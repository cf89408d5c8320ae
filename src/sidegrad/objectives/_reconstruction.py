"""Objectives that keep the input recoverable from the output."""

from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._kernels.labels import IGNORED_LABEL
from sidegrad._text import describe
from sidegrad.objectives._contrastive import SupCon
from sidegrad.objectives._heads import ConvProjection, Head, Layer, check_head, head_maps
from sidegrad.objectives._layout import samples_of, valid_beside
from sidegrad.objectives._masks import valid_in, valid_mean, zeroed
from sidegrad.objectives._resizing import interpolated, nearest
from sidegrad.objectives._sum import WeightedSum

_HIDDEN_CHANNELS = 12


class Reconstruction(nn.Module):
    """Decode the target, a batch of images, from the output: `loss(decoder(output), target)`.

    "bce" needs images within [0, 1], and "mse" takes any. The default decoder resizes the maps to
    the image, then applies a conv to 12 channels, BatchNorm, ReLU and a conv to the image's
    channels; for "bce" it ends in a sigmoid. Where output and image differ in their number of
    position axes, it is one linear map. Your own `decoder` returns the finished image.
    """

    def __init__(
        self,
        decoder: Head | None = None,
        *,
        loss: Literal["bce", "mse"] = "bce",
        channel_dim: int | None = None,
    ) -> None:
        super().__init__()
        check_head(decoder, channel_dim, "decoder")
        self.loss = _checks.one_of(loss, ("bce", "mse"), "loss")
        self.decoder = _Decoder(channel_dim) if decoder is None else decoder

    def prepare_local(self, output: Tensor, target: Any) -> None:
        samples = samples_of(output)
        fits = isinstance(target, Tensor) and target.ndim > 1 and len(target) == samples
        if not fits or not target.is_floating_point():
            raise ValueError(
                f"Expected {samples} floating-point images as the target, found "
                f"{describe(target)}. Pass them as in net(x, local_target=images)."
            )
        if isinstance(self.decoder, _Decoder):
            self.decoder.size(output, target)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        if isinstance(self.decoder, _Decoder):
            decoded, valid = self.decoder(output, target, mask)
            decoded = decoded.sigmoid() if self.loss == "bce" else decoded
        else:
            valid = valid_beside(output, mask, None)
            decoded = self.decoder(zeroed(output, valid))
            if valid is not None and valid.shape[1] == 1:  # else the channels come last
                valid = _for_images(valid, target)
        if decoded.shape != target.shape:
            raise ValueError(
                f"Expected the decoder to return the target's shape {tuple(target.shape)}, found "
                f"{tuple(decoded.shape)}. Resize in the decoder."
            )
        loss = F.binary_cross_entropy if self.loss == "bce" else F.mse_loss
        if valid is None:
            return loss(decoded, target.to(decoded), reduction="mean" if len(target) else "sum")
        return valid_mean(loss(decoded, zeroed(target.to(decoded), valid), reduction="none"), valid)

    def extra_repr(self) -> str:
        return f"loss={self.loss!r}"


class _Decoder(nn.Module):
    def __init__(self, channel_dim: int | None) -> None:
        super().__init__()
        self.channel_dim = channel_dim
        self.first, self.norm, self.last = Layer(8, bias=False), Layer(0, constant=1), Layer(9)

    def size(self, output: Tensor, images: Tensor) -> None:
        maps = head_maps(output, self.channel_dim)
        if maps.ndim == images.ndim > 2:
            self.first.size_for(maps, _HIDDEN_CHANNELS)
            self.norm.size((_HIDDEN_CHANNELS,), maps)
            self.last.size_for(maps, images.shape[1], _HIDDEN_CHANNELS)
        else:
            self.last.size((images.shape[1:].numel(), maps.shape[1:].numel()), maps)
            for unused in (self.first, self.norm):
                unused.size((0,), maps)
                unused.requires_grad_(False)

    def forward(self, output: Tensor, images: Tensor, mask: Any) -> tuple[Tensor, Tensor | None]:
        """The decoded images, and which of their positions are valid."""
        maps = head_maps(output, self.channel_dim)
        valid = valid_in(maps, mask)
        shown = None if valid is None else _for_images(valid, images)
        if self.last.weight.ndim == 2:
            return self.last.transform(zeroed(maps, valid).flatten(1)).view(images.shape), shown
        maps = zeroed(interpolated(maps, images.shape[2:], valid), shown)
        hidden = self.norm.normalise(self.first.transform(maps), shown)
        return self.last.transform(hidden.relu()), shown


def _for_images(valid: Tensor, images: Tensor) -> Tensor:
    if valid.ndim == images.ndim > 2:
        return nearest(valid, images.shape[2:])
    return valid.flatten(1).any(1).view(-1, *[1] * (images.ndim - 1))


class InfoPro(WeightedSum):
    """Keep the input's information and discard what is not about its class (Wang et al. 2021).

        loss = reconstruction * Reconstruction() + contrast * SupCon(temperature)

    The target is `(images, labels)`, with images within [0, 1]. SupCon's default `head` is a conv,
    BatchNorm, ReLU, a global average and an MLP of 128 and 128 units.
    """

    def __init__(
        self,
        reconstruction: float = 5.0,
        contrast: float = 1.0,
        temperature: float = 0.07,
        *,
        head: Head | None = None,
        channel_dim: int | None = None,
        ignore_index: int = IGNORED_LABEL,
    ) -> None:
        super().__init__(
            (reconstruction, Reconstruction(channel_dim=channel_dim), 0),
            (
                contrast,
                SupCon(
                    temperature,
                    ConvProjection(channel_dim) if head is None else head,
                    ignore_index=ignore_index,
                ),
                1,
            ),
        )

    def prepare_local(self, output: Tensor, target: Any) -> None:
        if not isinstance(target, (tuple, list)) or len(target) != 2:
            raise ValueError(
                f"Expected images and labels as the target, found {describe(target)}. Pass them "
                "as in net(x, local_target=(images, labels))."
            )
        super().prepare_local(output, target)
