"""The contrastive loss by its formula, against which each kernel is checked."""

import torch

from sidegrad._kernels.contrast import Contrast
from tests.steps import with_gradient


def dense(rows, labels, t, inside_log=False, in_denominator=True, anchors=None):
    """The formula on the whole matrix, in float64."""
    labels = torch.as_tensor(labels)
    kept, chosen = labels != -100, torch.zeros(len(labels), dtype=torch.bool)
    chosen[slice(None) if anchors is None else anchors] = True
    rows, labels, chosen = rows.double()[kept], labels[kept], chosen[kept]
    lengths = rows.norm(dim=1, keepdim=True)
    z = (rows / lengths.where(lengths > 0, 1)).where(lengths > 0, 0)
    others = ~torch.eye(len(z), dtype=torch.bool)
    positives = others & (labels == labels[:, None])
    others = others if in_denominator else others & ~positives
    counts = positives.any(1) & others.any(1) & chosen
    scores, others, positives = (z @ z.T / t)[counts], others[counts], positives[counts]
    pull = (scores * positives).sum(1) / positives.sum(1)
    if inside_log:
        pull = (scores.exp() * positives).sum(1).log()
    return ((scores.exp() * others).sum(1).log() - pull).sum() / counts.sum().clamp(min=1)


def assert_right(kernel, rows, labels, t=0.1, tolerance=1e-5, form=(False, True), sampled=None):
    def generator():
        return torch.Generator(rows.device).manual_seed(0)

    def ours(z):
        contrast = Contrast(t, sampled, 2**18, kernel, "mean", *form)
        return contrast.loss(z, torch.as_tensor(labels), generator())[0]

    anchors = torch.randperm(len(rows), generator=generator())[:sampled]
    loss, gradient = with_gradient(ours, rows)
    right_loss, right = with_gradient(lambda z: dense(z, labels, t, *form, anchors), rows.double())
    assert (loss - right_loss).abs() <= 1e-5 * right_loss.abs().clamp(min=1 / t)
    inverses = rows.double().norm(dim=1).reciprocal().nan_to_num(posinf=0)
    floor = inverses.square().mean().sqrt() / (t * len(anchors))  # for sums that cancel
    assert (gradient - right).norm() <= tolerance * (right.norm() + floor)
    with torch.no_grad():
        slack = 0 if rows.is_cpu else 1e-5  # on a GPU, index_add_ adds in any order
        torch.testing.assert_close(ours(rows), loss, rtol=slack, atol=slack)
