"""The Triton kernel against "tiled" in float64. On the CPU, set TRITON_INTERPRET=1."""

import warnings
from importlib.util import find_spec

import torch

from benchmarks.common import measuring
from sidegrad._kernels import gpu
from sidegrad.functional import supcon_loss

SIZES = [(12_800, 16), (1_000, 128), (500, 3_136)]  # rows and features


def loss_and_gradient(rows, labels, kernel):
    loss = supcon_loss(rows.requires_grad_(), labels, kernel=kernel)
    return loss.detach(), torch.autograd.grad(loss, rows)[0]


def main():
    args = measuring.flags(__doc__, rounds=1)
    if find_spec("triton") is None or args.device.type not in ("cuda", "cpu"):
        print("Skipped: triton, which is not installed or does not serve this device.")
        return
    sizes, dtypes = SIZES, [torch.float32, torch.bfloat16]
    if args.device.type == "cpu":
        sizes = [(150, 16), (70, 200)]  # the interpreter is slow
    warnings.filterwarnings("error", "sidegrad's Triton kernel")  # no falling back to "tiled"
    measuring.print_head(["Rows", "Features", "Type", "Loss error", "Gradient error"])
    for count, features in sizes:
        for dtype in dtypes:
            rows = torch.randn(count, features, device=args.device).to(dtype)
            labels = torch.randint(count // 10, (count,), device=args.device)
            right = loss_and_gradient(rows.double(), labels, "tiled")
            found = loss_and_gradient(rows, labels, "triton")
            # The gradient comes back in the rows' type, so it is compared with one rounded alike.
            right = right[0], right[1].to(dtype).double()
            errors = [float((a - b).norm() / b.norm()) for a, b in zip(found, right, strict=True)]
            shown = [f"{error:.0e}" for error in errors]
            measuring.print_row([f"{count:,}", str(features), str(dtype), *shown])
            if not max(errors) < max(1e-5, torch.finfo(dtype).eps):
                raise SystemExit("The Triton kernel is off.")
    if args.device.type == "cuda":
        for teacher in (None, rows):
            assert gpu.fuses_logits(rows, torch.bfloat16, teacher)
        print("\nThe fused pass over logits agrees with plain torch.")
    print(f"\n{measuring.provenance(args.device, 'triton')}")


if __name__ == "__main__":
    main()
