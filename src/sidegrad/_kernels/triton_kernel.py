"""The contrastive loss in every form, in Triton. `triton_launch.py` runs these in their order.

In the two quadratic passes, a program owns a block of rows and walks over a strip of columns. That
needs no atomic adds, so results repeat exactly. Rows keep their own type, in which tensor cores
multiply half precision exactly, and are scaled to cosines afterwards. Scores are in powers of two.

`z`, `groups`, `push` and each line of `state` are padded to `count` rows, and `z` and `push` to
`FEATURES` features, so that the passes need no bounds.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"

import triton
import triton.language as tl

IGNORED = tl.constexpr(-100)
LOWEST = tl.constexpr(-1e4)  # below every score
BOOST = tl.constexpr(2.0**14)  # keeps small weights within float16, and no weight is above 2

# The lines of `state`. PUSHED is the set in a row's denominator, and PULLED its positives. Each has
# a top and then a sum of 2^(score - top); outside the log, the positives' sum is of their scores.
# `settle` replaces each sum by the derivative of the row's loss for it.
INVERSE, FACTOR, POSITIVES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
PUSHED, PULLED = tl.constexpr(3), tl.constexpr(5)
LINES = 7

# One build serves every number of rows.
ANY_VALUE = ["given", "anchors", "stop", "size"]
_kernel = triton.jit(do_not_specialize=ANY_VALUE)


@_kernel
def prepare(
    rows, labels, z, groups, state, given, features, count,
    FEATURES: tl.constexpr, COLD: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Scale each row by a power of two, which is exact, so that no product overflows."""
    i, d = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    label = tl.load(labels + i, i < given, IGNORED)
    present, source = (label != IGNORED)[:, None], rows + i[:, None] * features + d
    largest, square = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(0, FEATURES, WIDTH):
        x = tl.load(source + first, present & (first + d < features), 0.0).to(tl.float32)
        largest = tl.maximum(largest, tl.max(tl.abs(x), 1))
    exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 1), 253)
    factor = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    for first in range(0, FEATURES, WIDTH):
        x = tl.load(source + first, present & (first + d < features), 0.0).to(tl.float32)
        x *= factor[:, None]
        square += tl.sum(x * x, 1)
        tl.store(z + i[:, None] * FEATURES + first + d, x.to(z.dtype.element_ty))
    inverse = tl.div_rn(
        tl.where(square == 0, 0.0, 1.0), tl.sqrt_rn(tl.where(square == 0, 1.0, square))
    )
    tl.store(groups + i, label)
    tl.store(state + INVERSE * count + i, inverse)
    tl.store(state + FACTOR * count + i, factor)
    tl.store(state + POSITIVES * count + i, 0.0)
    top = LOWEST if COLD else 0.0
    _store(state + PUSHED * count + i, count, top, 0.0)
    _store(state + PULLED * count + i, count, top, 0.0)


