"""Run functions on two real gloo ranks, over loopback."""

import os
import pickle
import socket
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def folder():
    """A folder that both ranks see."""
    return Path(os.environ["RANKS_FOLDER"])


def outcomes(jobs, device):
    """Run each of the named `jobs` on both ranks. Returns None or the error for each."""
    with tempfile.TemporaryDirectory() as path:
        torch.multiprocessing.spawn(_rank, (path, jobs, str(device)), nprocs=2)
        first, second = (pickle.loads(Path(path, f"{rank}.pickle").read_bytes()) for rank in (0, 1))
    return {name: first[name] or second[name] for name in jobs}


def _rank(rank, path, jobs, device):
    os.environ.update(GLOO_SOCKET_IFNAME=loopback(), RANKS_FOLDER=path)
    torch.set_num_threads(1)
    if device != "cpu":
        torch.set_default_device(device)
    store = f"file://{path}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=30), world_size=2, rank=rank)
    results = dict.fromkeys(jobs)
    for name, job in jobs.items():
        try:
            job()
        except BaseException as error:  # pytest's failures are no Exceptions
            kind = AssertionError if isinstance(error, AssertionError) else RuntimeError
            results[name] = kind(traceback.format_exc())
    Path(path, f"{rank}.pickle").write_bytes(pickle.dumps(results))
    dist.barrier()
    os._exit(0)  # gloo's teardown can abort on a busy machine


def reraise(error):
    if error is not None:
        raise error
