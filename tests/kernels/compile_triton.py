"""Compile the Triton kernel for the CUDA architectures named, which needs no GPU."""

import itertools
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from sidegrad._kernels.gpu import block_sizes
from sidegrad._kernels.triton_kernel import contrast_pass

FORMS = [("fp32", 128), ("fp16", 16), ("bf16", 64)]

if __name__ == "__main__":
    for arch, (kind, features), gradient in itertools.product(sys.argv[1:], FORMS, (False, True)):
        constants = {"GRADIENT": gradient, **block_sizes(features)}
        types = [f"*{kind}", "*fp32", "*i64", "*fp32", "*fp32", "i32", "i32", "fp32"]
        types += ["constexpr"] * len(constants)
        source = ASTSource(
            contrast_pass, dict(zip(contrast_pass.arg_names, types, strict=True)), constants
        )
        compiled = triton.compile(source, GPUTarget("cuda", int(arch), 32))
        print(len(compiled.asm["cubin"]), compiled.metadata.shared)
