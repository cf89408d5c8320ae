"""A contrastive loss over the pixels of a batch."""

from typing import Any

from torch import Tensor

from sidegrad._kernels.contrast import MAX_ANCHORS
from sidegrad._kernels.labels import IGNORED_LABEL, as_tensor, whole_numbers
from sidegrad._masks import valid_in, zeroed
from sidegrad._resizing import nearest, refuse_transposed
from sidegrad._text import describe
from sidegrad._torch.copying import moved
from sidegrad.heads._calling import Head, check_head, run_dense_head
from sidegrad.heads._defaults import WIDTH
from sidegrad.heads._layer import Pointwise
from sidegrad.objectives._contrastive import Contrastive


class PixelContrast(Contrastive):
    """`SupCon` over all labelled positions of a batch (Wang et al. 2021).

    The target is a label map, (samples, *positions). It is resized to the head's output by nearest
    neighbour, and `ignore_index` leaves a position out. The default head is linear at each
    position, to 128 features; your own keeps the output's layout. Other options are `SupCon`'s.

    Memory is linear in positions, so none need be sampled. Time is quadratic.

    >>> import torch
    >>> PixelContrast()(torch.ones(1, 8, 2, 2), torch.zeros(1, 4, 4).long()).detach()  # log 3
    tensor(1.0986)
    """

    pairs_samples = False

    def __init__(
        self,
        temperature: float = 0.1,
        head: Head | None = None,
        *,
        channel_dim: int | None = None,
        sampled_anchors: int | None = None,
        max_anchors: int = MAX_ANCHORS,
        gather: bool | int = False,
        kernel: str | None = None,
        ignore_index: int = IGNORED_LABEL,
    ) -> None:
        super().__init__(temperature, sampled_anchors, max_anchors, gather, kernel, ignore_index)
        check_head(head, None)
        self.channel_dim = channel_dim
        self.head = Pointwise(WIDTH) if head is None else head

    def prepare_local(self, output: Tensor, target: Any) -> None:
        maps = self._maps(output)
        self._label_map(maps, target)
        if isinstance(self.head, Pointwise):
            self._contrast().anchors(maps[:, 0].numel())
            self.head.size((WIDTH, maps.shape[1]), maps)

    def forward(self, output: Tensor, target: Any, *, mask: Any = None) -> Tensor:
        self.prepare_local(output, target)
        maps, axis = self._maps(output), self._channel_dim(output) or 1
        maps = zeroed(maps, valid := valid_in(maps, mask))
        if isinstance(self.head, Pointwise):
            rows = self.head.rows_of(maps)
            size = maps.shape[2:]
        else:
            maps = run_dense_head(self.head, maps.movedim(1, axis), valid).movedim(axis, 1)
            rows, size = maps.movedim(1, -1).flatten(0, -2), maps.shape[2:]
        labels = whole_numbers(moved(self._label_map(maps, target), maps.device))
        labels = nearest(labels, size)
        if (valid := valid_in(maps, mask)) is not None:
            labels = labels.where(valid, IGNORED_LABEL)
        labels = self._kept(labels.flatten(), rows)
        if self.gather:
            rows, labels = self._gathered(rows, labels, False, size.numel())
        return self._loss(self._contrast(), rows, labels)

    def _label_map(self, maps: Tensor, target: Any) -> Tensor:
        """As (samples, 1, *positions)."""
        labels = None if target is None else as_tensor(target)
        if labels is not None and labels.ndim == maps.ndim - 1:
            labels = labels[:, None]
        if labels is None or labels.ndim != maps.ndim or labels.shape[:2] != (len(maps), 1):
            raise ValueError(
                f"Expected a label map of shape {(len(maps), *maps.shape[2:])}, or of the image's "
                f"size, found {describe(target)}. For one label per sample, use SupCon."
            )
        ours, theirs = maps.shape[2:], labels.shape[2:]
        if len(ours) == 1 and ours != theirs and (self._channel_dim(maps) or 1) != 1:
            raise ValueError(
                f"Expected a label for each of the {ours[0]} tokens, found {theirs[0]}. Drop any "
                "class or virtual tokens, as in pick=lambda output: output[:, 1:]."
            )
        refuse_transposed(ours, theirs)
        return labels
