"""A step with hints at a share of the task's gradient, beside a fixed weight and beside hooks."""

import copy
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring
from benchmarks.local_learning import depth

BASELINE, SHARE, STAGES = "sidegrad, fixed weight", 0.3, 4


def by_hand(model, heads, x, target):
    """Each share needs the gradient at its layer first, which is one more pass for each loss."""
    outputs = [x := stage(x) for stage in model]
    total, local = x.square().mean(), 0
    for output, head in list(zip(outputs, heads, strict=True))[::-1]:
        leaf = output.detach().requires_grad_()
        F.mse_loss(head.transform(leaf), target).backward()
        (g,) = torch.autograd.grad(total + local, output, retain_graph=True)
        local = local + (output * (SHARE * g.norm() / leaf.grad.norm() * leaf.grad)).sum()
    return total + local


def step(net, loss):
    net.zero_grad()
    loss().backward()


def main():
    args = measuring.flags(__doc__, rounds=100)
    measuring.keep_freed_memory()
    with args.device:
        model = nn.Sequential(*(depth.conv_block(64) for _ in range(STAGES)))
        x, target = torch.randn(2, 32, 64, 16, 16)
    steps, nets = {}, {}
    for name, weight in {
        BASELINE: 1.0,
        "sidegrad, share": sg.Share(SHARE),
        'sidegrad, share with `conflict="project"`': sg.Share(SHARE, conflict="project"),
    }.items():
        hints = {"?": sg.objectives.Hint()}
        net = nets[name] = sg.attach(copy.deepcopy(model), hints, weight=weight, reach="upstream")
        steps[name] = partial(
            step, net, lambda net=net: net(x, local_target=target).square().mean()
        )
        steps[name]()
    twin = copy.deepcopy(nets["sidegrad, share"])
    heads = [objective.head for objective in twin.objectives.values()]
    steps["a share by hand"] = partial(
        step, twin, partial(by_hand, twin.remove(), heads, x, target)
    )
    steps["a share by hand"]()
    measuring.assert_same_gradients(nets["sidegrad, share"], twin)
    times = measuring.milliseconds(steps, args.device, args.rounds, warm_up=5)
    columns = measuring.time_columns(times, BASELINE)
    measuring.print_table(["Step", "Time (ms)", "Ratio"], [[n, *c] for n, c in columns.items()])
    print(measuring.provenance(args.device))


if __name__ == "__main__":
    main()
