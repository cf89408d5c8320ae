"""Run functions on real gloo ranks, over loopback."""

import multiprocessing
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
    """A folder that all ranks see."""
    return Path(os.environ["RANKS_FOLDER"])


def in_new_processes(function, args, count=1):
    """They are forked from one server, which has done the slow imports."""
    multiprocessing.set_forkserver_preload(["sidegrad", "pytest", "torch.distributed.fsdp"])
    torch.multiprocessing.start_processes(function, args, count, start_method="forkserver")


def outcomes(jobs, device, count=2):
    """Run each of the named `jobs` on all ranks. Returns None or the error for each."""
    with tempfile.TemporaryDirectory() as path:
        in_new_processes(_rank, (count, path, jobs, str(device)), count)
        each = [pickle.loads(Path(path, f"{rank}.pickle").read_bytes()) for rank in range(count)]
    return {name: next(filter(None, (found[name] for found in each)), None) for name in jobs}


def _rank(rank, count, path, jobs, device):
    os.environ.update(GLOO_SOCKET_IFNAME=loopback(), RANKS_FOLDER=path)
    torch.set_num_threads(1)
    if device != "cpu":
        torch.set_default_device(device)
    store = f"file://{path}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=30), world_size=count, rank=rank)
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
