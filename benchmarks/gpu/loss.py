"""The contrastive loss and its gradient at many sizes, beside its peers in their best form."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import AuxRequest, flex_attention

from benchmarks.common import measuring
from benchmarks.gpu import gpu_rows
from benchmarks.kernels.contrastive import TEMPERATURE, pull_of
from sidegrad.functional import supcon_loss

SIZES = [(12_800, 16), (256, 128), (2_048, 128), (32_768, 16), (32_768, 128), (8_192, 512)]
SIZES += [(256, 3_136), (12_800, 3_136)]  # rows and features
GROUP = 8  # rows with one label. The peers may rely on their being adjacent


def dense(z):
    scores = (z @ z.T).float() / TEMPERATURE
    index = torch.arange(len(z), device=z.device)
    return scores.masked_fill(index[:, None] == index, -torch.inf).logsumexp(1)


def flex(z):
    """The log-sum-exp that FlexAttention returns beside its output."""

    def without_itself(score, batch, head, row, column):
        return score.where(row != column, -torch.inf)

    rows = z[None, None]
    values = rows.new_zeros(*rows.shape[:3], 16)  # the narrowest that it takes
    options = {"scale": 1 / TEMPERATURE, "return_aux": AuxRequest(lse=True)}
    return flex_attention(rows, rows, values, without_itself, **options)[1].lse


def by_formula(log_sum_exp, rows, labels):
    z = F.normalize(rows.float(), dim=1)
    return log_sum_exp(z.to(rows.dtype)).mean() - pull_of(z.unflatten(0, (-1, GROUP)))


METHODS = {
    "sidegrad": supcon_loss,
    "dense, eager": partial(by_formula, dense),
    "dense, compiled": partial(by_formula, dense),
    "FlexAttention, compiled": partial(by_formula, flex),
}


def build(size, dtype, method, args):
    if "Flex" in method and (args.device.type != "cuda" or size[1] > 256):
        raise gpu_rows.SkipError("it needs CUDA, and at most 256 features")
    rows = torch.randn(size, device=args.device).to(dtype).requires_grad_()
    labels, loss = torch.arange(len(rows), device=args.device) // GROUP, METHODS[method]
    loss = gpu_rows.compiled(loss, args) if "compiled" in method else loss
    torch.testing.assert_close(loss(rows, labels), supcon_loss(rows, labels), rtol=1e-2, atol=0)
    return lambda: torch.autograd.grad(loss(rows, labels), rows)


def main():
    args = measuring.flags(__doc__, rounds=30)
    jobs = [
        [
            gpu_rows.Row(
                f"{size[0]:,} x {size[1]:,}, {str(dtype).removeprefix('torch.')}, {method}",
                partial(build, size, dtype, method),
                compiles="eager" not in method,
            )
            for method in methods
        ]
        for methods in (list(METHODS)[:2], list(METHODS)[2:])  # slow compiles cost only their rows
        for size in ([(64, 16)] if args.small else SIZES)
        for dtype in (torch.float32, torch.bfloat16)
    ]
    raise SystemExit(gpu_rows.table("Loss and gradient", jobs, args))


if __name__ == "__main__":
    main()
