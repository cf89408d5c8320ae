"""The parts of the contrastive loss whose work is linear in rows."""

# mypy: disable-error-code="no-untyped-def, no-untyped-call"

import triton
import triton.language as tl

from sidegrad._kernels.triton.layout import (
    BIAS,
    BOOST,
    FACTOR,
    IGNORED,
    INVERSE,
    LOWEST,
    POSITIVES,
    PULLED,
    PUSHED,
    SUM_LINES,
    UNIT,
    halves,
    kernel,
    load_two,
    store_two,
    units,
)  # fmt: skip


@kernel
def prepare(
    rows, labels, high, low, groups, state, given, features, count,
    FEATURES: tl.constexpr, SPLIT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Normalise the rows. A power of two comes first, so that no square overflows."""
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
    empty = square == 0
    inverse = tl.div_rn(tl.where(empty, 0.0, 1.0), tl.sqrt_rn(tl.where(empty, 1.0, square)))
    for first in range(0, FEATURES, WIDTH):
        x = tl.load(source + first, present & (first + d < features), 0.0).to(tl.float32)
        x, place = (
            x * factor[:, None] * (inverse * UNIT)[:, None],
            i[:, None] * FEATURES + first + d,
        )
        tl.store(high + place, x.to(tl.float16))
        if SPLIT:
            tl.store(low + place, (x - x.to(tl.float16).to(tl.float32)).to(tl.float16))
    tl.store(groups + i, label)
    tl.store(state + BIAS * count + i, tl.where(label != IGNORED, 0.0, 2 * LOWEST))
    tl.store(state + INVERSE * count + i, inverse)
    tl.store(state + FACTOR * count + i, factor)


@kernel
def sum_labels(
    high, low, ranked, order, leaders, sizes, together, given, anchors, count,
    FEATURES: tl.constexpr, SPLIT: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Add up each label's rows, and its anchors, in the order of the sorted labels.

    A label's leader is its first place in that order. A program takes the leaders in its block.
    """
    column, d = tl.program_id(0) * ROWS, tl.arange(0, FEATURES)[None, :]
    i = column + tl.arange(0, ROWS)
    own = tl.load(ranked + i, i < given, IGNORED)
    before = tl.load(ranked + i - 1, (i > 0) & (i < given), IGNORED)
    leads = (own != IGNORED) & (own != before)
    every, some = tl.zeros((ROWS, FEATURES), tl.float32), tl.zeros((ROWS, FEATURES), tl.float32)
    size, last = (
        tl.zeros((ROWS,), tl.float32),
        tl.load(ranked + tl.minimum(column + ROWS, given) - 1),
    )
    more = tl.max(leads.to(tl.int32)) > 0
    while more:
        j = column + tl.arange(0, ROWS)
        rows = tl.load(order + j, j < given, 0)
        members = leads[:, None] & (
            own[:, None] == tl.load(ranked + j, j < given, IGNORED)[None, :]
        )
        leader = tl.max(tl.where(members, i[:, None], -1), 0)
        tl.store(leaders + rows, leader, leader >= 0)
        z, z_low = halves(high, low, rows[:, None] * FEATURES + d, SPLIT)
        every += 2 * _sum(members, z, z_low, SPLIT)
        some += 2 * _sum(members & (rows < anchors)[None, :], z, z_low, SPLIT)
        size += tl.sum(members.to(tl.float32), 1)
        column += ROWS
        more = (last != IGNORED) & (tl.load(ranked + column, column < given, IGNORED) == last)
    tl.store(sizes + i, size)
    place = together + i[:, None].to(tl.int64) * FEATURES + d
    store_two(place, tl.cast(count, tl.int64) * FEATURES, every * (0.5 / UNIT), some * (0.5 / UNIT))


@triton.jit
def _sum(members, z, z_low, SPLIT: tl.constexpr):
    ones = members.to(tl.float16)
    return tl.dot(ones, z, tl.dot(ones, z_low)) if SPLIT else tl.dot(ones, z)


@kernel
def pull_labels(
    high, low, groups, leaders, sizes, together, sums, pull, anchors, count, scale,
    FEATURES: tl.constexpr, SPLIT: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each row's scores with its positives, and their gradient, from its label's sums."""
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    d, present = tl.arange(0, FEATURES)[None, :], tl.load(groups + i) != IGNORED
    leader, z = tl.load(leaders + i, present, 0), units(high, low, i[:, None] * FEATURES + d, SPLIT)
    positives = tl.load(sizes + leader, present, 1.0) - 1
    place = together + leader[:, None].to(tl.int64) * FEATURES + d
    every, some = load_two(place, tl.cast(count, tl.int64) * FEATURES)
    tl.store(sums + POSITIVES * count + i, positives)
    tl.store(sums + (PULLED + 1) * count + i, tl.sum(z * (every - z), 1) * (scale * UNIT * UNIT))
    both = tl.where((i < anchors)[:, None], (every - z) + (some - z), some)
    both = both * (-BOOST * UNIT) / tl.maximum(positives, 1.0)[:, None]
    tl.store(pull + i[:, None] * FEATURES + d, tl.where((positives > 0)[:, None], both, 0.0))


@kernel
def settle(
    sums, state, totals, count, anchors, parts,
    LEAN: tl.constexpr, COLD: tl.constexpr, INSIDE_LOG: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Turn the parts' sums into this block's totals, and into derivatives for the second pass."""
    i, zeros = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.zeros((ROWS,), tl.float32)
    inside = i < count
    counts = (i < anchors) & (tl.load(state + BIAS * count + i, inside, 1.0) == 0)
    top, total, pull_top, pull, positives = zeros + LOWEST, zeros, zeros + LOWEST, zeros, zeros
    for part in range(parts):
        line = sums + tl.cast(part, tl.int64) * SUM_LINES * count + i
        top, total = _merged(top, total, line + PUSHED * count, count, counts, COLD)
        held = counts & (part == 0) if LEAN else counts
        pull_top, pull = _merged(
            pull_top, pull, line + PULLED * count, count, held, COLD and INSIDE_LOG
        )
        positives += tl.load(line + POSITIVES * count, held, 0.0)
    divisor = pull if INSIDE_LOG else positives
    counts &= (divisor != 0) & (total != 0)
    total, divisor = tl.where(counts, total, 1.0), tl.where(counts, divisor, 1.0)
    pulled = pull_top + tl.log2(divisor) if INSIDE_LOG else pull / divisor
    loss = tl.sum(tl.where(counts, top - pulled + tl.log2(total), 0.0)) * 0.6931471805599453
    store_two(totals + 2 * tl.program_id(0), 1, loss, tl.sum(counts.to(tl.float32)))
    weight = tl.where(counts, BOOST, 0.0)
    tl.store(state + PUSHED * count + i, tl.where(counts, top, -LOWEST), inside)
    tl.store(state + (PUSHED + 1) * count + i, weight / total, inside)
    tl.store(state + PULLED * count + i, tl.where(counts, pull_top, -LOWEST), inside)
    tl.store(state + (PULLED + 1) * count + i, weight / divisor, inside)


@triton.jit
def _merged(top, total, line, count, held, COLD: tl.constexpr):
    more = tl.load(line + count, held, 0.0)
    if COLD:
        other = tl.load(line, held, LOWEST)
        new = tl.maximum(top, other)
        total = total * tl.exp2(top - new) + more * tl.exp2(other - new)
    else:
        new, total = tl.zeros_like(top), total + more
    return new, total


@kernel
def finish(
    high, low, state, push, gradient, given, features, count, parts, temperature,
    FEATURES: tl.constexpr, SPLIT: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """Scaling to length one passes only the part of the gradient that lies across the row."""
    i, d = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    inverse, factor = load_two(state + INVERSE * count + i[:, None], count)
    place, along = i[:, None] * FEATURES + d, tl.zeros((ROWS,), tl.float32)
    stride = tl.cast(count, tl.int64) * FEATURES
    for first in range(0, FEATURES, WIDTH):
        unit = units(high, low, place + first, SPLIT)
        along += tl.sum(unit * _total(push + place + first, stride, parts), 1)
    for first in range(0, FEATURES, WIDTH):
        unit = units(high, low, place + first, SPLIT)
        across = _total(push + place + first, stride, parts) - along[:, None] * unit
        inside = (i[:, None] < given) & (first + d < features)
        across *= inverse / temperature
        tl.store(gradient + i[:, None] * features + first + d, across * factor, inside)


@triton.jit
def _total(place, stride, parts):
    total = tl.load(place)
    for part in range(1, parts):
        total += tl.load(place + part * stride)
    return total * (1 / (BOOST * UNIT))
