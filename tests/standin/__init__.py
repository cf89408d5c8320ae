"""A stand-in for a GPU: the devices "gpu:0" and "gpu:1", in host memory. It needs g++.

Backward runs on one thread per device, as on CUDA. Meta tensors run it on the caller's thread, so
they cannot show faults of thread-local state. The stand-in has no fused LSTM or GRU cells.

A process has one accelerator, and keeps it, so the stand-in gets a process of its own:

    python -m tests.standin examples/demo.py --device gpu
    python -m pytest tests/devices --device gpu
"""

import hashlib
import os
import subprocess
import types
from functools import cache, partial
from pathlib import Path

import torch

NAME = "gpu"


@cache
def load():
    """Register the devices. Call this before the process's first backward."""
    torch.ops.load_library(str(_built()))
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, _device_module())
    operators = torch.library.Library("aten", "IMPL")
    operators.impl("native_batch_norm", _batch_norm, "PrivateUse1")
    for name in ("mse_loss", "smooth_l1_loss"):
        operators.impl(name, partial(_reduced, getattr(torch.ops.aten, name).out), "PrivateUse1")
    return operators  # they are registered for as long as the cache holds this


def stalls():
    """How often the host has waited for a device, and how often it has copied to one."""
    return torch.tensor([torch.ops.standin.syncs(), torch.ops.standin.uploads()], device="cpu")


def _built():
    source, root = Path(__file__).with_name("standin.cpp"), Path(torch.__file__).parent
    key = hashlib.sha1(source.read_bytes()).hexdigest()[:8]
    library = source.parents[2] / "build" / f"standin-{torch.__version__}-{key}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        unfinished = library.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++20", "-O0", "-w", "-shared", "-fPIC", f"-I{root}/include"]
        links = [f"-L{root}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run(["g++", *flags, source, *links, "-o", unfinished], check=True)
        unfinished.replace(library)
    return library


def _device_module():
    def index(device):
        device = device if isinstance(device, int | None) else torch.device(device).index
        return torch.accelerator.current_device_index() if device is None else device

    def seed_all(seed):
        for each in (0, 1):
            gpu.set_rng_state(torch.Generator("cpu").manual_seed(seed).get_state(), each)

    gpu, operators = types.ModuleType(f"torch.{NAME}"), torch.ops.standin
    gpu.is_available = gpu.is_initialized = lambda: True
    gpu._initialized = True
    gpu._is_in_bad_fork = lambda: False
    gpu.device_count, gpu.current_device = (lambda: 2), (lambda: index(None))
    gpu.device = lambda device: torch.accelerator.device_index(index(device))
    gpu.synchronize = lambda device=None: None
    gpu.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    gpu.get_rng_state = lambda device=None: operators.rng_state(index(device))
    gpu.set_rng_state = lambda state, device=None: operators.set_rng_state(index(device), state)
    gpu.manual_seed_all = seed_all
    gpu.is_current_stream_capturing = lambda: False  # it has no graphs; a test may pretend
    return gpu


def _batch_norm(x, weight, bias, mean, var, *rest):
    """The native operator's schema hides its write to the statistics."""
    legit = torch.ops.aten._native_batch_norm_legit
    if mean is None:
        return legit.no_stats(x, weight, bias, *rest)
    return legit.default(x, weight, bias, mean, var, *rest)


def _reduced(loss, input, target, reduction=1, beta=1.0):
    """Their own wrappers resize the result on the way, of which the fallback would warn."""
    options = (0,) if loss is torch.ops.aten.mse_loss.out else (0, beta)
    each = loss(input, target, *options, out=torch.empty_like(input + target))
    return (each, each.mean(), each.sum())[reduction]
