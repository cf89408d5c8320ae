"""`attach`: check everything first, and change the model last."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from sidegrad import _checks
from sidegrad._api.binding import Binding
from sidegrad._api.heads import (
    note_padding,
    one_per_layer,
    place_buffers,
    place_unsized,
    train_target,
)
from sidegrad._api.mappings import Weights
from sidegrad._api.padding import Padding, is_padding
from sidegrad._api.rules import attention_around, check_rule, fit_rule
from sidegrad._api.selection import select
from sidegrad._api.sequentials import may_run_in_pieces
from sidegrad._api.tap import Attachment, forward_without, taps_on
from sidegrad._api.wrapper import Attached
from sidegrad._engine.checks import SENDS_NOTHING
from sidegrad._engine.scale import Scale, checked_scale
from sidegrad._engine.share import Weight
from sidegrad._engine.site import REACHES, Inputs, Placement, Site, SiteState
from sidegrad._engine.sources import each_of
from sidegrad._isolation.options import Isolated
from sidegrad._isolation.partition import Partition
from sidegrad._protocol import (
    Objective,
    Pick,
    built_in_parts,
    check_objective,
    check_pick,
    for_picks,
    needs_of,
    needs_whole_output,
    state_of,
)
from sidegrad._reach.rule import Rule
from sidegrad._text import label
from sidegrad._torch.axis_tags import is_sequence_first
from sidegrad._torch.modules import runs_once
from sidegrad.integrations._transformers import check_exit, output_layer

_CANNOT_ENTER = {
    torch.jit.ScriptModule: "TorchScript does not run Python code. Attach to the unscripted model.",
    nn.DataParallel: (
        "nn.DataParallel is not supported. Attach first, and then wrap: "
        "DistributedDataParallel(sg.attach(model, ...))."
    ),
    DistributedDataParallel: (
        "It would not average the gradients of the heads. Attach first, and then wrap: "
        "DistributedDataParallel(sg.attach(model, ...)). Or pass inplace=True."
    ),
}


def attach(
    model: nn.Module,
    objectives: Objective | Mapping[Any, Objective] | None = None,
    *,
    weight: Weight | Mapping[Any, Weight] = 1.0,
    reach: str | Isolated | Mapping[Any, str | Isolated] = "layer",
    feedback: Rule | Mapping[Any, Rule] | None = None,
    pick: Pick | Mapping[Any, Pick] | None = None,
    target: Any = None,
    mask: Any = None,
    may_skip: bool | Mapping[Any, bool] = False,
    inplace: bool = False,
    local_scale: Scale | None = None,
) -> Attached:
    """Give modules of `model` local objectives, and return the module to train.

    With g the task's gradient at a module's output and h the weighted gradient of its objective:

        reach="layer"      its parameters receive g + h, and its input receives g
        reach="upstream"   both receive g + h
        reach="isolated"   its output is cut from the graph; h trains all since the previous cut
        reach=Isolated()   the same, with options

    Keys of `objectives` are names as in `model.named_modules()`, globs, compiled regular
    expressions, module types, modules, or tuples of these. A bare objective applies to `model`
    itself. An objective is any callable `(output, target) -> scalar`; one that is an `nn.Module`
    is copied if it is given to several layers.

    The other options take one value, or a mapping with the same kinds of key:

        weight     a number, a scalar tensor, or a `Share` of g
        pick       an index, a key or a function that chooses from the output; a tuple for several
        target     a part of `local_target`, chosen likewise, or a source from `sidegrad.targets`
        mask       the same; the objective gets it as the keyword `mask`. By default it is the
                   call's attention_mask or padding mask, where that fits; False gives none
        may_skip   whether the module may be left out of a call, as by layer drop

    `feedback` selects modules in the same way, and gives each a copy of a rule from
    `sidegrad.feedback`, which decides what the module sends back.

    With `inplace=True`, calling `model` with grad enabled is calling the wrapper, so a loop that
    knows only the model trains the objectives too. `local_scale` is the default for each call.

    A second `attach` on any of the same layers replaces the first.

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
            "The model is already a sidegrad wrapper. Attach all objectives in one call: "
            "sg.attach(net.remove(), objectives)."
        )
    if not isinstance(inplace, bool):
        raise TypeError(f"inplace must be True or False, found {inplace!r}.")
    checked_scale(local_scale)
    if inplace and isinstance(model, DistributedDataParallel):
        model = model.module
    modules = dict(model.named_modules(remove_duplicate=False))
    _check_open(modules, "")
    chosen, rules = (
        select(modules, _keyed(each), outermost=True) for each in (objectives, feedback)
    )
    names = {id(modules[name]): name for name in chosen}  # a module may have several
    rules = {names.get(id(modules[name]), name): rule for name, rule in rules.items()}
    for name, objective in chosen.items():
        check_objective(objective, label(name))
    for name, rule in rules.items():
        check_rule(rule, label(name))
    trained = {name: modules[name] for name in chosen}
    targets, masks = _per_layer(trained, target, None), _per_layer(trained, mask, None)
    binding = Binding(model)
    for name, objective in chosen.items():
        targets[name] = binding.bound(targets[name], name, "target")
        masks[name] = binding.mask(masks[name], name, objective)
    names = {id(modules[name]): name for name in (*rules, *chosen)}
    opened = attention_around(modules, rules)
    for name in opened:
        names.setdefault(id(modules[name]), name)
    feeds: dict[str, list[Any]] = {}
    for source in binding.sources.values():
        if source.layer is not None:
            name = names.setdefault(id(modules[source.layer]), source.layer)
            feeds.setdefault(name, []).append(source)
    selected = {name: module for name, module in modules.items() if names.get(id(module)) == name}
    for name in selected:
        _check_open(modules, name)
    earlier = _earlier_attachments(model, selected)
    forwards = {name: forward_without(module, earlier) for name, module in selected.items()}
    for name, module in selected.items():
        if forwards[name] is None and type(module).forward is nn.Module.forward:
            raise TypeError(
                f"{label(name)} is a {type(module).__name__}, which has no forward and so no "
                "output. Select its children."
            )

    reaches, picks = _per_layer(trained, reach, "layer"), _per_layer(selected, pick, None)
    skips = _per_layer(selected, may_skip, False)
    isolated = {name: Isolated() if r == "isolated" else r for name, r in reaches.items()}
    isolated = {name: cut for name, cut in isolated.items() if isinstance(cut, Isolated)}
    reaches |= dict.fromkeys(isolated, "isolated")
    weights = _per_layer(trained, weight, 1.0)
    for name, objective in chosen.items():
        check_exit(model, name, [getattr(part, "head", None) for part in built_in_parts(objective)])
        _check_reach(name, modules[name], objective, reaches[name], weights[name])
        if picks[name] is not None and needs_whole_output(objective):
            raise ValueError(
                f"The objective of {label(name)} needs the whole output. Remove pick= for this "
                "layer."
            )
        _check_skip(name, objective, skips[name])
    chosen = {n: for_picks(each, picks[n]) for n, each in one_per_layer(chosen, model).items()}
    last = output_layer(model)
    rules = {name: copy.deepcopy(rule) for name, rule in rules.items()}
    by_module = {modules[name]: rule for name, rule in rules.items()}
    sites, own = [], {id(tensor) for tensor in state_of(model)}
    for name, module in selected.items():
        check_pick(picks[name], f"The pick of {label(name)}")
        parent, _, key = name.rpartition(".")
        place = Placement(
            modules[parent] if name else None,
            key,
            frozenset(dict(module.named_parameters())),
            may_skip=skips[name],
            sequence_first=is_sequence_first(model, name),
            is_output_layer=module is last,
            may_run_in_pieces=may_run_in_pieces(modules, name) and forwards[name] is None,
            calls_out_proj=module in opened.values(),
            inner_rules=tuple(by_module[inner] for inner in module.modules() if inner in by_module),
        )
        needs = needs_of(chosen.get(name), picks[name])
        inputs = Inputs(targets.get(name), masks.get(name), isinstance(masks.get(name), Padding))
        site = Site(
            *(name, label(name), module, model, SiteState(forwards[name], needs.needs_axes)),
            place=place,
            objective=chosen.get(name),
            needs=needs,
            reach=reaches.get(name),
            pick=picks[name],
            inputs=inputs,
            sources=tuple(each_of((inputs.target, inputs.mask))),
            feeds=tuple(feeds.get(name, ())),
            rule=rules.get(name),
        )
        sites.append(site)
        if name in rules:
            place_unsized(rules[name], f"The feedback matrix of {site.label}", site, own)
            fit_rule(site, rules[name])
    for site in sites:
        place_unsized(chosen.get(site.name), f"The head of {site.label}", site, own)
        place_buffers(site.objective, site, own)
        if not all(source._detaches for source in site.sources):
            train_target(site)
        if is_padding(site.inputs.mask):
            note_padding(site.objective)
    checked, partition = Weights(weights, sites), Partition(isolated, runs_once(model, chosen))
    for attachment in earlier:
        attachment.end("was replaced by a later attach on its layers")
    return Attached(model, sites, checked, partition, inplace, local_scale)


