"""Run a net and leave no trace, except that what had no size gets one."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from sidegrad._torch import trees
from sidegrad._torch.compiling import never_compiled
from sidegrad._torch.replay import Moment


@contextmanager
def trial(net: nn.Module, arguments: Any, evaluating: bool = False) -> Iterator[Any]:
    """Undo what a step does to buffers and to any random state. Yields a copy of `arguments`."""
    modules = list(net.modules())
    stateful = [m for m in modules if type(m).set_extra_state is not nn.Module.set_extra_state]
    states = [copy.deepcopy(module.get_extra_state()) for module in stateful]
    fresh = [m for m in modules if any(map(is_lazy, m.buffers(recurse=False)))]
    devices = {tensor.device for tensor in (*net.parameters(), *trees.tensors(arguments))}
    logs = [(module, vars(module)["losses"]) for module in modules if "losses" in vars(module)]
    switched = [module for module in modules if evaluating and module.training]
    try:
        for module in switched:
            module.training = False
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            Moment(net, devices).revisited(),
            never_compiled(),
        ):
            yield trees.map_tensors(lambda t: t.detach().clone(), arguments, copies_all=True)
    finally:
        for module, losses in logs:
            module.losses = losses
        for module in switched:
            module.training = True
        for module, state in zip(stateful, states, strict=True):
            module.set_extra_state(state)
        for module in fresh:  # its first values were made during the trial, and then changed
            if not any(map(is_lazy, module.buffers(recurse=False))):
                for restart in ("reset_running_stats", "_restart"):
                    getattr(module, restart, lambda: None)()
