"""The two quadratic passes of the contrastive loss, in Triton. Only `gpu.py` imports this file.

A program owns a block of rows and walks over all columns. That gives up the symmetry, and in return
needs no atomic adds, so results repeat exactly. Scores come from the rows in their own type, which
for half precision is exact on tensor cores, and are scaled to cosines in float32.
"""

import triton
import triton.language as tl


@triton.jit
def contrast_pass(  # type: ignore[no-untyped-def]
    rows,  # (count, features), in float32 or half precision
    inverse_lengths,  # (count,)
    groups,  # (count,), negative for an ignored row
    shares,  # (count,); read only with GRADIENT
    result,  # the sums (count,), or with GRADIENT the push (count, features)
    count,
    features,
    scale,  # log2(e) / temperature
    GRADIENT: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,  # features per step of a score
    WIDTH: tl.constexpr,  # features of the push per program
):
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    own = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    scale_i = tl.load(inverse_lengths + i, i < count, 0.0) * scale
    present_i = tl.load(groups + i, i < count, -1) >= 0
    sums = tl.zeros((BLOCK,), tl.float32)
    push = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(0, count, BLOCK):
        j = start + tl.arange(0, BLOCK).to(tl.int64)
        products = tl.zeros((BLOCK, BLOCK), tl.float32)
        for first in range(0, features, DEPTH):
            d = first + tl.arange(0, DEPTH)
            left = _block(rows, i, d, count, features)
            right = _block(rows, j, d, count, features)
            products = tl.dot(left, tl.trans(right), products, input_precision="tf32x3")
        inverse_j = tl.load(inverse_lengths + j, j < count, 0.0)
        present = present_i[:, None] & (tl.load(groups + j, j < count, -1) >= 0)[None, :]
        terms = tl.exp2(products * scale_i[:, None] * inverse_j[None, :])
        terms = tl.where(present & (i[:, None] != j[None, :]), terms, 0.0)
        if GRADIENT:
            share_i = tl.load(shares + i, i < count, 0.0)
            share_j = tl.load(shares + j, j < count, 0.0)
            units = _block(rows, j, own, count, features).to(tl.float32) * inverse_j[:, None]
            weights = terms * (share_i[:, None] + share_j[None, :])
            push = tl.dot(weights, units, push, input_precision="tf32x3")
        else:
            sums += tl.sum(terms, 1)
    if GRADIENT:
        inside = (i[:, None] < count) & (own[None, :] < features)
        tl.store(result + i[:, None] * features + own[None, :], push, inside)
    else:
        tl.store(result + i, sums, i < count)


@triton.jit
def _block(rows, i, d, count, features):  # type: ignore[no-untyped-def]
    inside = (i[:, None] < count) & (d[None, :] < features)
    return tl.load(rows + i[:, None] * features + d[None, :], inside, 0.0)
