"""The methods. Each takes a `Job`, and returns the wrapper to train, or a `Method`."""

import math
import runpy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

import sidegrad as sg
from recipes.cifar import data
from sidegrad import heads
from sidegrad import objectives as o


class Job(NamedTuple):
    model: nn.Sequential
    classes: int
    images: torch.Tensor  # one batch
    all_labelled: bool
    rate: torch.Tensor  # the learning rate, for `Isolated(optimizer=...)`; see `Method`

    @property
    def blocks(self):
        return [name for name, _ in self.model.named_children()][:-1]


class Method(NamedTuple):
    """A wrapper with its own optimizer, step or callback. It runs without a CUDA graph.

    The learning rate is a tensor. A group whose "lr" is that, or is computed from it, follows the
    laboratory's schedule, unless a scheduler of your own has the group.

    A run with its own `step` is saved and resumed only if `state` says what else it must keep.
    """

    net: nn.Module
    optimizer: Callable | None = None  # from the learning rate
    step: Callable | None = None  # takes the `Run`, the images and the labels
    state: Callable | None = None  # from the `Run`, a list of schedulers and the like: `run.state`
    after_epoch: Callable | None = None  # takes the `Run` and the epoch, and is not measured


def isolated(job, objective, window=1, **options):
    """The last block learns from the task's loss, together with the classifier."""
    objectives = {tuple(job.blocks[:-1]): objective}
    return sg.attach(job.model, objectives, reach=sg.Isolated(window), **options)


def classifying(job, head, window=1, **options):
    return isolated(job, o.CrossEntropy(head=head(job.classes, **options)), window)


def batch_norm_and_linear(classes):
    layers = nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.LazyBatchNorm1d(), nn.LazyLinear(classes)
    return nn.Sequential(*layers)


def supervised(job, loss, reach):
    """Deep supervision (Lee et al. 2015): a loss on each block but the last, beside the task's."""
    head = heads.MLP(job.classes if loss is o.CrossEntropy else 128, norm="batch")
    return sg.attach(job.model, {tuple(job.blocks[:-1]): loss(head=head)}, weight=0.3, reach=reach)


def infopro(job, head=None):
    return isolated(job, o.InfoPro(head=head), target=(Pixels(), None))


def auglocal(job):
    """Ma et al. 2024. A net of few blocks has room only for their shallowest heads."""
    options = {"depth": 3 if len(job.blocks) > 9 else 1, "form": "auglocal"}
    found = heads.from_later_layers(job.model, job.blocks, job.classes, job.images, **options)
    objectives = {name: o.CrossEntropy(head=head) for name, head in found.items()}
    return sg.attach(job.model, objectives, reach="isolated")


def contrastive(job, reach, stages=slice(None)):
    """Contrastive deep supervision, Zhang et al. 2022. With few labels it contrasts the views."""
    objective = (o.SupCon if job.all_labelled else o.NTXent)(0.07, heads.Pyramid(128))
    return sg.attach(
        job.model, {tuple(job.model.stages[stages]): objective}, weight=0.1, reach=reach
    )


class Pixels(sg.targets.Source):
    """The images as a decoder must give them, between 0 and 1."""

    def value(self, call):
        return (call.args[0] * data.DEVIATION + data.MEAN).clamp(0, 1)


class Checkpointed(nn.Sequential):
    def forward(self, images):
        options = {"use_reentrant": False, "preserve_rng_state": False}
        return checkpoint_sequential(self, round(math.sqrt(len(self))), images, **options)


METHODS = {
    "backprop": lambda job: sg.attach(job.model),
    "checkpoints": lambda job: sg.attach(Checkpointed(*job.model)),
    "linear": lambda job: isolated(job, o.CrossEntropy(head=heads.MLP(job.classes, (), cells=1))),
    "pyramid": partial(classifying, head=heads.Pyramid),
    "dgl": partial(classifying, head=heads.DGL),
    "auglocal": auglocal,
    "window": partial(classifying, head=heads.Pyramid, window=2),
    "infopro": infopro,
    "predsim": lambda job: isolated(job, o.PredSim(job.classes)),
    "contrast-layer": partial(contrastive, reach="layer"),
    "contrast-upstream": partial(contrastive, reach="upstream"),
    "contrast-last": partial(contrastive, reach="upstream", stages=slice(-1, None)),
}
HEADS = {
    "default-head": lambda job: isolated(job, o.CrossEntropy(job.classes)),
    "batch-norm-linear": partial(classifying, head=batch_norm_and_linear),
    "mlp": partial(classifying, head=heads.MLP),
    "mlp-batch": partial(classifying, head=heads.MLP, norm="batch"),
    "mlp-sample": partial(classifying, head=heads.MLP, norm="sample"),
    "conv": partial(classifying, head=heads.Conv),
    "conv-sample": partial(classifying, head=heads.Conv, norm="sample"),
    "pyramid-sample": partial(classifying, head=heads.Pyramid, norm="sample"),
    "supcon": lambda job: isolated(job, o.SupCon()),
    "supcon-mlp": lambda job: isolated(job, o.SupCon(head=heads.MLP(128, norm="batch"))),
    "supcon-dgl": lambda job: isolated(job, o.SupCon(head=heads.DGL(128))),
    "infopro-mlp": lambda job: infopro(job, heads.MLP(128, norm="batch")),
}
ADDED = {
    f"{name}-{reach}": partial(supervised, loss=loss, reach=reach)
    for name, loss in (("ce", o.CrossEntropy), ("supcon", o.SupCon))
    for reach in ("layer", "upstream")
}
STUDIES = {"heads": [*HEADS, "pyramid", "dgl", "infopro"], "added-losses": ["backprop", *ADDED]}
NAMED = METHODS | HEADS | ADDED


def own_file(method):
    """The file of a method that is given as FILE.py:FUNCTION."""
    return Path(method.rpartition(":")[0]) if ":" in method else None


def builder(method):
    file = own_file(method)
    names = NAMED if file is None else runpy.run_path(str(file))
    if not callable(found := names.get(name := method.rpartition(":")[2])):
        choices = f"Choose among {', '.join([*NAMED, *STUDIES])}, or give FILE.py:FUNCTION."
        raise ValueError(
            f"{file} has no function {name}." if file else f"No method {name}. {choices}"
        )
    return found
