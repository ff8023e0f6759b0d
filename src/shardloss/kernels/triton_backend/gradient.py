"""The gradient: a small kernel handles the targets, and then one reads and writes each segment.

The targets go first because the second kernel may overwrite their logits. The first leaves *notes*
for each row: whether it is live, the sum of `sparse`, and the gradient at each target.
"""

import triton
import triton.language as tl

from shardloss.kernels.triton_backend.elementary import UNDERFLOW, capped, exp, expm1
from shardloss.kernels.triton_backend.launch import kernel
from shardloss.kernels.triton_backend.tiles import (
    LINE,
    PICKS,
    WRITE_SEGMENT,
    WRITE_TILE,
    edges,
    load,
    load_or,
    load_soft_targets,
    load_targets,
    locate,
    split,
    store,
    store_zeros,
)

ROW_NOTES = tl.constexpr(2)  # before those of the targets


@kernel
def target_grad(
    logits: tl.tensor,
    stride: tl.int64,
    width: tl.int32,
    softcap: tl.tensor,
    scales: tl.tensor,
    class_weight: tl.tensor,
    probs: tl.tensor,
    probs_stride: tl.int64,
    confidence: tl.tensor,
    uniform: tl.tensor,
    start: tl.int64,
    targets: tl.tensor,
    pick_count: tl.int32,
    peaks: tl.tensor,
    log_sums: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    notes: tl.tensor,
    sparse: tl.tensor,
) -> None:
    """A program for each row."""
    row = tl.program_id(0).to(tl.int64)
    targets += row * pick_count
    sparse += row * pick_count
    notes += row * (pick_count + ROW_NOTES)
    logits += row * stride
    if probs is not None:
        probs += row * probs_stride
    soft = (class_weight, probs, confidence, uniform)
    numbers = load_numbers(peaks, log_sums, a, b, c, scales, row)
    steps = (pick_count + (PICKS - 1)) // PICKS

    totals, sizes = tl.full([PICKS], 0, tl.float32), tl.full([PICKS], 0, tl.float32)
    for step in range(steps):
        picks = step * PICKS + tl.arange(0, PICKS)
        terms = tl.load(sparse + picks, picks < pick_count, 0.0)
        totals += terms
        sizes += tl.abs(terms)
    total = tl.sum(totals)
    size = tl.sum(sizes) + dense_size(numbers)
    tl.store(notes, tl.where(size == 0, 0.0, 1.0))
    tl.store(notes + 1, total)

    # The last copy of a repeated target gets the sum of their terms, and only it is stored.
    carried, carried_column = tl.full([], 0, tl.float32), tl.full([], -1, tl.int64)
    for step in range(steps):
        lanes = tl.arange(0, PICKS)
        picks = step * PICKS + lanes
        columns, held = load_targets(targets, picks, pick_count, start, width)
        terms = tl.load(sparse + picks, held, 0.0)
        own = tl.sum(tl.where(columns[:, None] == columns, terms[:, None], 0.0), 0)
        own += tl.where(columns == carried_column, carried, 0.0)
        carried = tl.sum(tl.where(lanes == PICKS - 1, own, 0.0))
        carried_column = tl.max(columns)
        y = capped(load(logits, columns, held, 0.0, False), softcap)
        dx = gradient_at(y, columns, held, numbers, total, own, soft, False, b is not None)
        tl.store(notes + ROW_NOTES + picks, dx, held)


