"""The peer of most benchmarks: a forward hook on each layer, and the sum of their losses."""

import copy

from torch import nn


class Hooked(nn.Module):
    """A copy of a sized wrapper's model and heads. It returns the output and the summed loss."""

    def __init__(self, net):
        super().__init__()
        self.model, objectives = copy.deepcopy((net.model, dict(net.objectives)))
        self.heads = nn.ModuleList(o for o in objectives.values() if isinstance(o, nn.Module))
        self.losses, self.target = [], None
        for name, objective in objectives.items():
            self.model.get_submodule(name).register_forward_hook(self._hook(objective))

    def _hook(self, objective):
        return lambda _, __, output: self.losses.append(objective(output, self.target))

    def forward(self, x, target=None):
        self.losses, self.target = [], target
        output = self.model(x)
        losses, self.losses, self.target = self.losses, [], None
        return output, sum(losses[1:], losses[0])
