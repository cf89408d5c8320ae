"""The quadratic passes of the contrastive loss.

A program owns a block of rows and walks over one part of the columns. It writes its own part of the
result, so there are no atomic adds, and results repeat exactly. With LEAN the loops see no labels:
`linear.py` deals with the positives. With KEPT the rows are too wide for registers, so products
with a strip of columns are kept in memory.
"""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"

import triton
import triton.language as tl

from sidegrad._kernels.triton.layout import (
    BIAS,
    LOWEST,
    POSITIVES,
    PULLED,
    PUSHED,
    SUM_LINES,
    UNIT,
    add_product,
    block,
    halves,
    kernel,
    load_two,
    product,
    store_two,
)  # fmt: skip


@kernel
def keep_products(
    high, low, kept, count, anchors, start, span,
    FEATURES: tl.constexpr, SPLIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Write the products of all rows with those of the strip, over UNIT, to `kept`."""
    row, column = _place(count, ROWS)
    column = start + column * ROWS
    mirrored = (start <= row) & (row < start + span)  # the strip holds this tile's transpose too
    # The other kernels may take larger blocks, so this rounds up the anchors as they might.
    if (tl.minimum(row, column) < tl.cdiv(anchors, 128) * 128) & ~(mirrored & (column > row)):
        products = tl.zeros((ROWS, ROWS), tl.float32)
        for first in range(0, FEATURES, COLUMNS):
            a, a_low = halves(high, low, block(first, row, FEATURES, ROWS, COLUMNS), SPLIT)
            b, b_low = halves(high, low, block(first, column, FEATURES, ROWS, COLUMNS), SPLIT)
            products = add_product(products, a, a_low, tl.trans(b), tl.trans(b_low), SPLIT)
        held = (products * ((0.5 if SPLIT else 1.0) / UNIT)).to(kept.dtype.element_ty)
        tl.store(block(kept + (column - start), row, span, ROWS, ROWS), held)
        if mirrored & (column < row):
            tl.store(block(kept + (row - start), column, span, ROWS, ROWS), tl.trans(held))


@kernel
def add_sums(
    high, low, kept, groups, state, sums, count, anchors, start, stop, span, length, scale,
    FEATURES: tl.constexpr, SPLIT: tl.constexpr, KEPT: tl.constexpr, LEAN: tl.constexpr,
    COLD: tl.constexpr, INSIDE_LOG: tl.constexpr, IN_DENOMINATOR: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The first pass finds each anchor's sums over `length` columns."""
    row, part = _place(anchors, ROWS)
    i, zeros = row + tl.arange(0, ROWS), tl.zeros((ROWS,), tl.float32)
    line, begin = sums + part.to(tl.int64) * SUM_LINES * count + i, start + part * length
    top, total, pull_top, pull, positives = zeros + LOWEST, zeros, zeros + LOWEST, zeros, zeros
    if KEPT:  # noqa: SIM102  # the first test is the compiler's
        if start > 0:
            top, total = load_two(line + PUSHED * count, count)
            pull_top, pull = load_two(line + PULLED * count, count)
            positives = tl.load(line + POSITIVES * count)
    if not KEPT:
        a, a_low = halves(high, low, block(0, row, FEATURES, ROWS, FEATURES), SPLIT)
    terms, own = tl.zeros((ROWS, COLUMNS), tl.float32), tl.load(groups + i)
    for column in range(begin, tl.minimum(begin + length, stop), COLUMNS):
        if KEPT:
            products = tl.load(block(kept + (column - start), row, span, ROWS, COLUMNS))
            products = products.to(tl.float32) * UNIT
        else:
            b, b_low = halves(high, low, block(0, column, FEATURES, COLUMNS, FEATURES), SPLIT)
            products = product(a, a_low, tl.trans(b), tl.trans(b_low), SPLIT)
        scores, others = _scores(products, state, i, column, count, scale, COLUMNS)
        if LEAN:
            terms += tl.where(others, tl.exp2(scores), 0.0)
        else:
            pushed, pulled = _sets(others, groups, own, column, IN_DENOMINATOR, COLUMNS)
            top, total = _added(scores, pushed, top, total, COLD)
            if INSIDE_LOG:
                pull_top, pull = _added(scores, pulled, pull_top, pull, COLD)
            else:
                ones = tl.where(pulled, scores * 0 + 1, 0.0)  # keeps the scores' layout
                pull += tl.sum(ones * scores, 1)
                positives += tl.sum(ones, 1)
    if LEAN:
        tl.store(line + (PUSHED + 1) * count, tl.sum(terms, 1))
    else:
        tl.debug_barrier()  # every thread has read what is written now
        store_two(line + PUSHED * count, count, top, total)
        store_two(line + PULLED * count, count, pull_top, pull)
        tl.store(line + POSITIVES * count, positives)


@kernel
def keep_weights(
    kept, groups, state, count, anchors, start, span, scale,
    LEAN: tl.constexpr, COLD: tl.constexpr, INSIDE_LOG: tl.constexpr, IN_DENOMINATOR: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Replace kept products by their weights, so that the second pass is one matrix product."""
    row, column = _place(count, ROWS)
    column, i = start + column * COLUMNS, row + tl.arange(0, ROWS)
    if tl.minimum(row, column) < tl.cdiv(anchors, 128) * 128:
        place = block(kept + (column - start), row, span, ROWS, COLUMNS)
        weights = _weights(
            tl.load(place).to(tl.float32) * UNIT, groups, state, i, column, count, scale,
            LEAN, COLD, INSIDE_LOG, IN_DENOMINATOR, COLUMNS,
        )  # fmt: skip
        tl.debug_barrier()
        tl.store(place, weights.to(kept.dtype.element_ty))


@kernel
def add_push(
    high, low, kept, groups, state, push, count, anchors, start, stop, span, length, scale,
    FEATURES: tl.constexpr, SPLIT: tl.constexpr, KEPT: tl.constexpr, LEAN: tl.constexpr,
    COLD: tl.constexpr, INSIDE_LOG: tl.constexpr, IN_DENOMINATOR: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The second pass adds up `length` unit rows, weighted by the derivative for each score."""
    row, rest = _place(count, ROWS)
    part, first = rest // (FEATURES // WIDTH), rest % (FEATURES // WIDTH) * WIDTH
    i, begin = row + tl.arange(0, ROWS), start + part * length
    if not KEPT:
        a, a_low = halves(high, low, block(0, row, FEATURES, ROWS, FEATURES), SPLIT)
    result = tl.zeros((ROWS, WIDTH), tl.float32)
    end = tl.minimum(begin + length, stop if row < anchors else tl.minimum(stop, anchors))
    for column in range(begin, end, COLUMNS):
        b, b_low = halves(high, low, block(first, column, FEATURES, COLUMNS, WIDTH), SPLIT)
        if KEPT:
            weights = tl.load(block(kept + (column - start), row, span, ROWS, COLUMNS))
        else:
            weights = _weights(
                product(a, a_low, tl.trans(b), tl.trans(b_low), SPLIT), groups, state, i, column,
                count, scale, LEAN, COLD, INSIDE_LOG, IN_DENOMINATOR, COLUMNS,
            )  # fmt: skip
        w = weights.to(tl.float16)
        w_low = (weights - w.to(tl.float32)).to(tl.float16) if SPLIT else w
        result = add_product(result, w, w_low, b, b_low, SPLIT)
    result *= 0.5 if SPLIT else 1.0
    target = block(push + first, part * count + row, FEATURES, ROWS, WIDTH)
    if KEPT:  # noqa: SIM102  # the first test is the compiler's
        if start > 0:
            result += tl.load(target)
    tl.store(target, result)


@triton.jit
def _place(height, ROWS: tl.constexpr):
    """This program's first row, and its number among those with that row."""
    blocks = tl.cdiv(height, ROWS)  # a grid's second axis ends at 65,535
    return tl.program_id(0) % blocks * ROWS, tl.program_id(0) // blocks


@triton.jit
def _scores(products, state, i, column, count, scale, COLUMNS: tl.constexpr):
    """The scores, which are far too low to count in an ignored column, and all but the diagonal."""
    bias = tl.load(state + BIAS * count + column + tl.arange(0, COLUMNS))
    return products * scale + bias[None, :], (i - column)[:, None] != tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _sets(others, groups, own, column, IN_DENOMINATOR: tl.constexpr, COLUMNS: tl.constexpr):
    """Which pairs are in the denominator, and which are positives."""
    same = own[:, None] == tl.load(groups + column + tl.arange(0, COLUMNS))[None, :]
    return others if IN_DENOMINATOR else ~same, others & same


@triton.jit
def _added(scores, members, top, total, COLD: tl.constexpr):
    if COLD:
        scores = tl.where(members, scores, 2 * LOWEST)
        before, top = top, tl.maximum(top, tl.max(scores, 1))
        total = total * tl.exp2(before - top) + tl.sum(tl.exp2(scores - top[:, None]), 1)
    else:
        total += tl.sum(tl.where(members, tl.exp2(scores), 0.0), 1)
    return top, total


@triton.jit
def _weights(
    products, groups, state, i, column, count, scale,
    LEAN: tl.constexpr, COLD: tl.constexpr, INSIDE_LOG: tl.constexpr, IN_DENOMINATOR: tl.constexpr,
    COLUMNS: tl.constexpr,
):  # fmt: skip
    """The derivative for each score, of its row's loss and of its column's."""
    scores, others = _scores(products, state, i, column, count, scale, COLUMNS)
    j, bias = column + tl.arange(0, COLUMNS), tl.load(state + BIAS * count + i)[:, None]
    if LEAN:
        weights = _softmax(scores, others, bias, state + PUSHED * count, i, j, count, COLD)
    else:
        pushed, pulled = _sets(others, groups, tl.load(groups + i), column, IN_DENOMINATOR, COLUMNS)
        weights = _softmax(scores, pushed, bias, state + PUSHED * count, i, j, count, COLD)
        if INSIDE_LOG:
            weights -= _softmax(scores, pulled, bias, state + PULLED * count, i, j, count, COLD)
        else:
            means = state + (PULLED + 1) * count
            both = tl.load(means + i)[:, None] + tl.load(means + j)[None, :]
            weights -= tl.where(pulled, both, 0.0)
    return weights


@triton.jit
def _softmax(scores, members, bias, line, i, j, count, COLD: tl.constexpr):
    """Each row's softmax over `members`, plus each column's. An ignored row gets zeros."""
    own_top, own = load_two(line + i[:, None], count)
    other_top, other = load_two(line + j[None, :], count)
    if COLD:
        scores = tl.where(members, scores + bias, 2 * LOWEST)
        weights = tl.exp2(scores - own_top) * own + tl.exp2(scores - other_top) * other
    else:
        weights = tl.where(members, tl.exp2(scores), 0.0) * (other * (bias == 0) + own)
    return weights
