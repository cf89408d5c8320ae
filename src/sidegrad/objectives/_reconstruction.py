"""Objectives that keep the input recoverable from the output."""

from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor

from sidegrad import _checks
from sidegrad._kernels.labels import IGNORED_LABEL
from sidegrad._layout import WithAxes, samples_of
from sidegrad._masks import valid_mean, zeroed
from sidegrad._text import describe
from sidegrad._torch.precision import at_least_float32, autocast_off
from sidegrad.heads._calling import Head, check_head, run_dense_head
from sidegrad.heads._defaults import ConvProjection, Decoder, for_images
from sidegrad.objectives._contrastive import SupCon
from sidegrad.objectives._levels import ForLevels
from sidegrad.objectives._sum import WeightedSum


class Reconstruction(ForLevels, WithAxes):
    """Decode the target, a batch of images, from the output: `loss(decoder(output), target)`.

    "bce" needs images within [0, 1], and "mse" takes any. The default decoder resizes the maps to
    the image, then applies a conv to 12 channels, BatchNorm, ReLU and a conv to the image's
    channels; for "bce" it ends in a sigmoid. Where output and image differ in their number of
    position axes, it is one linear map. Your own `decoder` returns the finished image.
    """

    follows_autocast = True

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
        self.decoder = Decoder(channel_dim) if decoder is None else decoder

    def prepare_local(self, output: Tensor, target: Any) -> None:
        self._settle(output)
        samples = samples_of(output)
        fits = isinstance(target, Tensor) and target.ndim > 1 and len(target) == samples
        if not fits or not target.is_floating_point():
            raise ValueError(
                f"Expected {samples} floating-point images as the target, found "
                f"{describe(target)}. Pass them as in net(x, local_target=images)."
            )
        if isinstance(self.decoder, Decoder):
            self.decoder.size(output, target)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        if isinstance(self.decoder, Decoder):
            decoded, valid = self.decoder(output, target, mask)
            decoded = at_least_float32(decoded)
            decoded = decoded.sigmoid() if self.loss == "bce" else decoded
        else:
            valid = self._valid_beside(output, mask)
            decoded = at_least_float32(run_dense_head(self.decoder, zeroed(output, valid), mask))
            if valid is not None and valid.shape[1] == 1:  # else the channels come last
                valid = for_images(valid, target)
        if decoded.shape != target.shape:
            raise ValueError(
                f"Expected the decoder to return the target's shape {tuple(target.shape)}, found "
                f"{tuple(decoded.shape)}. Resize in the decoder."
            )
        loss = F.binary_cross_entropy if self.loss == "bce" else F.mse_loss
        target = zeroed(target.to(decoded), valid)
        with autocast_off(decoded):  # under which CUDA refuses the binary loss
            if valid is None:
                return loss(decoded, target, reduction="mean" if len(target) else "sum")
            return valid_mean(loss(decoded, target, reduction="none"), valid)

    def extra_repr(self) -> str:
        return f"loss={self.loss!r}"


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
