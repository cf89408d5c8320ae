"""Compile each Triton kernel for the GPU that is named, and print its bytes of shared memory."""

import re
import sys

import torch
from triton.backends.compiler import GPUTarget

from benchmarks.kernels import instructions
from sidegrad._kernels.form import Form
from sidegrad._kernels.triton import launch, linear, logits, passes

backend, arch, warp = sys.argv[1:]
target = GPUTarget(backend, int(arch) if arch.isdigit() else arch, int(warp))
narrow = instructions.arguments(16, torch.bfloat16, Form(1024, 0.1))
wide = instructions.arguments(1024, torch.float32, Form(1024, 0.01, True, False))
both = [linear.prepare, passes.add_sums, linear.settle, passes.add_push, linear.finish]
for values, more in (
    (narrow, [linear.sum_labels, linear.pull_labels]),
    (wide, [passes.keep_products, passes.keep_weights]),
):
    for kernel in (*both, *more):
        config = launch.configs(kernel, values)[0]
        options = {"num_warps": config.num_warps, "num_stages": config.num_stages}
        built = instructions.build(kernel, values | config.kwargs, target, **options)
        if kernel in (linear.sum_labels, linear.pull_labels):  # rows x features may pass 2^31
            offsets = re.findall(r"addptr .*, tensor<\d+x1xi(\d+)>", built.asm["ttir"])
            assert set(offsets) == {"64"}, kernel
        print(built.metadata.shared)

values = dict.fromkeys(["logits", "goals"], narrow["rows"]) | {"labels": narrow["labels"]}
values |= dict.fromkeys(["scale", "boost"], 0.5)
values |= {"losses": narrow["state"], "classes": 50_257, "SOFT": True, "BLOCK": logits.BLOCK}
print(instructions.build(logits.replace_by_errors, values, target, num_warps=16).metadata.shared)
