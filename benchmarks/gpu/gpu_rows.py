"""Tables of time, launches and peak memory, for `gpu/run.py`.

A job is a list of rows with a process of its own, so a fault on the device ends that job alone.
The jobs compile side by side. Then they are measured one at a time, on a quiet machine.
"""

import multiprocessing
import os
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks.common import measuring

COMPILING = 0.7  # of the time that is left
INCOMPLETE = 75  # the exit status if time ran out


class Row(NamedTuple):
    name: str
    build: Callable  # takes the flags, and returns what to time
    compiles: bool = False


class SkipError(Exception):
    """This row cannot run here, through no fault."""


def compiled(function, args):
    if args.small or args.device.type not in ("cpu", "cuda"):
        raise SkipError("nothing is compiled in a trial")
    return torch.compile(function, dynamic=False)


def replayed(step, args):
    """`step` as a CUDA graph. Its memory is then in the graph's pool, which is measured here."""
    if args.device.type != "cuda":
        raise SkipError("it needs CUDA")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(stream)

    def capture():
        with torch.cuda.graph(graph):
            step()

    def replay():
        graph.replay()

    replay.megabytes, replay.step = measuring.extra_megabytes(capture, args.device), step
    return replay


def table(title, jobs, args):
    """Print the rows of all jobs, and return an exit status."""
    end, failed, late = time.monotonic() + args.seconds, False, False
    measuring.print_head([title, "Time (ms)", "Launches", "Peak memory (MB)"])
    width = max(2, len(os.sched_getaffinity(0)))
    for wave in (jobs[first : first + width] for first in range(0, len(jobs), width)):
        for name, *cells in _in_processes(wave, args, end) if _forks(args) else _here(wave, args):
            failed |= cells[0].startswith("FAILED")
            late |= cells[0].startswith("out of time")
            measuring.print_row([name, *cells, "-", "-"][:4])
    print(f"\n{measuring.provenance(args.device)}")
    return 1 if failed else INCOMPLETE if late else 0


def _forks(args):
    return args.device.type in ("cpu", "cuda")  # a new process would lack the stand-in device


def _here(jobs, args):
    return ([row.name, *_measured(_built(row, args), args)] for job in jobs for row in job)


def _in_processes(jobs, args, end):
    context, workers = multiprocessing.get_context("spawn"), []
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # each core has a job already
    for job in jobs:
        pipe, theirs = context.Pipe()
        process = context.Process(target=_work, args=(job, args, theirs), daemon=True)
        process.start()
        theirs.close()
        workers.append((job, process, pipe))
    ready_by = time.monotonic() + COMPILING * (end - time.monotonic())
    troubles = [_received(process, pipe, ready_by) for _, process, pipe in workers]
    for (job, process, pipe), trouble in zip(workers, troubles, strict=True):
        if not trouble:
            pipe.send("measure")
        for row in job:
            cells = trouble or _received(process, pipe, end)
            trouble = None if process.is_alive() else cells
            yield [row.name, *cells]
        process.kill()


def _received(process, pipe, end):
    try:
        if pipe.poll(max(0, end - time.monotonic())):
            return pipe.recv()
        cells = ["out of time: run this part alone, with --parts"]
    except EOFError:
        cells = ["FAILED: its process ended"]
    process.kill()
    process.join()
    return cells


def _work(job, args, pipe):
    torch.backends.cudnn.benchmark = True
    ahead = {row.name: _built(row, args) for row in job if row.compiles}
    if args.device.type == "cuda":
        torch.cuda.empty_cache()
    pipe.send(None)
    pipe.recv()
    for row in job:
        pipe.send(_measured(ahead.pop(row.name, None) or _built(row, args), args))
    pipe.recv()


def _built(row, args):
    """What to time, after its first run; or else why there is nothing."""
    try:
        torch.manual_seed(0)
        run = row.build(args)
        run()
    except Exception as error:
        return _trouble(error)
    return run


def _measured(run, args):
    if isinstance(run, str):
        return [run]
    try:
        once = measuring.milliseconds({"": run}, args.device, 1, warm_up=1)[""]
        rounds = 2 if args.small else int((150 / once).clamp(3, args.rounds))
        times = measuring.milliseconds({"": run}, args.device, rounds, warm_up=0)[""]
        cells = [measuring.spread(times, 3)]
        if args.device.type != "cuda":
            return cells
        with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
            run()
            torch.cuda.synchronize()
        launches = sum(event.device_type == DeviceType.CUDA for event in trace.events())
        peak = getattr(run, "megabytes", None) or measuring.extra_megabytes(run, args.device)
    except Exception as error:
        return [_trouble(error)]
    return [*cells, f"{launches:,}", f"{peak:,.0f}"]


def _trouble(error):
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    if isinstance(error, SkipError | ModuleNotFoundError):
        return f"skipped: {error}"
    return f"FAILED: {error!r}"[:200].replace("|", "/")
