"""Machine instructions for each pair of rows in the Triton kernels' loops. Needs no GPU."""

import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from benchmarks.common import measuring
from sidegrad._kernels.form import Form
from sidegrad._kernels.triton import launch, layout, passes

ROWS = 12_800
H100 = GPUTarget("cuda", 90, 32)
FORMS = {
    "Default form": Form(ROWS, 0.1),
    "Inside the log": Form(ROWS, 0.1, inside_log=True),
    "Decoupled": Form(ROWS, 0.1, in_denominator=False),
    "Temperature 0.01": Form(ROWS, 0.01),
}


def arguments(features, dtype, form):
    rows = torch.empty(ROWS, features, dtype=dtype, device="meta")
    labels = rows[:, 0].long()
    values = launch.arguments(rows, labels, form, form.build(rows))
    return values | {
        "start": 0,
        "stop": ROWS,
        "length": 1280,
        "parts": 6,
        "ranked": labels,
        "order": labels,
    }


def build(kernel, values, target, **options):
    """Compile `kernel` as a launch with `values` would."""
    types = {n: "constexpr" if n.isupper() else mangle_type(values[n]) for n in kernel.arg_names}
    aligned = {
        (i,): [["tt.divisibility", 16]]
        for i, (name, kind) in enumerate(types.items())
        if kind[0] == "*" or (kind == "i32" and name not in layout.ANY_VALUE)
    }
    source = ASTSource(kernel, types, {n: values[n] for n in types if n.isupper()}, aligned)
    return triton.compile(source, target, options | {"enable_fp_fusion": True})


def for_each_pair(kernel, values, config):
    """The length of the kernel's longest loop, over the pairs that a thread takes in it."""
    options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
    with tempfile.NamedTemporaryFile() as file:
        file.write(build(kernel, values | config.kwargs, H100, **options).asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        text = subprocess.check_output(command, text=True)
    jumps = re.findall(r"/\*([0-9a-f]{4,5})\*/[^;]*\bBRA\b[^;]*0x([0-9a-f]+)", text)
    length = max(int(at, 16) - int(to, 16) for at, to in jumps) // 16 + 1  # 16 bytes each
    return length * 32 * config.num_warps / (config.kwargs["ROWS"] * config.kwargs["COLUMNS"])


def both_passes(values, small):
    """With the block sizes that serve untuned, and with the best of those that are tried."""
    counts = [
        [
            for_each_pair(kernel, values, c)
            for c in launch.configs(kernel, values)[: 1 if small else None]
        ]
        for kernel in (passes.add_sums, passes.add_push)
    ]
    return f"{sum(map(min, counts)):.1f} ({sum(each[0] for each in counts):.1f})"


def main():
    args = measuring.flags(__doc__, rounds=1)
    forms = dict(list(FORMS.items())[: 1 if args.small else None])
    measuring.print_head(["Features", "Type", *forms])
    for features in (16,) if args.small else (16, 64):
        for dtype in (torch.float32, torch.bfloat16):
            cells = [both_passes(arguments(features, dtype, f), args.small) for f in forms.values()]
            measuring.print_row([str(features), str(dtype).removeprefix("torch."), *cells])
    print(f"\nTriton {triton.__version__}, for sm_90.")


if __name__ == "__main__":
    main()
