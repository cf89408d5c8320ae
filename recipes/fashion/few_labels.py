"""Train a small net on a few labelled images, with or without a teacher."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from recipes.fashion import loop

SHARE = 0.3  # the recommended one
BATCH = 32  # images, each in two views


def conv_net(width=16, strides=(2, 2, 1, 2), side=28):
    """Four conv-BatchNorm-ReLU stages and a linear layer."""
    layers, channels = OrderedDict(), [1, width, 2 * width, 4 * width, 4 * width]
    for i, stride in enumerate(strides):
        conv = nn.Conv2d(channels[i], channels[i + 1], 3, stride, 1, bias=False)
        layers[f"stage{i + 1}"] = nn.Sequential(conv, nn.BatchNorm2d(channels[i + 1]), nn.ReLU())
        side = -(-side // stride)
    layers["flatten"], layers["classifier"] = nn.Flatten(), nn.Linear(4 * width * side**2, 10)
    return nn.Sequential(layers)


def taught(student, teacher, *, hints=None, logits=None, layers=None):
    """`hints` and `logits` are weights. `layers` maps the student's to the teacher's."""
    layers = layers or {f"stage{i}": f"stage{i}" for i in range(1, 5)}
    objectives, weights = {}, {}
    if hints is not None:
        objectives[tuple(layers)], weights[tuple(layers)] = sg.objectives.Hint(), hints
    if logits is not None:
        objectives["classifier"] = sg.objectives.SoftTargets(head=nn.Identity())
        weights["classifier"] = logits
    target = sg.targets.Teacher(teacher, layers)
    return sg.attach(student, objectives, target=target, weight=weights, reach="upstream")


def some_of(data, per_class, seed):
    """So many images of each class, drawn by the seed."""
    images, labels = data
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed), device="cpu")
    order = order.to(labels.device)
    chosen = torch.cat([order[labels[order] == label][:per_class] for label in range(10)])
    return images[chosen], labels[chosen]


def fit(net, data, steps, rate=0.004, *, batch=BATCH, views=2, pixels=2, flips=True):
    """AdamW on a one-cycle schedule. Returns the bare model."""
    images, labels = data
    optimizer = torch.optim.AdamW(net.parameters(), rate)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    net.train()
    for _ in range(steps):
        chosen = torch.randperm(len(labels), device="cpu")[:batch].repeat(views).to(labels.device)
        x, y = loop.jittered(images[chosen], pixels, flips), labels[chosen]
        optimizer.zero_grad()
        F.cross_entropy(net(x, local_target=y), y).backward()
        optimizer.step()
        schedule.step()
    return net.remove()
