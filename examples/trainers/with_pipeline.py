"""Blocks in parallel. Start it with: torchrun --standalone --nproc-per-node 2 with_pipeline.py"""

import argparse
import os
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import sidegrad as sg


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--init-method", default="env://", help="how the ranks find each other")
    rank, ranks, local_rank = (int(os.environ[n]) for n in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{local_rank}" if on_gpus else "cpu")
    backend, meeting = "nccl" if on_gpus else "gloo", flags.parse_args().init_method
    dist.init_process_group(backend, meeting, world_size=ranks, rank=rank)

    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(2 * ranks)]
    model, x = nn.Sequential(*blocks, nn.Linear(32, 4)), torch.randn(6000, 32)
    reach = sg.Isolated(optimizer=partial(torch.optim.Adam, lr=0.01))
    net = sg.attach(model, {tuple(blocks): sg.objectives.CrossEntropy(4)}, reach=reach)
    batches = [(part, part[:, :4].argmax(1)) for part in x.split(64)]

    pipeline = sg.distributed.Pipeline(net, F.cross_entropy, device=device)
    pipeline.train(batches[10:])
    right = torch.cat(pipeline.evaluate(batches[:10], lambda logits, y: logits.argmax(1) == y))
    if rank == 0:
        print(f"held-out accuracy {100 * right.float().mean():.1f}%")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
