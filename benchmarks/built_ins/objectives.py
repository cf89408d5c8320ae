"""Each built-in's loss and gradient over its formula by hand, in both memory formats.

On the CPU it compares times. On any other device it counts bytes, under bfloat16 autocast:

    python -m tests.standin benchmarks/built_ins/objectives.py --device gpu
"""

from functools import partial

import torch
from torch import nn

import sidegrad as sg
from benchmarks.built_ins import by_hand
from benchmarks.common import measuring
from benchmarks.steps.traffic import Traffic

LAYOUTS = {"contiguous": torch.contiguous_format, "channels last": torch.channels_last}
SHAPE = (by_hand.SAMPLES, by_hand.CHANNELS, by_hand.SIZE, by_hand.SIZE)
RANDOM = ("MaskedGeneration", "PatchInfoNCE")  # whose two forms draw other numbers


def gradients(loss, objective, maps, target):
    """An objective that asks for float32 gets it, in both forms."""
    casts = not maps.is_cpu and getattr(objective, "follows_autocast", False)
    with torch.autocast(maps.device.type, torch.bfloat16, enabled=casts):
        value = loss(maps if casts else maps.float(), target)
    leaves = [maps, *(p for p in objective.parameters() if p.requires_grad)]
    return torch.autograd.grad(value, leaves, allow_unused=True)


def hebbian_steps(x, layout):
    layer = nn.Conv2d(SHAPE[1], SHAPE[1], 3, padding=1, bias=False).to(memory_format=layout)
    net = sg.attach(layer, sg.objectives.Hebbian("soft"), reach="isolated")
    own = torch.autocast(x.device.type, torch.bfloat16, enabled=not x.is_cpu)
    ours = own(lambda: net(x, return_local_loss=True)[1])
    return (
        lambda: torch.autograd.grad(ours(), layer.weight),
        own(lambda: [by_hand.soft_hebb(layer, x)]),
    )


def pairs(layout, dtype):
    maps = torch.randn(SHAPE, dtype=dtype).contiguous(memory_format=layout).requires_grad_()
    for name, (objective, target, formula) in by_hand.cases(maps.detach()).items():
        objective(maps.float(), target)
        objective.to(memory_format=layout)
        losses = objective, partial(formula, objective)
        yield name, [partial(gradients, loss, objective, maps, target) for loss in losses]
    yield "Hebbian", hebbian_steps(maps.detach(), layout)


def bytes_of(run):
    with Traffic() as traffic:
        run()
    return traffic.moved


def compared(name, runs, args):
    found = [torch.cat([g.flatten() for g in run() if g is not None]) for run in runs]
    if args.device.type != "cpu":
        ours, theirs = map(bytes_of, runs)
        return f"{theirs / 1e6:.0f}", f"{ours / theirs:.2f}"
    assert name in RANDOM or (found[0] - found[1]).norm() <= 2e-3 * found[1].norm(), name
    times = measuring.milliseconds(dict(enumerate(runs)), args.device, args.rounds, warm_up=1)
    return f"{times[1].median():.1f}", f"{(times[0] / times[1]).median():.2f}"


def main():
    args, rows = measuring.flags(__doc__, rounds=15), {}
    is_cpu = args.device.type == "cpu"
    measuring.keep_freed_memory()
    torch.set_num_threads(1)
    torch.set_default_device(None if is_cpu else args.device)
    for layout in LAYOUTS.values():
        for name, runs in pairs(layout, torch.float32 if is_cpu else torch.bfloat16):
            rows.setdefault(name, [f"`{name}`"]).extend(compared(name, runs, args))
    unit = "ms" if is_cpu else "MB"
    header = [cell for name in LAYOUTS for cell in (f"By hand, {name} ({unit})", "Ratio")]
    measuring.print_table(["Objective", *header], [rows[name] for name in sorted(rows)])
    if is_cpu:
        print(measuring.provenance(args.device))


if __name__ == "__main__":
    main()
