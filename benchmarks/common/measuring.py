"""Timing, memory and provenance for the benchmarks. They need Linux with glibc."""

import argparse
import ctypes
import multiprocessing
import os
import platform
import re
import socket
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import torch
import torch.distributed as dist

_libc = ctypes.CDLL("libc.so.6")
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


def flags(description, rounds):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=rounds)
    parser.add_argument("--plots", type=Path, default=Path("out/plots"), help="a folder")
    parser.add_argument("--small", action="store_true", help="for make cuda: small sizes")
    parser.add_argument("--seconds", type=float, default=3600, help="for make cuda: the time left")
    torch.manual_seed(0)
    return parser.parse_args()


def keep_freed_memory():
    """Have malloc reuse its pages, so that page faults do not swamp any side's time."""
    _libc.mallopt(_MMAP_MAX, 0)
    _libc.mallopt(_TRIM_THRESHOLD, -1)


def return_freed_memory():
    """Have malloc give pages back at once, so that resident memory follows live tensors."""
    _libc.mallopt(_MMAP_THRESHOLD, 2**16)
    _libc.mallopt(_TRIM_THRESHOLD, 2**16)


def milliseconds(runs, device, rounds, warm_up):
    """Time each of the named `runs` in turns, so that a drift in speed hits every side."""
    times = {name: [] for name in runs}
    for _ in range(warm_up + rounds):
        for name, run in runs.items():
            _wait(device)
            start = time.perf_counter()
            run()
            _wait(device)
            times[name].append(1e3 * (time.perf_counter() - start))
    return {name: torch.tensor(values[warm_up:]) for name, values in times.items()}


def extra_megabytes(function, device):
    """How far memory rises above its level before the call."""
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        function()
        return (torch.accelerator.max_memory_allocated(device) - before) / 1e6
    _libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    function()
    return (_status_bytes("VmHWM") - before) / 1e6


def tensor_megabytes(function):
    """The peak of the tensors that `function` allocates on the CPU."""
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        function()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())]
    return torch.tensor([0, *changes]).cumsum(0).max().item() / 1e6


def step_megabytes(build, device, *arguments):
    """In a new process, how far the step `build(device, *arguments)` raises memory, and to what."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_step_megabytes, (build, device, *arguments))


def _step_megabytes(build, device, *arguments):
    return_freed_memory()
    step = build(device, *arguments)
    step()
    rise = extra_megabytes(step, device)
    if device.type != "cpu":
        return rise, torch.accelerator.max_memory_allocated(device) / 1e6
    return rise, _status_bytes("VmHWM") / 1e6


def on_ranks(function, count, args):
    """Call `function(rank, args)` in so many processes of one thread, joined on loopback."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_on_rank, (function, count, folder, args), count)


def _on_rank(rank, function, count, folder, args):
    names = (name for _, name in socket.if_nameindex())
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for name in names if name.startswith("lo"))
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=count, rank=rank)
    torch.set_num_threads(1)
    keep_freed_memory()
    function(rank, args)
    dist.destroy_process_group()


def assert_same_gradients(first, second, tolerance=1e-3):
    """Check that two ways to take a step compute the same thing."""
    ours, theirs = (
        torch.cat([p.grad.flatten() for p in module.parameters() if p.requires_grad])
        for module in (first, second)
    )
    assert (ours - theirs).norm() <= tolerance * theirs.norm(), (
        ours - theirs
    ).norm() / theirs.norm()


def time_columns(times, baseline, digits=1):
    """For each name, its time and its ratio to `baseline`, round by round."""
    ratios = {name: spread(t / times[baseline], 2) for name, t in times.items()} | {baseline: "1"}
    return {name: [f"{t.quantile(0.5):,.{digits}f}", ratios[name]] for name, t in times.items()}


def plot(lines, xlabel, ylabel, path, log=False):
    """Draw `lines`, which maps each label to {x: y}."""
    from matplotlib.figure import Figure  # the command for a GPU runs without it

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    for (label, points), marker in zip(lines.items(), "osx^+v", strict=False):
        axes.plot(list(points), list(points.values()), marker=marker, label=label)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.set(**({"xscale": "log", "yscale": "log"} if log else {"ylim": (0, None)}))
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def spread(values, digits):
    """The median, and the quartiles in brackets."""
    low, median, high = values.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
    return f"{median:,.{digits}f} [{low:,.{digits}f}, {high:,.{digits}f}]"


def provenance(device, *packages):
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        family = re.search(r"cpu family\s*: (.*)", Path("/proc/cpuinfo").read_text())
        hardware = f"{name[1]}, CPU family {family[1]}" if name and family else platform.machine()
        hardware += ", AVX-512" * (torch.backends.cpu.get_cpu_capability() == "AVX512")
        hardware += f", {torch.get_num_threads()} threads"
    versions = "".join(f"; {name} {version(name)}" for name in packages)
    return f"{hardware}; torch {torch.__version__}; Python {platform.python_version()}{versions}."


def print_table(header, rows):
    print_head(header)
    for row in rows:
        print_row(row)
    print()


def print_head(header):
    print_row(header)
    print_row(["---"] * len(header))


def print_row(row):
    print("| " + " | ".join(row) + " |", flush=True)


def _wait(device):
    if device.type != "cpu":
        torch.get_device_module(device).synchronize(device)


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
