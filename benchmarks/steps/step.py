"""A training step with a trivial objective on each conv of four conv-BatchNorm-ReLU blocks."""

import copy
from functools import partial

import torch
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring

BASELINE = "losses summed, reaching upstream"


def objective(output, target=None):
    return output.square().mean()


def by_hand(model, x, second_forward):
    local = 0
    for conv, norm, relu in model:
        output = conv(x)
        local = local + objective(conv(x.detach()) if second_forward else output)
        x = relu(norm(output))
    return x.mean() + local


def returned(net, x):
    output, local = net(x, return_local_loss=True)
    return output.mean() + local


def step(model, loss):
    model.zero_grad()
    loss(model).backward()


def measure(layout, args):
    with args.device:
        layers = [
            (nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()) for _ in range(4)
        ]
        model = nn.Sequential(*(nn.Sequential(*block) for block in layers)).to(memory_format=layout)
        x = torch.randn(32, 64, 16, 16).to(memory_format=layout)
    net = sg.attach(copy.deepcopy(model), {nn.Conv2d: objective})
    steps = {
        BASELINE: partial(step, model, lambda m: by_hand(m, x, second_forward=False)),
        "sidegrad, injected": partial(step, net, lambda n: n(x).mean()),
        "sidegrad, returned loss": partial(step, net, lambda n: returned(n, x)),
        "second forward by hand": partial(
            step, model, lambda m: by_hand(m, x, second_forward=True)
        ),
    }
    steps["second forward by hand"]()
    for name in ("sidegrad, injected", "sidegrad, returned loss"):
        steps[name]()
        measuring.assert_same_gradients(net, model)
    times = measuring.milliseconds(steps, args.device, args.rounds, warm_up=5)
    return measuring.time_columns(times, BASELINE)


def main():
    args = measuring.flags(__doc__, rounds=200)
    measuring.keep_freed_memory()
    plain, last = (measure(each, args) for each in (torch.contiguous_format, torch.channels_last))
    header = ["Step", "Time (ms)", "Ratio", "channels_last: time (ms)", "Ratio"]
    measuring.print_table(header, [[name, *plain[name], *last[name]] for name in plain])
    print(measuring.provenance(args.device))


if __name__ == "__main__":
    main()
