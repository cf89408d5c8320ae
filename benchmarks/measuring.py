"""Timing, memory and provenance for the benchmarks. They need Linux with glibc."""

import ctypes
import platform
import re
import time
from pathlib import Path

import torch

_libc = ctypes.CDLL("libc.so.6")
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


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


def spread(values, digits):
    """The median, and the quartiles in brackets."""
    low, median, high = values.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist()
    return f"{median:,.{digits}f} [{low:,.{digits}f}, {high:,.{digits}f}]"


def provenance(device):
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
        hardware = f"{name[1] if name else platform.machine()}, {torch.get_num_threads()} threads"
    return f"{hardware}; torch {torch.__version__}; Python {platform.python_version()}"


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")


def _wait(device):
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])
