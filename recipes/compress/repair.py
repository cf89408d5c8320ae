"""The ways to repair a compressed net, with the float net as its teacher."""

from functools import partial
from typing import NamedTuple

import torch
from torch import nn

import sidegrad as sg
from recipes.compress.nets import blocks_of


class Method(NamedTuple):
    title: str
    logits: bool = False
    hints: bool = False
    window: int | None = None  # None for reach="upstream"
    renews_norms: bool = False

    @property
    def settings(self):
        """What is tuned."""
        if self.logits and self.hints:
            return "rate", "weight"
        return ("rate", "temperature") if self.logits else ("rate",)


METHODS = {
    "logits": Method("logits, BatchNorm frozen", logits=True),
    "renewed": Method("logits, BatchNorm renewed", logits=True, renews_norms=True),
    "hints": Method("hints, upstream", hints=True),
    "windows": Method("hints, in windows of 2", hints=True, window=2),
    "isolated": Method("hints, isolated", hints=True, window=1),
    "both": Method("hints and logits", logits=True, hints=True),
}


def stepper(model, teacher, method, steps, rate, temperature=4.0, weight=1.0):
    """A function that trains `model` on one batch. The rate falls to zero over `steps` calls."""
    adam = partial(torch.optim.Adam, lr=rate, eps=1e-12, fused=True)
    objectives, weights = {}, {}
    if method.hints:
        objectives[blocks_of(model)] = sg.objectives.Hint(head=nn.Identity())
    if method.logits:
        objectives["fc"], weights["fc"] = sg.objectives.SoftTargets(temperature), weight
    reach = "upstream"
    if method.window is not None:
        reach = sg.Isolated(method.window, optimizer=adam if method.window == 1 else None)
    target = sg.targets.Teacher(teacher)
    net = sg.attach(model, objectives, weight=weights, target=target, reach=reach).train()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train(method.renews_norms)
    own = None if method.window == 1 else adam(p for p in net.parameters() if p.requires_grad)
    schedules = []

    def step(images):
        if not schedules:
            net.initialize(images)
            optimizers = net.optimizers.values() if own is None else [own]
            schedules.extend(torch.optim.lr_scheduler.LinearLR(o, 1, 0, steps) for o in optimizers)
        _, loss = net(images, return_local_loss=True)  # isolated blocks step in here
        if own is not None:
            loss.backward()
            own.step()
            own.zero_grad()
        for schedule in schedules:
            schedule.step()

    return step
