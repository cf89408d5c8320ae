"""The methods. Each takes a `Job`, and returns the wrapper that is trained."""

import math
import runpy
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

    @property
    def blocks(self):
        return [name for name, _ in self.model.named_children()][:-1]


def isolated(job, objective, window=1, **options):
    """The last block learns from the task's loss, together with the classifier."""
    objectives = {tuple(job.blocks[:-1]): objective}
    return sg.attach(job.model, objectives, reach=sg.Isolated(window), **options)


def pyramid(job, window=1):
    return isolated(job, o.CrossEntropy(head=heads.Pyramid(job.classes)), window)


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
    "pyramid": pyramid,
    "auglocal": auglocal,
    "window": partial(pyramid, window=2),
    "infopro": lambda job: isolated(job, o.InfoPro(), target=(Pixels(), None)),
    "predsim": lambda job: isolated(job, o.PredSim(job.classes)),
    "contrast-layer": partial(contrastive, reach="layer"),
    "contrast-upstream": partial(contrastive, reach="upstream"),
    "contrast-last": partial(contrastive, reach="upstream", stages=slice(-1, None)),
}


def own_file(method):
    """The file of a method that is given as FILE.py:FUNCTION."""
    return Path(method.rpartition(":")[0]) if ":" in method else None


def builder(method):
    file = own_file(method)
    names = METHODS if file is None else runpy.run_path(str(file))
    if not callable(found := names.get(name := method.rpartition(":")[2])):
        choices = f"Choose among {', '.join(METHODS)}, or give FILE.py:FUNCTION."
        raise ValueError(
            f"{file} has no function {name}." if file else f"No method {name}. {choices}"
        )
    return found
