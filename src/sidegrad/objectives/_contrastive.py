"""Contrastive objectives."""

import warnings
from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._kernels.contrast import MAX_ANCHORS, Contrast
from sidegrad._kernels.labels import checked_labels
from sidegrad._kernels.losses import feature_map_contrast_loss, supcon_loss
from sidegrad.objectives._heads import PooledProjection
from sidegrad.objectives._layout import channels_first
from sidegrad.objectives._randomness import Draws


class _Contrastive(nn.Module):
    """The options that the contrastive objectives share."""

    def __init__(self, temperature: float, sampled_anchors: int | None, max_anchors: int) -> None:
        super().__init__()
        self.temperature = temperature
        self.sampled_anchors = sampled_anchors
        self.max_anchors = max_anchors
        self._check_size(rows=0)
        self.draws = None if sampled_anchors is None else Draws()

    def _check_size(self, rows: int) -> None:
        Contrast(self.temperature, self.sampled_anchors, self.max_anchors).anchors(rows)

    def _shared_options(self) -> dict[str, Any]:
        return {
            "temperature": self.temperature,
            "sampled_anchors": self.sampled_anchors,
            "max_anchors": self.max_anchors,
            "generator": None if self.draws is None else self.draws.generator,
        }

    def extra_repr(self) -> str:
        return f"temperature={self.temperature}"


class SupCon(_Contrastive):
    """Pull samples of one class together: `supcon_loss(head(output), target)`.

    The default head averages each position axis down to 3 cells and projects linearly to 128
    features. It sizes itself on the first forward, and needs `channel_dim` if the output has three
    axes. Any other `head` must return (samples, features); `nn.Flatten()` means no head.

    >>> import torch
    >>> SupCon()(torch.ones(3, 8, 5, 5), torch.tensor([0, 0, 0])).detach()  # log 2
    tensor(0.6931)
    """

    def __init__(
        self,
        temperature: float = 0.1,
        head: Callable[[Tensor], Tensor] | None = None,
        *,
        channel_dim: int | None = None,
        sampled_anchors: int | None = None,
        max_anchors: int = MAX_ANCHORS,
    ) -> None:
        super().__init__(temperature, sampled_anchors, max_anchors)
        if head is not None and (isinstance(head, type) or not callable(head)):
            raise TypeError(f"head must be a module such as nn.Flatten(), found {head!r}.")
        if head is not None and channel_dim is not None:
            raise ValueError(
                "channel_dim configures the default head, and your head gets the output as it "
                "is. Pass only one of the two."
            )
        self.head = PooledProjection(channel_dim) if head is None else head

    def prepare_local(self, output: Tensor, target: Any) -> None:
        """Check the inputs and size the default head, at the cost of no arithmetic."""
        samples = len(channels_first(output, channel_dim=1))
        checked_labels(target, samples)
        self._check_size(samples)
        if isinstance(self.head, PooledProjection):
            self.head.initialize_parameters(output)

    def forward(self, output: Tensor, target: Any) -> Tensor:
        self.prepare_local(output, target)
        return supcon_loss(self.head(output), target, **self._shared_options())


class FeatureMapContrast(_Contrastive):
    """Contrast each channel's map with all other maps of the batch. It has no head.

    With `positives="sample"` a map's positives are the other maps of its sample, and the target is
    not used. This makes a sample's channels alike, which can lower accuracy. With
    `positives="class"` they are the same channel in the other samples of its class, and the target
    holds the labels. An output with three axes needs `channel_dim`.
    `sidegrad.functional.feature_map_contrast_loss` describes the other options.

    >>> import torch
    >>> FeatureMapContrast()(torch.ones(2, 2, 4, 4))  # log 3
    tensor(1.0986)
    """

    def __init__(
        self,
        temperature: float = 0.1,
        *,
        positives: Literal["sample", "class"] = "sample",
        reduction: Literal["mean", "sum"] = "mean",
        positives_inside_log: bool = False,
        positives_in_denominator: bool = True,
        channel_dim: int | None = None,
        sampled_anchors: int | None = None,
        max_anchors: int = MAX_ANCHORS,
    ) -> None:
        super().__init__(temperature, sampled_anchors, max_anchors)
        _checks.one_of(positives, ("sample", "class"), "positives")
        _checks.one_of(reduction, ("mean", "sum"), "reduction")
        self.positives = positives
        self.reduction = reduction
        self.positives_inside_log = positives_inside_log
        self.positives_in_denominator = positives_in_denominator
        self.channel_dim = channel_dim

    def prepare_local(self, output: Tensor, target: Any) -> None:
        """Check the inputs, at the cost of no arithmetic."""
        maps = channels_first(output, self.channel_dim)
        if self.positives == "class":
            checked_labels(target, len(maps))
        self._check_size(maps.shape[0] * maps.shape[1])
        if maps.shape[2:].numel() == 1:
            warnings.warn(
                f"FeatureMapContrast has a zero gradient on an output of shape "
                f"{tuple(output.shape)}: a map of one position is only a sign once normalised. "
                "Attach it to a layer with larger maps, or use SupCon.",
                stacklevel=2,
            )

    def forward(self, output: Tensor, target: Any = None) -> Tensor:
        self.prepare_local(output, target)
        return feature_map_contrast_loss(
            channels_first(output, self.channel_dim).unsqueeze(-1),  # a vector has one position
            labels=target if self.positives == "class" else None,
            reduction=self.reduction,
            positives_inside_log=self.positives_inside_log,
            positives_in_denominator=self.positives_in_denominator,
            **self._shared_options(),
        )
