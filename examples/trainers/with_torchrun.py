"""Injection under DDP. Start it with: torchrun --standalone --nproc-per-node 2 with_torchrun.py"""

import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from small_task import ACCUMULATE, RATE, batches, build_net, parser, report
from torch.nn.parallel import DistributedDataParallel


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
                report(net.losses)
    return net


def main():
    flags = parser(__doc__)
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