@_kernel
def keep_products(
    z, kept, anchors, start, span,
    FEATURES: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """For wide rows: write the products of all rows with those of the strip to `kept`."""
    row, column = tl.program_id(0) * ROWS, start + tl.program_id(1) * ROWS
    mirrored = (start <= row) & (
        row < start + span
    )  # the strip holds this tile's transpose as well
    # The other kernels may take larger blocks, so this rounds up the anchors as they might.
    if (tl.minimum(row, column) < tl.cdiv(anchors, 128) * 128) & ~(mirrored & (column > row)):
        products = tl.zeros((ROWS, ROWS), tl.float32)
        for first in range(0, FEATURES, DEPTH):
            left = tl.load(_block(z + first, row, FEATURES, ROWS, DEPTH))
            right = tl.load(_block(z + first, column, FEATURES, ROWS, DEPTH))
            # Tensor cores round towards zero. The factor keeps this long sum out of them.
            products += 2 * tl.dot(left, tl.trans(right), input_precision="tf32x3")
        tl.store(_block(kept + (column - start), row, span, ROWS, ROWS), products / 2)
        if mirrored & (column < row):
            tl.store(_block(kept + (row - start), column, span, ROWS, ROWS), tl.trans(products / 2))


@_kernel
def add_sums(
    z, kept, groups, state, count, size, start, stop, span, scale,
    FEATURES: tl.constexpr, KEPT: tl.constexpr, COLD: tl.constexpr,
    INSIDE_LOG: tl.constexpr, IN_DENOMINATOR: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The first pass. `size` is only a key for tuning."""
    row = tl.program_id(0) * ROWS
    i = row + tl.arange(0, ROWS)
    positives = tl.load(state + POSITIVES * count + i)
    top, total = _load(state + PUSHED * count + i, count)
    pull_top, pull = _load(state + PULLED * count + i, count)
    for column in range(start, stop, COLUMNS):
        products = _products(z, kept, row, column, start, span, FEATURES, KEPT, ROWS, COLUMNS)
        j = column + tl.arange(0, COLUMNS)
        scores, pushed, pulled = _scores(products, groups, state, i, j, scale, IN_DENOMINATOR)
        top, total = _added(scores, pushed, top, total, COLD)
        if INSIDE_LOG:
            pull_top, pull = _added(scores, pulled, pull_top, pull, COLD)
        else:
            pull += tl.sum(tl.where(pulled, scores, 0.0), 1)
        positives += tl.sum(tl.where(pulled, 1.0, 0.0), 1)
    tl.debug_barrier()  # every thread has read what is written now
    tl.store(state + POSITIVES * count + i, positives)
    _store(state + PUSHED * count + i, count, top, total)
    _store(state + PULLED * count + i, count, pull_top, pull)


@_kernel
def settle(state, totals, count, anchors, INSIDE_LOG: tl.constexpr, ROWS: tl.constexpr):
    """One program turns the sums into the totals, and into derivatives for the second pass."""
    losses, counted = tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS,), tl.float32)
    for row in range(0, count, ROWS):
        i = row + tl.arange(0, ROWS)
        positives = tl.load(state + POSITIVES * count + i)
        top, total = _load(state + PUSHED * count + i, count)
        pull_top, pull = _load(state + PULLED * count + i, count)
        counts = (i < anchors) & (positives > 0) & (total != 0)
        total = tl.where(counts, total, 1.0)
        divisor = tl.where(counts, pull if INSIDE_LOG else positives, 1.0)
        pulled = pull_top + tl.log2(divisor) if INSIDE_LOG else pull / divisor
        losses += tl.where(counts, top - pulled + tl.log2(total), 0.0)
        weight = tl.where(counts, 1.0, 0.0)
        counted += weight
        _store(state + PUSHED * count + i, count, tl.where(counts, top, -LOWEST), weight / total)
        pull_top = tl.where(counts, pull_top, -LOWEST)
        _store(state + PULLED * count + i, count, pull_top, weight / divisor)
    _store(totals, 1, tl.sum(losses) * 0.6931471805599453, tl.sum(counted))


@_kernel
def add_push(
    z, kept, groups, state, push, count, size, anchors, start, stop, span, scale,
    FEATURES: tl.constexpr, KEPT: tl.constexpr, COLD: tl.constexpr,
    INSIDE_LOG: tl.constexpr, IN_DENOMINATOR: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The second pass adds up unit rows, weighted by the derivative for each score."""
    row, first = tl.program_id(0) * ROWS, tl.program_id(1) * WIDTH
    i, target = row + tl.arange(0, ROWS), _block(push + first, row, FEATURES, ROWS, WIDTH)
    result = tl.zeros((ROWS, WIDTH), tl.float32)
    end = stop if row < anchors else tl.minimum(stop, anchors)
    for column in range(start, end, COLUMNS):
        products = _products(z, kept, row, column, start, span, FEATURES, KEPT, ROWS, COLUMNS)
        j = column + tl.arange(0, COLUMNS)
        scores, pushed, pulled = _scores(products, groups, state, i, j, scale, IN_DENOMINATOR)
        weights = _softmax(scores, pushed, state + PUSHED * count, i, j, count, COLD)
        if INSIDE_LOG:
            weights -= _softmax(scores, pulled, state + PULLED * count, i, j, count, COLD)
        else:
            means = state + (PULLED + 1) * count
            weights -= tl.where(
                pulled, tl.load(means + i)[:, None] + tl.load(means + j)[None, :], 0.0
            )
        weights *= (tl.load(state + j) * BOOST)[None, :]
        others = tl.load(_block(z + first, column, FEATURES, COLUMNS, WIDTH))
        if others.dtype == tl.float32:
            part = tl.dot(weights, others, input_precision="tf32x3")
        else:  # a weight is the sum of two halves
            high = weights.to(others.dtype)
            part = tl.dot(
                high, others, tl.dot((weights - high.to(tl.float32)).to(others.dtype), others)
            )
        result += part * (1 / BOOST)
    if start > 0:
        result += tl.load(target)
    tl.store(target, result)


@_kernel
def finish(
    z, state, push, gradient, given, features, count, temperature,
    FEATURES: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Scaling to length one passes only the part of the gradient that lies across the row."""
    i, d = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    inverse, factor = _load(state + i[:, None], count)
    place, along = i[:, None] * FEATURES + d, tl.zeros((ROWS,), tl.float32)
    for first in range(0, FEATURES, WIDTH):
        unit = tl.load(z + place + first).to(tl.float32) * inverse
        along += tl.sum(unit * tl.load(push + place + first), 1)
    for first in range(0, FEATURES, WIDTH):
        unit = tl.load(z + place + first).to(tl.float32) * inverse
        across = (tl.load(push + place + first) - along[:, None] * unit) * (inverse / temperature)
        inside = (i[:, None] < given) & (first + d < features)
        tl.store(gradient + i[:, None] * features + first + d, across * factor, inside)


@triton.jit
def _block(matrix, row, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    offsets = tl.arange(0, ROWS)[:, None] * stride + tl.arange(0, COLUMNS)[None, :]
    return matrix + tl.cast(row, tl.int64) * stride + offsets


@triton.jit
def _load(line, count):
    return tl.load(line), tl.load(line + count)


@triton.jit
def _store(line, count, first, second):
    tl.store(line, first)
    tl.store(line + count, second)


@triton.jit
def _products(
    z, kept, row, column, start, span,
    FEATURES: tl.constexpr, KEPT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    if KEPT:
        products = tl.load(_block(kept + (column - start), row, span, ROWS, COLUMNS))
    else:
        left = tl.load(_block(z, row, FEATURES, ROWS, FEATURES))
        right = tl.load(_block(z, column, FEATURES, COLUMNS, FEATURES))
        products = tl.dot(left, tl.trans(right), input_precision="tf32x3")
    return products


@triton.jit
def _scores(products, groups, inverses, i, j, scale, IN_DENOMINATOR: tl.constexpr):
    """The scores, and which of them are in the denominator and among the positives."""
    scores = products * (tl.load(inverses + i) * scale)[:, None] * tl.load(inverses + j)[None, :]
    own, other = tl.load(groups + i)[:, None], tl.load(groups + j)[None, :]
    pairs = (own != IGNORED) & (other != IGNORED) & (i[:, None] != j[None, :])
    pushed = pairs if IN_DENOMINATOR else pairs & (own != other)
    return scores, pushed, pairs & (own == other)


@triton.jit
def _added(scores, members, top, total, COLD: tl.constexpr):
    scores = tl.where(members, scores, 2 * LOWEST)
    if COLD:
        before, top = top, tl.maximum(top, tl.max(scores, 1))
        total *= tl.exp2(before - top)
        scores -= top[:, None]
    return top, total + tl.sum(tl.exp2(scores), 1)


@triton.jit
def _softmax(scores, members, line, i, j, count, COLD: tl.constexpr):
    """Each row's softmax over `members`, plus each column's."""
    scores = tl.where(members, scores, LOWEST)
    own_top, own = _load(line + i[:, None], count)
    other_top, other = _load(line + j[None, :], count)
    if COLD:
        weights = tl.exp2(scores - own_top) * own + tl.exp2(scores - other_top) * other
    else:
        weights = tl.exp2(scores) * (own + other)
    return weights
