"""Objectives that read a class from the output."""

from typing import Any

from einops import reduce
from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._kernels.labels import checked_labels
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.randomness import private_generator, xavier_uniform
from sidegrad._torch.sizing import SIZE_FIRST, Late, fill, has_no_size, unsized_buffer
from sidegrad.objectives._classes import cross_entropy, one_hot
from sidegrad.objectives._heads import Head, PooledProjection, check_head, size_head
from sidegrad.objectives._layout import channels_first, samples_of


class CrossEntropy(nn.Module):
    """A local classifier: `cross_entropy(head(output), target)`.

    Give `classes` for the default head, which pools each position axis to 3 cells and is linear.
    Or give a `head` of your own that returns (samples, classes).

    >>> import torch
    >>> CrossEntropy(head=nn.Flatten())(torch.zeros(3, 2), [0, 1, 1])  # log 2
    tensor(0.6931)
    """

    _settings = ("label_smoothing",)

    def __init__(
        self,
        classes: int | None = None,
        head: Head | None = None,
        *,
        label_smoothing: float = 0.0,
        channel_dim: int | None = None,
    ) -> None:
        super().__init__()
        check_head(head, channel_dim)
        if (classes is None) == (head is None):
            raise ValueError("Pass either classes, for the default head, or a head of your own.")
        self.label_smoothing = _checks.fraction(label_smoothing, "label_smoothing")
        if head is None:
            head = PooledProjection(channel_dim, _checks.count(classes, "classes"))
        self.head = head

    def prepare_local(self, output: Tensor, target: Any) -> None:
        checked_labels(target, samples_of(output))
        size_head(self.head, output)

    def forward(self, output: Tensor, target: Any) -> Tensor:
        self.prepare_local(output, target)
        logits = self.head(output)
        if logits.ndim != 2:
            raise ValueError(
                f"Expected the head to return (samples, classes), found {tuple(logits.shape)}. "
                "Pool or flatten in the head."
            )
        return cross_entropy(logits, target, self.label_smoothing)


class ChannelCompetition(nn.Module):
    """Channel-wise competition (Papachristodoulou et al. 2024). It has no head.

    The channels form `classes` equal groups, in order. A group's mean squared activation is the
    logit of its class, and the loss is their cross-entropy.

    >>> import torch
    >>> ChannelCompetition(2)(torch.ones(3, 4, 5, 5), [0, 1, 1])  # log 2
    tensor(0.6931)
    """

    def __init__(self, classes: int, *, channel_dim: int | None = None) -> None:
        super().__init__()
        self.classes, self.channel_dim = _checks.count(classes, "classes"), channel_dim

    def prepare_local(self, output: Tensor, target: Any) -> None:
        samples, channels = channels_first(output, self.channel_dim).shape[:2]
        checked_labels(target, samples)
        if channels % self.classes:
            raise ValueError(
                f"Expected channels that split into {self.classes} equal groups, found {channels}. "
                f"Give the layer a multiple of {self.classes} channels."
            )

    def forward(self, output: Tensor, target: Any) -> Tensor:
        self.prepare_local(output, target)
        squares = channels_first(output, self.channel_dim).square()
        logits = reduce(squares, "sample (k channel) ... -> sample k", "mean", k=self.classes)
        return cross_entropy(logits, target)

    def extra_repr(self) -> str:
        return f"classes={self.classes}"


class DRTP(Late):
    """Direct random target projection (Frenkel et al. 2021), for an isolated block.

        loss = mean_i <output_i, Y_i B>

    Y holds the one-hot labels, so each sample's gradient is its class's row of B, over the batch
    size. B is fixed and Xavier uniform, and is the buffer `projection`.
    """

    projection: Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.register_buffer("projection", unsized_buffer())
        self.classes = _checks.count(classes, "classes")

    def prepare_local(self, output: Tensor, target: Any) -> None:
        checked_labels(target, samples_of(output))
        shape = (self.classes, output.shape[1:].numel())
        if has_no_size(self.projection):
            self._draw(shape, output)
        elif self.projection.shape != shape:
            raise ValueError(
                f"DRTP was sized for {self.projection.shape[1]} features, found {shape[1]} in an "
                f"output of shape {tuple(output.shape)}. Use one objective for each shape."
            )

    def forward(self, output: Tensor, target: Any) -> Tensor:
        self.prepare_local(output, target)
        labels = one_hot(target, self.classes, output)
        products = output.flatten(1) * (labels @ self.projection.to(output.dtype))
        return products.sum() / labels.sum().clamp(min=1)

    @uncompiled(SIZE_FIRST)
    def _draw(self, shape: tuple[int, int], like: Tensor) -> None:
        fill(self.projection, xavier_uniform(shape, private_generator(purpose=6)), like)

    def _rows_for(self, shape: tuple[int, ...]) -> int:
        return self.classes

    def extra_repr(self) -> str:
        return f"classes={self.classes}"
