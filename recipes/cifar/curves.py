"""What each block has learnt, measured after an epoch on a copy of the net."""

import copy
import csv
import math

import torch
import torch.nn.functional as F
from matplotlib.figure import Figure

import sidegrad as sg
from recipes.cifar import data

IMAGES = 2000  # to fit each probe, and as many to score it
TITLES = "probe accuracy (%)", "angle to backprop (degrees)", "effective rank"


def measured(run, validation):
    """For each block, a value for each of `TITLES`."""
    net = copy.deepcopy(run.net)
    names = [name for name, _ in net.model.named_children()][:-1]
    angles = angles_to_backprop(net, names, *run.draw())
    (fitted, labels), (scored, right) = (
        _features(net.model.eval(), s) for s in (run.train, validation)
    )
    return {
        name: (probe_accuracy(rows, labels, others, right), angles[name], effective_rank(others))
        for name, rows, others in zip(names, fitted, scored, strict=True)
    }


@torch.no_grad()
def _features(model, split):
    """Each block's maps, pooled to 2 x 2; and the labels."""
    found = [[] for _ in range(len(model) - 1)]
    for images in split.images[:IMAGES].split(250):
        maps = data.normalised(images / 255)
        for rows, block in zip(found, model, strict=False):
            rows.append(F.adaptive_avg_pool2d(maps := block(maps), 2).flatten(1).cpu().double())
    return list(map(torch.cat, found)), split.labels[:IMAGES].cpu()


def probe_accuracy(rows, labels, others, right):
    """Of a ridge regression from standardised features to one-hot labels."""
    if not (rows.isfinite().all() and others.isfinite().all()):
        return math.nan
    mean, deviation = rows.mean(0), rows.std(0).clamp(min=1e-8)
    rows, others, goals = (
        (rows - mean) / deviation,
        (others - mean) / deviation,
        F.one_hot(labels).double(),
    )
    ridge = 0.01 * len(rows) * torch.eye(rows.shape[1], device="cpu")
    scores = others @ torch.linalg.solve(rows.T @ rows + ridge, rows.T @ goals) + goals.mean(0)
    return 100 * (scores.argmax(1) == right).double().mean().item()


def effective_rank(rows):
    """The exponential of the entropy of the singular values' shares (Roy and Vetterli 2007)."""
    if not rows.isfinite().all():
        return math.nan
    values = torch.linalg.svdvals(rows - rows.mean(0))
    return torch.special.entr(values / values.sum()).sum().exp().item()


def angles_to_backprop(net, names, x, y):
    """Between each block's whole update and the gradient of the task's loss in the bare model."""
    if net.steps_in_forward:  # a call would step those blocks, and leave no gradient
        found = sg.audit(net, x, local_target=y, task_loss=lambda z: F.cross_entropy(z, y)).blocks
        return {name: math.nan if found.get(name) is None else found[name] for name in names}
    logits, local = net(x, local_target=y, return_local_loss=True)
    losses, grads = (F.cross_entropy(logits, y) + local, F.cross_entropy(net.model(x), y)), []
    blocks = [
        [p for p in net.model.get_submodule(n).parameters() if p.requires_grad] for n in names
    ]
    for loss in losses:
        found = iter(
            torch.autograd.grad(loss, [p for own in blocks for p in own], materialize_grads=True)
        )
        grads.append(
            [torch.cat([x.new_zeros(0), *(next(found).flatten() for _ in own)]) for own in blocks]
        )
    cosines = [(a @ b / (a.norm() * b.norm())).clamp(-1, 1) for a, b in zip(*grads, strict=True)]
    return {name: c.acos().rad2deg().item() for name, c in zip(names, cosines, strict=True)}


def save(curves, path):
    """A plot, and its values as a table beside it."""
    with path.with_suffix(".csv").open("w", encoding="utf-8", newline="") as file:
        rows = [
            (i, name, *values)
            for i, found in enumerate(curves, 1)
            for name, values in found.items()
        ]
        csv.writer(file).writerows([("epoch", "block", *TITLES), *rows])
    figure, epochs = Figure(figsize=(11, 3.5), layout="constrained"), range(1, len(curves) + 1)
    for k, (axes, title) in enumerate(zip(figure.subplots(1, 3), TITLES, strict=True)):
        for name in curves[0]:
            axes.plot(epochs, [found[name][k] for found in curves], ".-", label=None if k else name)
        axes.set(xlabel="epoch", ylabel=title)
    figure.legend(title="block", loc="outside right center", ncols=1 + len(curves[0]) // 12)
    figure.savefig(path, dpi=100)
