"""The contrastive losses as functions. `sidegrad.functional` exports them."""

from typing import Literal

import torch
from einops import rearrange
from torch import Tensor

from sidegrad._kernels.contrast import MAX_ANCHORS, Contrast
from sidegrad._kernels.labels import IGNORED_LABEL, label_groups, labels_beside


def supcon_loss(
    embeddings: Tensor,
    labels: object,
    temperature: float = 0.1,
    *,
    sampled_anchors: int | None = None,
    max_anchors: int = MAX_ANCHORS,
    generator: torch.Generator | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Pull rows with one label together and push the others apart (Khosla et al. 2020).

        loss = mean_i [ log sum_{j != i} exp(s_ij) - mean_{p in P(i)} s_ip ]

    s is cosine similarity over `temperature`; P(i) holds the other rows with i's label. The mean
    is over the anchors i that have a positive, and is zero if none has. `embeddings` is
    (rows, features) and `labels` is (rows,); a row labelled -100 is left out.

    Memory is linear in rows. Time is quadratic, so more than `max_anchors` rows are refused.
    With `sampled_anchors`, only that many rows, drawn from `generator`, are anchors; each is
    still compared with every row. `kernel` forces one of those that `contrast_kernel` lists.

    >>> supcon_loss(torch.ones(3, 2), torch.tensor([0, 0, 0]))  # log 2
    tensor(0.6931)
    """
    contrast = Contrast(temperature, sampled_anchors, max_anchors, kernel)
    check_embeddings(embeddings)
    contrast.anchors(len(embeddings))
    return contrast.loss(embeddings, labels_beside(labels, embeddings), generator)[0]


def feature_map_contrast_loss(
    maps: Tensor,
    temperature: float = 0.1,
    *,
    labels: object = None,
    reduction: Literal["mean", "sum"] = "mean",
    positives_inside_log: bool = False,
    positives_in_denominator: bool = True,
    sampled_anchors: int | None = None,
    max_anchors: int = MAX_ANCHORS,
    generator: torch.Generator | None = None,
    kernel: str | None = None,
) -> Tensor:
    """Contrast each feature map with all other maps of the batch.

    `maps` is (samples, channels, *positions). Each channel of each sample, flattened, is one row
    of `supcon_loss`. Its positives are the other maps of its sample or, given one of `labels` per
    sample, the same channel in the other samples of its class.

    `positives_inside_log=True` replaces mean_p s_ip by log sum_p exp(s_ip).
    `positives_in_denominator=False` restricts the first sum to negatives, and leaves out anchors
    that have none. `reduction` takes the mean or the sum over anchors; a sum over
    `sampled_anchors` is scaled up to estimate the whole.

    >>> maps = torch.randn(4, 3, 5, 5)
    >>> as_rows = supcon_loss(maps.reshape(12, 25), torch.arange(4).repeat_interleave(3))
    >>> torch.allclose(feature_map_contrast_loss(maps), as_rows)
    True
    """
    form = (reduction, positives_inside_log, positives_in_denominator)
    contrast = Contrast(temperature, sampled_anchors, max_anchors, kernel, *form)
    fix = "For vectors, use supcon_loss."
    _check(maps, "maps", "(samples, channels, *positions)", range(3, 65), fix)
    samples, channels = maps.shape[:2]
    contrast.anchors(samples * channels)
    by_class = labels is not None
    labels = labels_beside(labels, maps) if by_class else torch.arange(samples, device=maps.device)
    return contrast.loss(map_rows(maps), map_labels(labels, channels, by_class), generator)[0]


def contrast_kernel(data: Tensor, temperature: float = 0.1) -> str:
    """Name the kernel that the default form of the loss takes for these embeddings or maps.

        "avx512", "avx2", "portable"   fused native code, on the CPU, up to float32
        "triton"                       fused, on CUDA, up to float32
        "tiled"                        plain torch, on any device and in any type
        "strips"                       plain torch, for every form and temperature

    >>> contrast_kernel(torch.ones(4, 2, dtype=torch.float64))
    'tiled'
    """
    _check(data, "data", "(rows, features), or maps", range(2, 65), "Pass the loss's input.")
    return Contrast(temperature).kernel_for(data if data.ndim == 2 else map_rows(data))


def map_rows(maps: Tensor) -> Tensor:
    return rearrange(maps, "sample channel ... -> (sample channel) (...)")


def map_labels(labels: Tensor, channels: int, by_class: bool) -> Tensor:
    """A label for each map, from one for each sample: that label, or it and the channel."""
    if not by_class:
        return labels[:, None].expand(len(labels), channels).flatten()
    classes, channel = label_groups(labels)[:, None], torch.arange(channels, device=labels.device)
    return (classes * channels + channel).where(classes >= 0, IGNORED_LABEL).flatten()


def check_embeddings(embeddings: object) -> None:
    _check(embeddings, "embeddings", "(rows, features)", range(2, 3), "Flatten or pool them.")


def _check(data: object, name: str, shape: str, ranks: range, fix: str) -> None:
    if not isinstance(data, Tensor) or not data.is_floating_point():
        found = data.dtype if isinstance(data, Tensor) else type(data).__name__
        raise TypeError(f"Expected {name} as a floating-point tensor, found {found}.")
    if data.ndim not in ranks:
        raise ValueError(f"Expected {name} of shape {shape}, found {tuple(data.shape)}. {fix}")
