"""A step under `torch.compile` with its defaults, beside hooks and a summed loss."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring
from benchmarks.common.hooks import Hooked
from benchmarks.steps import host, resnet

BASELINE = "hooks"


def small_layers():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(32)))
    return model, {nn.Linear: host.objective}, torch.randn(8, 16), None


def resnet18():
    x, y = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
    return resnet.resnet18(), {nn.Conv2d: sg.objectives.SupCon()}, x, y


def task(output, y):
    return output.mean() if y is None else F.cross_entropy(output, y)


def hooked_loss(hooked, x, y):
    output, local = hooked(x, y)
    return task(output, y) + local


def injected_loss(net, x, y):
    return task(net(x, local_target=y), y)


def measure(build, device, rounds):
    torch.compiler.reset()
    with device:
        model, objectives, x, y = build()
    nets = {r: sg.attach(copy.deepcopy(model), objectives, reach=r) for r in ("layer", "upstream")}
    for net in nets.values():
        net.initialize(x, local_target=y)
    modules = {BASELINE: Hooked(nets["upstream"])} | nets
    steps = {}
    for name, module in modules.items():
        loss = partial(hooked_loss if name == BASELINE else injected_loss, torch.compile(module))
        steps[name] = partial(host.step, list(module.parameters()), partial(loss, x, y))
        steps[name]()
    measuring.assert_same_gradients(modules["upstream"], modules[BASELINE], 1e-2)
    return measuring.time_columns(measuring.milliseconds(steps, device, rounds, 3), BASELINE, 2)


def main():
    args = measuring.flags(__doc__, rounds=30)
    measuring.keep_freed_memory()
    torch.set_num_threads(1)
    measuring.print_head(["Model", "Step", "Time (ms)", "Ratio"])
    jobs = {"32 small layers": (small_layers, 30), "ResNet-18, SupCon on every conv": (resnet18, 1)}
    for title, (build, more) in jobs.items():
        for name, columns in measure(build, args.device, more * args.rounds).items():
            measuring.print_row([title, name if name == BASELINE else f'`"{name}"`', *columns])
    print(f"\n{measuring.provenance(args.device)}")


if __name__ == "__main__":
    main()
