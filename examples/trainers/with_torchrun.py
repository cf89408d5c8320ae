"""Injection under DDP. Start it with: torchrun --standalone --nproc-per-node 2 with_torchrun.py"""

import argparse
import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sidegrad as sg

ACCUMULATE, RATE = 2, 0.05


def batches():
    generator = torch.Generator().manual_seed(0)
    labels = torch.randint(4, (8, 32), generator=generator)
    inputs = torch.randn(8, 32, 16, generator=generator) + torch.eye(4, 16)[labels]
    return list(zip(inputs, labels, strict=True))


def build_net():
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 4)
    )
    net = sg.attach(model, {"[02]": sg.objectives.SupCon()}, weight=0.5)
    x, y = batches()[0]
    net.initialize(x, local_target=y)  # sizes the heads, which DDP and trainers need
    return net


def train(rank, ranks, device):
    net = build_net().to(device)
    shared = DistributedDataParallel(net)
    optimizer = torch.optim.SGD(net.parameters(), RATE)
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    for i, (x, y) in enumerate(batches()[rank::ranks], start=1):
        x, y, steps = x.to(device), y.to(device), i % ACCUMULATE == 0
        # One factor scales both the task's loss and the injected gradients.
        factor = scaler.scale(torch.full((), 1 / ACCUMULATE, device=device))
        with nullcontext() if steps else shared.no_sync():
            with torch.autocast(device.type, torch.float16):
                loss = F.cross_entropy(shared(x, local_target=y, local_scale=factor), y)
            (loss * factor).backward()
        if steps:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if rank == 0:
                print({name: round(float(value), 3) for name, value in net.metrics().items()})
    return net


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--save", help="write the trained wrapper's state here")
    flags = parser
    flags.add_argument("--init-method", default="env://", help="how the ranks find each other")
    args = flags.parse_args()
    rank, ranks, local_rank = (int(os.environ[n]) for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{local_rank}" if on_gpus else "cpu")
    backend = "nccl" if on_gpus else "gloo"
    dist.init_process_group(backend, args.init_method, world_size=ranks, rank=rank)
    net = train(rank, ranks, device)
    if args.save and rank == 0:
        torch.save(net.state_dict(), args.save)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
