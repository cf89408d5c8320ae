"""The work of one rank for SupCon with negatives from all ranks, beside the whole loss."""

import statistics
import time

import torch
import torch.distributed as dist
from torch import nn

import sidegrad as sg
from benchmarks.common import measuring

SAMPLES, FEATURES = 1024, 128  # of each rank


def processor_milliseconds(objective, rows, labels):
    """Ranks may share a core, so this is the thread's own time and not the clock's."""
    dist.barrier()
    start = time.thread_time()
    torch.autograd.grad(objective(rows, labels), rows)
    return 1e3 * (time.thread_time() - start)


def measure(rank, args):
    ranks = dist.get_world_size()
    torch.manual_seed(0)
    rows = torch.randn(ranks * SAMPLES, FEATURES, requires_grad=True)
    labels = torch.randint(10, (len(rows),))
    split = sg.objectives.SupCon(head=nn.Identity(), gather=SAMPLES)
    whole = sg.objectives.SupCon(head=nn.Identity())
    own = rows.detach().chunk(ranks)[rank].requires_grad_(), labels.chunk(ranks)[rank]
    torch.testing.assert_close(split(*own), whole(rows, labels))
    times = [
        (processor_milliseconds(split, *own), processor_milliseconds(whole, rows, labels))
        for _ in range(args.rounds)
    ]
    if rank == 0:
        ours, all_rows = map(statistics.median, zip(*times, strict=True))
        cells = f"{ours:.1f}", f"{all_rows:.1f}", f"{ours / all_rows:.2f}"
        measuring.print_row([str(ranks), *cells])


if __name__ == "__main__":
    flags = measuring.flags(__doc__, rounds=21)
    measuring.print_head(["Ranks", "Its own rows (ms)", "The whole loss (ms)", "Ratio"])
    for count in (1, 2, 4):
        measuring.on_ranks(measure, count, flags)
    torch.set_num_threads(1)
    print(f"\n{measuring.provenance(torch.device('cpu'))}")