def _keyed(values: Any) -> dict[Any, Any]:
    """A bare value applies to the model itself."""
    if isinstance(values, Mapping | nn.ModuleDict):
        return dict(values.items())
    return {} if values is None else {"": values}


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


def _earlier_attachments(model: nn.Module, selected: Mapping[str, nn.Module]) -> set[Attachment]:
    """Those that this one replaces."""
    for name, module in {"": model, **selected}.items():
        if any(tap.attachment.is_in_place for tap in taps_on(module)):
            raise ValueError(
                f"{label(name)} is attached with inplace=True, and a trainer may hold those heads. "
                "Call sg.remove(model) first. For two objectives on one layer, use "
                "sg.objectives.WeightedSum((1, first), (1, second))."
            )
    return {tap.attachment for module in selected.values() for tap in taps_on(module)}


def _per_layer(selected: Mapping[str, nn.Module], option: Any, default: Any) -> dict[str, Any]:
    if not isinstance(option, Mapping):
        return dict.fromkeys(selected, option)
    return dict.fromkeys(selected, default) | select(selected, option, "layer with an objective")


def _check_reach(name: str, module: nn.Module, objective: Any, reach: str, weight: Any) -> None:
    _checks.one_of(reach, REACHES, f"The reach of {label(name)}")
    is_idle = not isinstance(weight, torch.Tensor) and weight == 0
    if reach == "layer" and not (is_idle or state_of(module) or state_of(objective)):
        raise ValueError(f"{label(name)} has no parameters, {SENDS_NOTHING}")


def _check_skip(name: str, objective: Objective, may_skip: object) -> None:
    if not isinstance(may_skip, bool):
        raise TypeError(f"may_skip of {label(name)} must be True or False, found {may_skip!r}.")
    if may_skip and any(vars(part).get("gather") for part in built_in_parts(objective)):
        raise ValueError(
            f"{label(name)} may be skipped, but its objective gathers from all ranks, and would "
            "wait for one that skips it. Pass gather=False, or select a module that always runs."
        )
