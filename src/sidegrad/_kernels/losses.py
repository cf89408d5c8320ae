"""The contrastive losses as functions. `sidegrad.functional` exports them."""

from typing import Any, Literal

import torch
from einops import rearrange
from torch import Tensor

from sidegrad._kernels.contrast import MAX_ANCHORS, Contrast
from sidegrad._kernels.labels import label_groups


def supcon_loss(
    embeddings: Tensor,
    labels: Any,
    temperature: float = 0.1,
    *,
    sampled_anchors: int | None = None,
    max_anchors: int = MAX_ANCHORS,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Pull rows with one label together and push the others apart (Khosla et al. 2020).

        loss = mean_i [ log sum_{j != i} exp(s_ij) - mean_{p in P(i)} s_ip ]

    s is cosine similarity over `temperature`; P(i) holds the other rows with i's label. The mean
    is over the anchors i that have a positive, and is zero if none has. `embeddings` is
    (rows, features) and `labels` is (rows,); a row labelled -100 is left out.

    Memory is linear in rows. Time is quadratic, so more than `max_anchors` rows are refused.
    With `sampled_anchors`, only that many rows, drawn from `generator`, serve as anchors; each is
    still compared with every row.

    >>> supcon_loss(torch.ones(3, 2), torch.tensor([0, 0, 0]))  # log 2
    tensor(0.6931)
    """
    contrast = Contrast(temperature, sampled_anchors, max_anchors)
    _check(embeddings, "embeddings", "(rows, features)", range(2, 3), "Flatten or pool them.")
    contrast.anchors(len(embeddings))
    return contrast.loss(embeddings, label_groups(labels, embeddings), generator)


def feature_map_contrast_loss(
    maps: Tensor,
    temperature: float = 0.1,
    *,
    labels: Any = None,
    reduction: Literal["mean", "sum"] = "mean",
    positives_inside_log: bool = False,
    positives_in_denominator: bool = True,
    sampled_anchors: int | None = None,
    max_anchors: int = MAX_ANCHORS,
    generator: torch.Generator | None = None,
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
    contrast = Contrast(temperature, sampled_anchors, max_anchors, *form)
    fix = "For vectors, use supcon_loss."
    _check(maps, "maps", "(samples, channels, *positions)", range(3, 65), fix)
    samples, channels = maps.shape[:2]
    contrast.anchors(samples * channels)
    if labels is None:
        groups = torch.arange(samples, device=maps.device)[:, None].expand(samples, channels)
    else:
        classes = label_groups(labels, maps)[:, None]
        channel = torch.arange(channels, device=maps.device)
        groups = (classes * channels + channel).where(classes >= 0, -1)
    rows = rearrange(maps, "sample channel ... -> (sample channel) (...)")
    return contrast.loss(rows, groups.flatten(), generator)


def _check(data: object, name: str, shape: str, ranks: range, fix: str) -> None:
    if not isinstance(data, Tensor) or not data.is_floating_point():
        found = data.dtype if isinstance(data, Tensor) else type(data).__name__
        raise TypeError(f"Expected {name} as a floating-point tensor, found {found}.")
    if data.ndim not in ranks:
        raise ValueError(f"Expected {name} of shape {shape}, found {tuple(data.shape)}. {fix}")
