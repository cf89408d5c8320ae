"""The peer of most benchmarks: a forward hook on each layer, and the sum of their losses."""

import copy

from torch import nn


class Hooked(nn.Module):
    """A copy of a sized wrapper's model and heads. It returns the output and the summed loss."""

    def __init__(self, net, reach="upstream"):
        super().__init__()
        self.model, objectives = copy.deepcopy((net.model, dict(net.objectives)))
        self.heads = nn.ModuleList(o for o in objectives.values() if isinstance(o, nn.Module))
        self.losses, self.target = [], None
        for name, objective in objectives.items():
            self.model.get_submodule(name).register_forward_hook(self._hook(objective, reach))

    def _hook(self, objective, reach):
        def hook(layer, inputs, output):
            local = layer.forward(inputs[0].detach()) if reach == "layer" else output
            self.losses.append(objective(local, self.target))
            return output.detach() if reach == "isolated" else None

        return hook

    def forward(self, x, target=None):
        self.losses, self.target = [], target
        output = self.model(x)
        losses, self.losses, self.target = self.losses, [], None
        return output, sum(losses[1:], losses[0])
