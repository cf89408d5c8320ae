"""Registers, spills and shared memory of the Triton kernels, from the compiler. Needs no GPU."""

import itertools
import re
import subprocess
import tempfile
from pathlib import Path

import measuring
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from sidegrad._kernels import triton_kernel, triton_launch
from sidegrad._kernels.form import Form

FORMS = Form(1024, 0.1), Form(1024, 0.01, inside_log=True, in_denominator=False)
UNTUNED = {"prepare": 16, "settle": triton_launch.PADDED_ROWS, "finish": 16}


def resources(name, config, dtype, features, form, arch):
    """Registers of a thread, bytes spilled, and bytes of shared memory."""
    rows = torch.empty(1024, features, dtype=dtype, device="meta")
    values = triton_launch.arguments(rows, rows[:, 0].long(), form)
    values |= {"start": 0, "stop": 1024, **config.kwargs}
    kernel = getattr(triton_kernel, name)
    constants = {n: values[n] for n in kernel.arg_names if n.isupper()}
    types = {n: "constexpr" if n.isupper() else mangle_type(values[n]) for n in kernel.arg_names}
    aligned = {
        (i,): [["tt.divisibility", 16]]
        for i, (n, kind) in enumerate(types.items())
        if kind[0] == "*" or (kind == "i32" and n not in triton_kernel.ANY_VALUE)
    }
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    options["enable_fp_fusion"] = True
    source = ASTSource(kernel, types, constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", arch, 32), options)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel").write_bytes(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "kernel"]
        report = subprocess.check_output(command, cwd=folder, text=True)
    counts = re.search(r"REG:(\d+) STACK:(\d+)", report).groups()  # spills go to the stack
    return *map(int, counts), compiled.metadata.shared


def builds(small):
    """Each kernel with each of its block sizes, on the usual types, widths and forms."""
    inputs = list(itertools.product((torch.float32, torch.bfloat16), (16, 64, 1024), FORMS))
    if small:
        inputs = [(torch.bfloat16, 16, FORMS[0]), (torch.float32, 1024, FORMS[1])]
    configs = {name: [triton.Config({"ROWS": rows})] for name, rows in UNTUNED.items()}
    for name, each in (configs | triton_launch.CONFIGS).items():
        for config, (dtype, features, form) in itertools.product(each[: 1 if small else 9], inputs):
            if name != "keep_products" or features > triton_launch.WIDEST:
                yield name, config, dtype, features, form


def main():
    args = measuring.flags(__doc__, rounds=1)
    measuring.print_head(
        ["GPU", "Builds", "Most registers", "Most spilled (B)", "Most shared (kB)"]
    )
    for arch in (80, 90):
        found = [resources(*build, arch) for build in builds(args.small)]
        registers, spilled, shared = map(max, zip(*found, strict=True))
        cells = f"sm_{arch}", len(found), registers, spilled, -(-shared // 1024)
        measuring.print_row(map(str, cells))
    print(f"\nTriton {triton.__version__}.")


if __name__ == "__main__":
    main()
