"""The host's time for a step of 32 tiny layers, each with `output.square().mean()`."""

import copy
from functools import partial

import torch
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring

BASELINE, SECOND = "losses summed by hand", "a second forward by hand"


def objective(output, target=None):
    return output.square().mean()


def by_hand(model, x, reach):
    local = 0
    for linear, tanh in model:
        output = linear(x.detach() if reach == "isolated" else x)
        if reach == "module":
            local = local + objective(tanh(linear(x.detach())))
        else:
            local = local + objective(linear(x.detach()) if reach == "layer" else output)
        x = tanh(output)
    return (x.detach() if reach == "isolated" else x).mean() + local


def injected(net, x, target):
    return net(x, local_target=target).mean()


def returned(net, x, target):
    output, local = net(x, local_target=target, return_local_loss=True)
    return output.mean() + local


def step(parameters, loss):
    for parameter in parameters:
        parameter.grad = None
    loss().backward()


def steps_on(device):
    with device:
        model = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(32)))
        x = torch.randn(8, 16)
    own = partial(step, list(model.parameters()))
    steps = {
        BASELINE: partial(own, partial(by_hand, model, x, "upstream")),
        SECOND: partial(own, partial(by_hand, model, x, "layer")),
    }
    for name, route in {
        '`"layer"`, returned': "layer",
        '`"layer"`, injected': "layer",
        '`"upstream"`, injected': "upstream",
        '`"layer"`, injected, each term apart': "layer",
        '`"upstream"`, injected, each term apart': "upstream",
        '`"isolated"`, injected': "isolated",
        '`"layer"` on a module that holds both, injected': "module",
    }.items():
        keys = [str(i) for i in range(32)] if route == "module" else [nn.Linear]
        reach = "layer" if route == "module" else route
        net = sg.attach(copy.deepcopy(model), dict.fromkeys(keys, objective), reach=reach)
        # A large target keeps terms from sharing a pass, as a large output would.
        target = x.new_empty(2**16) if "apart" in name else None
        loss = partial(returned if "returned" in name else injected, net, x, target)
        steps[name] = partial(step, list(net.parameters()), loss)
        steps[name]()
        own(partial(by_hand, model, x, route))
        measuring.assert_same_gradients(net, model)
    return steps


def main():
    args = measuring.flags(__doc__, rounds=300)
    torch.set_num_threads(1)
    times = measuring.milliseconds(steps_on(args.device), args.device, args.rounds, warm_up=20)
    columns = measuring.time_columns(times, BASELINE, digits=2)
    measuring.print_table(["Step", "Time (ms)", "Ratio"], [[n, *c] for n, c in columns.items()])
    print(measuring.provenance(args.device))


if __name__ == "__main__":
    main()
