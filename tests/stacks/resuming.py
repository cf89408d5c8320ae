"""The row of the matrix that stops a run midway, and goes on in a new process."""

from itertools import product

import torch
from torch import nn

import sidegrad as sg
from sidegrad import feedback, objectives
from tests.stacks.ranks import in_new_processes
from tests.stacks.routes import ROUTES, WAYS, Model, batch, loss_of, options_for, site, weight_for

NAME = "Resuming in a new process, bit for bit"


def build(route, seed):
    """A net with every kind of state: lazy heads, generators, and each rule's matrices."""
    torch.manual_seed(seed)
    objective = objectives.WeightedSum(
        (1, objectives.SupCon(sampled_anchors=3)),
        (1, objectives.PatchInfoNCE(1, 2)),
        (1, objectives.PredSim(3)),
        (1, objectives.DRTP(3)),
    )
    rules = {
        "feedback": {
            "stem": feedback.SignSymmetric("frSF"),
            "conv": feedback.SignSymmetric("brSF"),
            "block.0": feedback.Random(),
            "last": feedback.KolenPollack(),
        },
        "direct": {"conv": feedback.Direct(), "last": feedback.Direct()},
    }.get(route)
    torch.manual_seed(0)  # a teacher is no part of the state
    options = options_for(route, Model(nn.BatchNorm2d).eval()) | {"weight": weight_for(route, 1)}
    torch.manual_seed(seed)
    if options["target"] is not None:
        objective = objectives.WeightedSum((1, objective, 0), (1, objectives.Hint(), 1))
    net = sg.attach(Model(nn.BatchNorm2d), {site(route): objective}, feedback=rules, **options)
    return net, torch.optim.Adam(net.parameters(), 0.01)


def train(net, optimizer, way, steps):
    for step in steps:
        optimizer.zero_grad()
        loss_of(net, way, *batch(step, torch.float32)).backward()
        optimizer.step()


def final_states(folder, device):
    """For each route and way, the state after a resumed run and after an unbroken one."""
    unbroken = {}
    for route, way in product(ROUTES, WAYS):
        net, optimizer = build(route, seed=0)
        train(net, optimizer, way, range(2))
        torch.save((net.state_dict(), optimizer.state_dict()), folder / f"{route}-{way}.pt")
        train(net, optimizer, way, range(2, 4))
        unbroken[route, way] = net.state_dict()
    in_new_processes(_resume, (folder, str(device), torch.get_num_threads()))
    resumed = torch.load(folder / "resumed.pt")
    return {cell: (resumed[cell], state) for cell, state in unbroken.items()}


def _resume(_, folder, device, threads):
    torch.set_num_threads(threads)
    if device != "cpu":
        torch.set_default_device(device)
    states = {}
    for route, way in product(ROUTES, WAYS):
        parts = build(route, seed=1)
        for part, state in zip(parts, torch.load(folder / f"{route}-{way}.pt"), strict=True):
            part.load_state_dict(state)
        train(*parts, way, range(2, 4))
        states[route, way] = parts[0].state_dict()
    torch.save(states, folder / "resumed.pt")
