"""The general kernel: a strip of anchors at a time, against every row.

A strip holds whole rows of the score matrix, so each softmax has its true maximum. That makes this
kernel right for every form of the loss at any temperature. Its loss is differentiable plain torch.
"""

import math

import torch
from torch import Tensor


def contrast_in_strips(
    z: Tensor,
    groups: Tensor,
    anchors: Tensor,
    temperature: float,
    inside_log: bool,
    in_denominator: bool,
    *,
    scores_at_once: int,
    with_gradient: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the summed loss of the rows `anchors`, how many of them count, and d(sum)/dz."""
    index = torch.arange(len(z), device=z.device)
    total, counted, gradient = z.new_zeros(()), groups.new_zeros(()), torch.zeros_like(z)
    for rows in anchors.split(max(1, scores_at_once // len(z))):
        own, strip = groups[rows, None], z[rows]
        others = (groups >= 0) & (rows[:, None] != index)
        positives = others & (own == groups)
        denominator = others if in_denominator else others ^ positives
        counts = positives.any(1, keepdim=True) & denominator.any(1, keepdim=True)
        # An anchor that does not count compares with everything, so that no softmax is empty.
        positives, denominator = positives | ~counts, denominator | ~counts

        # Shifting before dividing keeps tiny temperatures from overflowing or cancelling.
        cosines = strip @ z.T
        top = cosines.detach().where(denominator, -math.inf).amax(1, keepdim=True)
        scores = (cosines - top) / temperature
        push, push_weights = _log_sum_exp(scores, denominator)
        pull, pull_weights = (_log_sum_exp if inside_log else _mean)(scores, positives)

        total = total + (push - pull).where(counts, 0).sum()
        counted = counted + counts.sum()
        if with_gradient:
            weights = push_weights.sub_(pull_weights).mul_(counts)
            gradient.addmm_(weights.T, strip).index_add_(0, rows, weights @ z)
    return total, counted, gradient / temperature


def _log_sum_exp(scores: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp over `mask`, and its derivative."""
    scores = scores.where(mask, -math.inf)
    top = scores.detach().amax(1, keepdim=True)
    terms = (scores - top).exp()
    sums = terms.sum(1, keepdim=True)
    return top + sums.log(), terms / sums


def _mean(scores: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's mean over `mask`, and its derivative."""
    weights = mask.to(scores.dtype)
    sizes = weights.sum(1, keepdim=True)
    return scores.where(mask, 0).sum(1, keepdim=True) / sizes, weights / sizes
