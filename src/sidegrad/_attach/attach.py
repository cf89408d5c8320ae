"""`attach`: check everything first, and change the model last."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sidegrad import _checks
from sidegrad._attach.heads import one_per_layer, place_unsized
from sidegrad._attach.mappings import Weights
from sidegrad._attach.selection import label, select
from sidegrad._attach.site import REACHES, Pick, Site
from sidegrad._attach.tap import Tap, own_forward
from sidegrad._attach.wrapper import Attached
from sidegrad._routing.objective import Objective, check_objective, state_of, wants_layer_input

_CANNOT_ENTER = {
    torch.jit.ScriptModule: "TorchScript runs no Python. Attach to the unscripted model.",
    nn.DataParallel: "nn.DataParallel is not supported. Attach to the bare model, then wrap the "
    "result in DistributedDataParallel.",
    DistributedDataParallel: "The heads would be left out of it. Attach to the bare model, then "
    "wrap the result in DistributedDataParallel.",
}


def attach(
    model: nn.Module,
    objectives: Objective | Mapping[Any, Objective] | None = None,
    *,
    weight: float | Mapping[Any, float] = 1.0,
    reach: str | Mapping[Any, str] = "layer",
    feedback: None = None,
    pick: Pick | Mapping[Any, Pick] | None = None,
) -> Attached:
    """Give modules of `model` local objectives, and return the module to train.

    With g the task's gradient at a module's output and h the weighted gradient of its objective:

        reach="layer"      its parameters receive g + h, and its input receives g
        reach="upstream"   both receive g + h

    Keys of `objectives` are names as in `model.named_modules()`, globs, or module types. A bare
    objective applies to `model` itself. An objective is any callable `(output, target) -> scalar`;
    one that is an `nn.Module` is copied if it serves several layers.

    `pick` chooses the objective's tensor from an output that is not one: an index, a key or a
    function. `weight`, `reach` and `pick` take one value, or a mapping with the same kinds of key.
    `feedback` is reserved for feedback rules and must be None.

    >>> model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    >>> _ = nn.init.constant_(model[0].weight, 2), nn.init.constant_(model[1].weight, 3)
    >>> net = attach(model, {"1": lambda y, _: y.square().sum() / 2})
    >>> net(torch.ones(1)).backward()  # backprop alone gives 3 and 2
    >>> model[0].weight.grad, model[1].weight.grad, net.losses
    (tensor([[3.]]), tensor([[14.]]), {'1': tensor(18.)})
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"Expected an nn.Module as the model, found {type(model).__name__}.")
    if isinstance(model, Attached):
        raise ValueError(
            "The model is a sidegrad wrapper already. Call its .remove(), then attach all "
            "objectives in one call."
        )
    if feedback is not None:
        raise ValueError("This version of sidegrad has no feedback rules. Leave feedback out.")
    modules = dict(model.named_modules(remove_duplicate=False))
    _check_open(modules, "")
    if objectives is not None and not isinstance(objectives, Mapping | nn.ModuleDict):
        objectives = {"": objectives}
    chosen: dict[str, Any]
    chosen = select(modules, {} if objectives is None else dict(objectives.items()))
    selected = {name: modules[name] for name in chosen}
    for name, objective in chosen.items():
        check_objective(objective, label(name))
        _check_open(modules, name)
        _check_free(modules[name], name)

    weights = Weights(_per_layer(selected, weight, 1.0))
    reaches, picks = _per_layer(selected, reach, "layer"), _per_layer(selected, pick, None)
    sites = [_site(n, selected[n], model, chosen[n], reaches[n], picks[n]) for n in chosen]
    chosen = one_per_layer(chosen, model)
    for site in sites:
        place_unsized(chosen[site.name], site.module, model)
    return Attached(model, sites, chosen, weights)


def _check_open(modules: Mapping[str, nn.Module], name: str) -> None:
    """Refuse a module that is, or lies within, one that hides its children's calls."""
    parts = name.split(".")
    for outer in (".".join(parts[:depth]) for depth in range(len(parts) + 1)):
        for kind, fix in _CANNOT_ENTER.items():
            if isinstance(modules[outer], kind):
                where = "it" if outer == name else label(outer)
                raise TypeError(
                    f"Cannot attach to {label(name)}: {where} is a {kind.__name__}. {fix}"
                )


def _check_free(module: nn.Module, name: str) -> None:
    if isinstance(own_forward(module), Tap):
        raise ValueError(
            f"{label(name)} is already attached. Call .remove() on the first wrapper, or attach to "
            "copy.deepcopy(model). For two objectives on one layer, add them in one callable."
        )
    if own_forward(module) is None and type(module).forward is nn.Module.forward:
        raise TypeError(
            f"{label(name)} is a {type(module).__name__}, which has no forward and so no output. "
            "Select its children."
        )


def _per_layer(selected: Mapping[str, nn.Module], option: Any, default: Any) -> dict[str, Any]:
    if not isinstance(option, Mapping):
        return dict.fromkeys(selected, option)
    return dict.fromkeys(selected, default) | select(selected, option, "layer with an objective")


def _site(
    name: str, module: nn.Module, model: nn.Module, objective: Objective, reach: str, pick: Any
) -> Site:
    _checks.one_of(reach, REACHES, f"The reach of {label(name)}")
    if not (pick is None or isinstance(pick, int | str) or callable(pick)):
        raise TypeError(
            f"The pick of {label(name)} must be an index, a key or a function, found {pick!r}."
        )
    if reach == "layer" and not list(module.parameters()) and not state_of(objective):
        warnings.warn(
            f'{label(name)} has no parameters, so with reach="layer" its objective trains nothing. '
            'Select the block around it, or pass reach="upstream".',
            stacklevel=4,
        )
    return Site(name, module, model, reach, pick, wants_layer_input(objective), own_forward(module))