@kernel
def segment_grad(
    logits: tl.tensor,
    stride: tl.int64,
    width: tl.int32,
    softcap: tl.tensor,
    scales: tl.tensor,
    class_weight: tl.tensor,
    probs: tl.tensor,
    probs_stride: tl.int64,
    confidence: tl.tensor,
    uniform: tl.tensor,
    start: tl.int64,
    targets: tl.tensor,
    pick_count: tl.int32,
    peaks: tl.tensor,
    log_sums: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    notes: tl.tensor,
    out: tl.tensor,
    out_stride: tl.int64,
    out_width: tl.int32,
    LOGITS_ALIGNED: tl.constexpr,
    PROBS_ALIGNED: tl.constexpr,
) -> None:
    """A program for each segment of `out`."""
    row, first = locate(out_width, WRITE_SEGMENT)
    targets += row * pick_count
    notes += row * (pick_count + ROW_NOTES)
    logits += row * stride + first
    out += row * out_stride + first
    if probs is not None:
        probs += row * probs_stride + first
    if class_weight is not None:
        class_weight += first
    soft = (class_weight, probs, confidence, uniform)
    numbers, total = load_numbers(peaks, log_sums, a, b, c, scales, row), tl.load(notes + 1)
    classes = tl.minimum(tl.maximum(width - first, 0), WRITE_SEGMENT)
    count = tl.where(tl.load(notes) == 0, 0, classes)
    store_zeros(out + count, tl.minimum(out_width - first, WRITE_SEGMENT) - count)

    if count > 0:
        head, body = split(out, count, LINE)
        for step in range((body + (WRITE_TILE - 1)) // WRITE_TILE):
            offsets = step * WRITE_TILE + tl.arange(0, WRITE_TILE)
            tile, inside = head + offsets, offsets < body
            y = capped(load(logits, tile, inside, 0.0, LOGITS_ALIGNED), softcap)
            dx = gradient_at(
                y, tile, inside, numbers, total, None, soft, PROBS_ALIGNED, b is not None
            )
            store(out, tile, inside, dx, True)
        if body < count:
            columns, mask = edges(head, body, count)
            y = capped(load(logits, columns, mask, 0.0, False), softcap)
            dx = gradient_at(y, columns, mask, numbers, total, None, soft, False, b is not None)
            store(out, columns, mask, dx, False)
        tl.debug_barrier()  # other threads have just written the targets' columns
        begin = _bisect(targets, pick_count, start + first)[0]
        for done in range(begin, _bisect(targets, pick_count, start + first + count)[1], PICKS):
            picks = done + tl.arange(0, PICKS)
            places, held = load_targets(targets, picks, pick_count, start + first, count)
            held &= places != load_targets(targets, picks + 1, pick_count, start + first, count)[0]
            store(out, places, held, tl.load(notes + ROW_NOTES + picks, held, 0.0), False)


@triton.jit
def _bisect(
    targets: tl.tensor, pick_count: tl.tensor, bound: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Two slots, at most `PICKS` apart, between which a row's targets reach `bound`."""
    low, high = tl.full([], 0, tl.int32), pick_count
    while high - low > PICKS:
        middle = (low + high) // 2
        below = tl.load(targets + middle) < bound
        low, high = tl.where(below, middle, low), tl.where(below, high, middle)
    return low, high


@triton.jit
def load_numbers(
    peaks: tl.tensor,
    log_sums: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    scales: tl.tensor,
    row: tl.tensor,
) -> tl.tuple:
    """``peak, log_sum, a, b, c, scale``."""
    peak, log_sum, scale = tl.load(peaks + row), tl.load(log_sums + row), load_or(scales, row, 1)
    return peak, log_sum, load_or(a, row, 0), load_or(b, row, 0), load_or(c, row, 0), scale


@triton.jit
def dense_size(numbers: tl.tuple) -> tl.tensor:
    """Zero only if a row has no gradient but that of its targets."""
    _peak, _log_sum, a, b, c, _scale = numbers
    return tl.abs(a) + tl.abs(b) + tl.abs(c)


@triton.jit
def gradient_at(
    transformed: tl.tuple,
    columns: tl.tensor,
    mask: tl.tensor,
    numbers: tl.tuple,
    total: tl.tensor,
    own: tl.tensor,
    soft: tl.tuple,
    PROBS_ALIGNED: tl.constexpr,
    ENTROPY: tl.constexpr,
) -> tl.tensor:
    """`own` is the part of `total` that belongs to each column, or None away from the targets."""
    peak, log_sum, a, b, c, scale = numbers
    y, slope = transformed
    logp = tl.fma(y - peak, scale, -log_sum)
    factor = a - total if own is None else a + (own - total)
    if ENTROPY:
        factor = tl.fma(tl.maximum(logp, UNDERFLOW), b, factor)
    dz = exp(logp) * factor
    if own is not None:
        dz -= own * expm1(logp)
    _class_weight, _probs, _confidence, uniform = soft
    if uniform is not None:
        dz = tl.fma(load_soft_targets(soft, columns, mask, PROBS_ALIGNED), c, dz)
    return dz * (slope * scale)
