"""A contrastive loss over the pixels of a batch."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from sidegrad._kernels.contrast import MAX_ANCHORS
from sidegrad._kernels.labels import IGNORED_LABEL, as_tensor, whole_numbers
from sidegrad._masks import valid_in, zeroed
from sidegrad._resizing import nearest, refuse_stretched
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
        labels, contrast = self._label_map(maps, target), self._contrast()
        if isinstance(self.head, Pointwise):
            self._check_size(output, maps.shape[2:], labels)
            contrast.anchors(maps[:, 0].numel())
            self.head.size((WIDTH, maps.shape[1]), maps)
        elif not contrast.allows(maps[:, 0].numel()) and (found := _form_of(self.head, output)):
            contrast.anchors(found.numel() // found[self._channel_dim(output) or 1])

    def _check_size(self, output: Tensor, size: torch.Size, labels: Tensor) -> None:
        are_tokens = len(size) == 1 and (self._channel_dim(output) or 1) != 1
        refuse_stretched(size, labels.shape[2:], "labels", are_tokens)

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
        self._check_size(output, size, labels)
        labels = nearest(labels, size)
        if (valid := valid_in(maps, mask)) is not None:
            labels = labels.where(valid, IGNORED_LABEL)
        labels = self._kept(labels.flatten(), rows)
        if self.gather:
            rows, labels = self._gathered(rows, labels, False, size.numel())
        return self._loss(self._contrast(), rows, labels)

    def _label_map(self, maps: Tensor, target: object) -> Tensor:
        """As (samples, 1, *positions)."""
        labels = None if target is None else as_tensor(target)
        if labels is not None and labels.ndim == maps.ndim - 1:
            labels = labels[:, None]
        if labels is None or labels.ndim != maps.ndim or labels.shape[:2] != (len(maps), 1):
            raise ValueError(
                f"Expected a label map of shape {(len(maps), *maps.shape[2:])}, or of the image's "
                f"size, found {describe(target)}. For one label per sample, use SupCon."
            )
        return labels


def _form_of(head: Head, output: Tensor) -> torch.Size | None:
    """The shape of what `head` would return, found with no memory. None if that cannot be done."""
    if torch.compiler.is_compiling():
        return None
    try:
        twin = copy.deepcopy(head).to("meta") if isinstance(head, nn.Module) else head
        with torch.no_grad():
            return run_dense_head(twin, torch.empty_like(output, device="meta"), None).shape
    except (RuntimeError, ValueError, TypeError):  # it reads values, or tensors that it closes over
        return None
