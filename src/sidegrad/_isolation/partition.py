"""What a wrapper knows of its isolated blocks, from step to step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from sidegrad._isolation.options import Isolated
from sidegrad._protocol import state_of
from sidegrad._text import describe, label


class Partition:
    def __init__(self, cuts: dict[str, Isolated], once: list[str]) -> None:
        self.cuts = cuts
        # Whether a layer runs once on each view. Only then is a joined loss whole before the end.
        self.runs_once = dict.fromkeys(once, True)
        self.parameters: dict[str, list[nn.Parameter]] = {}  # that each block's graph has shown
        self.optimizers: dict[str, torch.optim.Optimizer] = {}

    def stepping(self) -> list[str]:
        """The layers whose blocks have an optimizer of their own, or are to get one."""
        return [name for name, cut in self.cuts.items() if cut.optimizer is not None]

    def groups(
        self, net: nn.Module, objectives: Mapping[str, object]
    ) -> dict[Any, list[nn.Parameter]]:
        """The parameters of `net` by block, with the key None for the rest."""
        owners: dict[int, str] = {}
        for name, trained in self.parameters.items():
            for parameter in (*trained, *state_of(objectives[name])):
                owners.setdefault(id(parameter), name)
        groups: dict[Any, list[nn.Parameter]] = {name: [] for name in (*self.parameters, None)}
        for parameter in net.parameters():
            groups[owners.get(id(parameter))].append(parameter)
        return groups

    def build_optimizers(self, groups: Mapping[Any, list[nn.Parameter]]) -> None:
        built = {}
        for name, cut in self.cuts.items():
            trained = [p for p in groups.get(name, ()) if p.requires_grad]
            if cut.optimizer is not None and trained and name not in self.optimizers:
                built[name] = cut.optimizer(trained)
                if not isinstance(built[name], torch.optim.Optimizer):
                    raise TypeError(
                        f"Expected the optimizer function of {label(name)} to return a torch "
                        f"optimizer, found {describe(built[name])}."
                    )
        self.optimizers.update(built)
