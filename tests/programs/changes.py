"""Change a program for the length of one step. Nothing here imports sidegrad."""

import copy
import random
from contextlib import ExitStack, contextmanager

from torch import nn


@contextmanager
def changed(program):
    r = random.Random(program.seed + 0.5)
    with ExitStack() as undo:

        def change(owner, name, value, odds=0.3):
            if r.random() < odds:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)

        for module in program.modules.values():
            if type(module) is nn.Conv2d and module.padding == (1, 1) and r.random() < 0.7:
                change(module, "dilation", (2, 2), odds=1)
                change(module, "padding", (2, 2), odds=1)
            if isinstance(module, nn.Linear | nn.Conv2d):
                change(module, "bias", None)
            change(module, "training", False)
        for objective in program.objectives.values():
            for parameter in objective.parameters():
                change(parameter, "requires_grad", False)
            change(objective, "head", r.choice([None, copy.deepcopy(objective.head)]))
            change(objective, "memory", None, odds=0.5)
        for parameter in program.model.parameters() if not program.shared.any_layout else ():
            change(parameter, "requires_grad", not parameter.requires_grad, odds=0.15)
        yield
