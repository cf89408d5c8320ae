"""The general kernel: a strip of anchors at a time, against every row.

A strip holds whole rows of the score matrix, so each softmax has its true maximum. That makes this
kernel right for every form of the loss at any temperature. Its loss is differentiable plain torch.
"""

import math

import torch
from torch import Tensor

from sidegrad._kernels.form import Form
from sidegrad._kernels.labels import IGNORED_LABEL
from sidegrad._kernels.rows import gradient_before_scaling, scores_at_once, unit_rows


def contrast_in_strips(
    rows: Tensor, labels: Tensor, form: Form, with_gradient: bool
) -> tuple[Tensor, Tensor]:
    anchors, temperature, inside_log, in_denominator = form
    present, index = labels != IGNORED_LABEL, torch.arange(len(rows), device=rows.device)
    rows = rows.to(form.working_type(rows)).where(present[:, None], 0)
    z, step = unit_rows(rows), max(1, scores_at_once(rows) // len(rows))
    total, counted, gradient = z.new_zeros(()), z.new_zeros(()), torch.zeros_like(z)
    for start in range(0, anchors, step):
        part = slice(start, min(start + step, anchors))
        own, strip = labels[part, None], z[part]
        others = present & (index[part, None] != index)
        positives = others & (own == labels)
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
            gradient += weights.T @ strip
            gradient[part] += weights @ z
    if with_gradient:
        gradient = gradient_before_scaling(gradient / temperature, rows, z)
    return torch.stack([total, counted]), gradient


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
