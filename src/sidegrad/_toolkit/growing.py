"""Give a running optimizer the parameters that a model has gained."""

import torch
from torch import nn

from sidegrad._text import describe


def add_new_parameters(
    optimizer: torch.optim.Optimizer, module: nn.Module, *, group: int = 0
) -> list[str]:
    """Add the trainable parameters of `module` that `optimizer` lacks, and return their names.

    They join the existing parameter group `group`, so they follow its options and any scheduler.

    >>> params = nn.ParameterDict({"a": torch.ones(1)})
    >>> optimizer = torch.optim.Adam(params.parameters())
    >>> params["b"] = torch.ones(2)
    >>> add_new_parameters(optimizer, params)
    ['b']
    """
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"Expected the module that holds the parameters, found {describe(module)}. Keep them "
            "in an nn.ParameterDict or an nn.ParameterList."
        )
    groups = optimizer.param_groups
    if not -len(groups) <= group < len(groups):
        raise ValueError(f"Expected one of the optimizer's {len(groups)} groups, found {group}.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError("LBFGS keeps one history for all parameters. Build a new optimizer.")
    known = {id(p) for each in groups for p in each["params"]}
    new = {n: p for n, p in module.named_parameters() if p.requires_grad and id(p) not in known}
    joined = groups[group]
    if new and isinstance(optimizer, torch.optim.Adagrad):  # it makes its state in advance
        start = {"initial_accumulator_value": optimizer.defaults["initial_accumulator_value"]}
        fresh = torch.optim.Adagrad([joined | {"params": list(new.items())}], **start)
        optimizer.state.update(fresh.state)
    joined["params"].extend(new.values())
    if "param_names" in joined:
        joined["param_names"].extend(new)
    return list(new)
