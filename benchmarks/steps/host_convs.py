"""The host's time for a step of 16 tiny convs, with a built-in objective on each."""

import copy
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from benchmarks.built_ins import by_hand
from benchmarks.common import measuring
from benchmarks.common.hooks import Hooked
from benchmarks.steps import compiled, host
from sidegrad._engine import injection

BASELINE, SECOND = "hooks and a summed loss", "a second forward by hand"
ISOLATED = "isolated blocks by hand"
PEERS = {"layer": SECOND, "upstream": BASELINE, "isolated": ISOLATED}
FORMULAS = {"SupCon": partial(by_hand.supcon, temperature=0.1), "CrossEntropy": F.cross_entropy}


class ByHand(nn.Module):
    def __init__(self, head, formula):
        super().__init__()
        self.weight, self.bias, self.formula = head.weight, head.bias, formula

    def forward(self, maps, y):
        return self.formula(by_hand.projected(self, maps), y)


def steps_on(device, name):
    with device:
        layers = [layer for _ in range(16) for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.Tanh())]
        model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * 6 * 6, 4))
        x, y = torch.randn(8, 4, 6, 6), torch.arange(8) % 4
    objective = sg.objectives.SupCon() if name == "SupCon" else sg.objectives.CrossEntropy(4)
    net = sg.attach(model, {nn.Conv2d: objective})
    net.initialize(x, local_target=y)
    formulas = {layer: ByHand(o.head, FORMULAS[name]) for layer, o in net.objectives.items()}
    plain = SimpleNamespace(model=model, objectives=formulas)
    modules = {
        BASELINE: Hooked(plain),
        SECOND: Hooked(plain, "layer"),
        ISOLATED: Hooked(plain, "isolated"),
    }
    for reach in PEERS:
        twin = copy.deepcopy(net)
        modules[f'`"{reach}"`'] = sg.attach(twin.remove(), dict(twin.objectives), reach=reach)
    twin = copy.deepcopy(net)
    in_place = sg.attach(twin.remove(), dict(twin.objectives), inplace=True)
    steps = {}
    for method, module in modules.items():
        loss = compiled.hooked_loss if isinstance(module, Hooked) else compiled.injected_loss
        steps[method] = partial(host.step, list(module.parameters()), partial(loss, module, x, y))
        steps[method]()
    loss = partial(compiled.injected_loss, in_place.model, x, y)
    steps['`"layer"`, in place'] = partial(host.step, list(in_place.parameters()), loss)
    torch.optim.SGD(in_place.parameters(), 0).step()
    for reach, peer in PEERS.items():
        net = modules[f'`"{reach}"`']
        measuring.assert_same_gradients(net, modules[peer])
        torch.optim.SGD(
            net.parameters(), 0
        ).step()  # until one holds the heads, each step checks that
    return steps


def main():
    args = measuring.flags(__doc__, rounds=200)
    torch.set_num_threads(1)
    # Eight terms share a pass, as with 256 channels and a batch of 100.
    injection._SHARED = 8 * (8 * 4 * 3 * 3 + 8)
    measuring.print_head(["Objective", "Step", "Time (ms)", "Ratio"])
    for name in FORMULAS:
        times = measuring.milliseconds(steps_on(args.device, name), args.device, args.rounds, 20)
        for method, columns in measuring.time_columns(times, BASELINE, digits=2).items():
            measuring.print_row([f"`{name}`", method, *columns])
    print(f"\n{measuring.provenance(args.device)}")


if __name__ == "__main__":
    main()
