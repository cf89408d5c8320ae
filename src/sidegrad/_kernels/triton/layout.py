"""How the contrastive kernels hold their data.

Rows are normalised, multiplied by UNIT and held in float16, as `high`. With SPLIT, `low` holds what
that rounding lost, and three products give float32's accuracy. Everything is padded to `count` rows
and FEATURES features, so the passes need no bounds. Scores are in powers of two.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"

import triton
import triton.language as tl

IGNORED = tl.constexpr(-100)
LOWEST = tl.constexpr(-1e4)  # below every score
UNIT = tl.constexpr(2.0**10)  # keeps `low` within float16's normal numbers
BOOST = tl.constexpr(2.0**14)  # does so for small weights, and no weight is above 2

# The lines of `state`, and of each part of `sums`. PUSHED is the set in a row's denominator, and
# PULLED its positives. Each has a top and then a sum of 2^(score - top); outside the log, the
# positives' sum is of their scores. In `state`, the derivative of the row's loss replaces each sum.
PUSHED, PULLED = tl.constexpr(0), tl.constexpr(2)
POSITIVES, SUM_LINES = tl.constexpr(4), tl.constexpr(5)
BIAS, INVERSE, FACTOR, STATE_LINES = tl.constexpr(4), tl.constexpr(5), tl.constexpr(6), 7

# One build works for every number of rows.
ANY_VALUE = ["given", "anchors", "stop", "parts"]
kernel = triton.jit(do_not_specialize=ANY_VALUE)


@triton.jit
def block(matrix, row, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    lines = tl.arange(0, ROWS).to(tl.int64)[:, None] * stride
    return matrix + tl.cast(row, tl.int64) * stride + (lines + tl.arange(0, COLUMNS)[None, :])


@triton.jit
def load_two(line, count):
    return tl.load(line), tl.load(line + count)


@triton.jit
def store_two(line, count, first, second):
    tl.store(line, first)
    tl.store(line + count, second)


@triton.jit
def halves(high, low, place, SPLIT: tl.constexpr):
    first = tl.load(high + place)
    return first, tl.load(low + place) if SPLIT else first


@triton.jit
def units(high, low, place, SPLIT: tl.constexpr):
    whole = tl.load(high + place).to(tl.float32)
    if SPLIT:
        whole += tl.load(low + place).to(tl.float32)
    return whole * (1 / UNIT)


@triton.jit
def product(a, a_low, b, b_low, SPLIT: tl.constexpr):
    return tl.dot(a, b, tl.dot(a_low, b, tl.dot(a, b_low))) if SPLIT else tl.dot(a, b)


@triton.jit
def add_product(total, a, a_low, b, b_low, SPLIT: tl.constexpr):
    """With SPLIT this adds twice the product."""
    # Tensor cores round towards zero. The factor keeps a long sum out of them.
    return total + 2 * product(a, a_low, b, b_low, True) if SPLIT else tl.dot(a, b, total)
