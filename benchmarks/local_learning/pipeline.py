"""Throughput of 8 conv blocks on two ranks of one thread each, over that of one process."""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import sidegrad as sg
from benchmarks.common import measuring
from benchmarks.local_learning import depth

BATCHES, SHAPE = 80, (32, 32, 16, 16)
SGD = partial(torch.optim.SGD, lr=1e-3)
ALONE, PLAIN = "isolated blocks, one process", "backprop, one process"


def build_model():
    torch.manual_seed(0)
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(SHAPE[1], 10))
    return nn.Sequential(*(depth.conv_block(SHAPE[1]) for _ in range(8)), head)


def build_net():
    objectives = {"[0-7]": sg.objectives.CrossEntropy(10)}
    return sg.attach(build_model(), objectives, reach=sg.Isolated(optimizer=SGD))


def looping(model, batches, step):
    optimizer = SGD(model.parameters())

    def run():
        for x, y in batches:
            step(x, y)
            optimizer.step()
            optimizer.zero_grad()

    return run


def runs_of(rank):
    batches = [(torch.randn(SHAPE), torch.randint(10, SHAPE[:1])) for _ in range(BATCHES)]
    own, halves = batches * (rank == 0), [(x.chunk(2)[rank], y.chunk(2)[rank]) for x, y in batches]
    net, plain, part = build_net(), build_model(), build_model()[4:] if rank else build_model()[:4]
    shared = nn.parallel.DistributedDataParallel(build_model())
    schedule = Schedule1F1B(PipelineStage(part, rank, 2, torch.device("cpu")), 4, F.cross_entropy)

    def backprop(model):
        return lambda x, y: F.cross_entropy(model(x), y).backward()

    def isolated(x, y):
        backprop(partial(net, local_target=y))(x, y)

    return {
        ALONE: looping(net.model[8], own, isolated),
        "isolated blocks, two unconnected processes": looping(net.model[8], batches[::2], isolated),
        "isolated blocks, `Pipeline`": partial(
            sg.distributed.Pipeline(build_net(), F.cross_entropy).train, batches
        ),
        PLAIN: looping(plain, own, backprop(plain)),
        "backprop, `torch.distributed.pipelining`": looping(
            part, batches, lambda x, y: schedule.step(target=y) if rank else schedule.step(x)
        ),
        "backprop, DDP on half batches": looping(shared, halves, backprop(shared)),
    }


def measure(rank, args):
    runs = {name: lambda run=run: (run(), dist.barrier()) for name, run in runs_of(rank).items()}
    times = measuring.milliseconds(runs, torch.device("cpu"), args.rounds, warm_up=1)
    if rank == 0:
        rows = [
            [
                name,
                f"{(1e3 * BATCHES * SHAPE[0] / each).quantile(0.5):,.0f}",
                measuring.spread(times[ALONE if "isolated" in name else PLAIN] / each, 2),
            ]
            for name, each in times.items()
        ]
        measuring.print_table(["Method", "Images per second", "Over one process"], rows)
        print(measuring.provenance(torch.device("cpu")), flush=True)


if __name__ == "__main__":
    measuring.on_ranks(measure, 2, measuring.flags(__doc__, rounds=5))
