"""Turn labels, however they are given, into group numbers on the data's device."""

import numpy as np
import torch
from torch import Tensor

from sidegrad._torch.copying import moved
from sidegrad._torch.private import check

IGNORED_LABEL = -100


def checked_labels(labels: object, rows: int) -> Tensor:
    """Return `labels` as an integer tensor of shape (rows,). Reads no values from a device."""
    if labels is None:
        raise ValueError(_wrong(rows, "None. Pass them as in net(x, local_target=labels)."))
    if not isinstance(labels, Tensor):
        try:
            labels = as_tensor(labels)
        except (TypeError, ValueError, RuntimeError) as error:
            found = f"a {type(labels).__name__} that does not convert ({error})"
            raise TypeError(
                _wrong(rows, f"{found}. Pass a tensor, an array or a list of integers.")
            ) from None
    # Size by size, since torch.compile finds no symbolic shape `in` a tuple of shapes.
    if labels.ndim not in (1, 2) or labels.shape[0] != rows or labels.numel() != rows:
        raise ValueError(
            f"{_wrong(rows, 'shape')} {tuple(labels.shape)}. Pass one class index per sample, "
            "and check that the samples lie along the first axis."
        )
    if rows and (labels.is_floating_point() or labels.is_complex()):
        raise TypeError(_wrong(rows, f"{labels.dtype}. Pass labels.long()."))
    checked: Tensor = labels if labels.ndim == 1 else labels.reshape(rows)
    return checked


def labels_beside(labels: object, data: Tensor) -> Tensor:
    """The labels of `data`'s rows, as int64 on its device."""
    return moved(checked_labels(labels, len(data)), data.device, torch.int64)


def whole_numbers(labels: Tensor) -> Tensor:
    """Class ids as int64. Label maps are often held as floats."""
    ids = labels.long()
    if labels.is_floating_point():
        message = "Expected whole numbers as class ids. Resize label maps by nearest neighbour."
        check((ids == labels).all(), message, may_wait=False)
    return ids


def label_groups(labels: Tensor) -> Tensor:
    """Number the labels within [0, rows); ignored rows get -1."""
    # Unlike torch.unique, this has a result of known shape, so it needs no host sync.
    first = torch.searchsorted(labels.sort().values, labels.contiguous())
    return first.where(labels != IGNORED_LABEL, -1)


def lonely_rows(labels: Tensor) -> int:
    """How many rows share their label with no other. This waits for the device."""
    labels = labels.long()
    return int((labels[labels != IGNORED_LABEL].unique(return_counts=True)[1] == 1).sum())


def _wrong(rows: int, found: str) -> str:
    return f"Expected {rows} integer labels, one per row, found {found}"


def as_tensor(labels: object) -> Tensor:
    if isinstance(labels, Tensor):
        return labels
    if isinstance(labels, (list, tuple)) and labels and isinstance(labels[0], Tensor):
        return torch.stack(list(labels))
    array = np.asarray(labels)
    # The copy is writable, in native byte order and has no negative stride, as torch requires.
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
