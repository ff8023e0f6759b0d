"""The kernels for narrow rows, of which a program takes many. They share the others' arithmetic.

A tile is ``[LANES, rows]``, and a lane takes every `LANES`-th column of its row. That fixes the
order of a row's sums, whichever threads hold them. So Triton is free to lay threads along the
columns where those are adjacent, and otherwise along the rows, which in an image are.

Each stack comes with its three strides: between rows, ``_matrices`` and ``_columns``. The last is
None for 1. `height` is the number of rows in a matrix, or None if there is only one.
"""

import triton
import triton.language as tl

from shardloss.kernels.triton_backend.divergence import add_columns, student_gradient
from shardloss.kernels.triton_backend.elementary import LOG2_E, capped
from shardloss.kernels.triton_backend.gradient import dense_size, gradient_at, load_numbers
from shardloss.kernels.triton_backend.launch import kernel
from shardloss.kernels.triton_backend.stats import absorb, empty_state, store_merged
from shardloss.kernels.triton_backend.tiles import (
    if_scored,
    load,
    load_or,
    load_soft_targets,
    masked,
    run_of_tokens,
    store,
    sum_lanes,
)

AREA = tl.constexpr(1024)  # of a tile: 8 a thread
MOST_LANES = 32
STEPS = 8  # a lane takes about this many columns, or more, to be worth its merge


@kernel
def narrow_stats(
    out_peak: tl.tensor,
    out_rest: tl.tensor,
    out_picked: tl.tensor,
    out_moment: tl.tensor,
    out_soft_sum: tl.tensor,
    out_soft_mass: tl.tensor,
    out_squares: tl.tensor,
    out_argmax: tl.tensor,
    count: tl.int64,
    height: tl.tensor,
    logits: tl.tensor,
    stride: tl.int64,
    logits_matrices: tl.int64,
    logits_columns: tl.tensor,
    width: tl.int32,
    softcap: tl.tensor,
    scales: tl.tensor,
    class_weight: tl.tensor,
    probs: tl.tensor,
    probs_stride: tl.int64,
    probs_matrices: tl.int64,
    probs_columns: tl.tensor,
    confidence: tl.tensor,
    uniform: tl.tensor,
    start: tl.int64,
    targets: tl.tensor,
    pick_count: tl.int32,
    scored: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    ENTROPY: tl.constexpr = out_moment is not None
    SQUARES: tl.constexpr = out_squares is not None
    ARGMAX: tl.constexpr = out_argmax is not None
    rows, exist, place = _rows(count, height, LANES)
    logits += _offsets(place, logits_matrices, stride)
    if probs is not None:
        probs += _offsets(place, probs_matrices, probs_stride)
    live = if_scored(scored, rows, exist.to(tl.int32)) > 0
    read, scale = tl.where(live, width, 0), tl.where(live, load_or(scales, rows, 1), 1.0)

    here = tl.full([LANES, AREA // LANES], 0, tl.int32)
    state, rate = empty_state(here.to(tl.float32)), scale * LOG2_E
    for first in range(0, width, LANES):
        columns = first + tl.arange(0, LANES)[:, None]
        mask = columns < read
        x = load(_at(logits, columns, logits_columns), here, mask, 0.0, False)
        if uniform is None:
            state = absorb(state, x, None, columns, mask, softcap, rate, ENTROPY, SQUARES, ARGMAX)
        else:
            # No helper moves these, since Triton 3.6 cannot return a None.
            moved = (
                None if class_weight is None else class_weight + columns,
                None if probs is None else _at(probs, columns, probs_columns),
                confidence,
                uniform,
            )
            r = load_soft_targets(moved, here, mask, False)
            state = absorb(state, x, r, columns, mask, softcap, rate, ENTROPY, SQUARES, ARGMAX)
    out = (out_peak, out_rest, out_moment, out_soft_sum, out_soft_mass, out_squares, out_argmax)
    store_merged(out, rows, exist, state, scale, live, read, start)

    slots = rows * pick_count
    for pick in range(pick_count):
        column, held = _target(targets + slots + pick, start, read)
        y, _ = capped(load(_at(logits, column, logits_columns), 0, held, 0.0, False), softcap)
        tl.store(out_picked + slots + pick, tl.where(held, y, 0.0), exist)


@kernel
def narrow_grad(
    count: tl.int64,
    height: tl.tensor,
    logits: tl.tensor,
    stride: tl.int64,
    logits_matrices: tl.int64,
    logits_columns: tl.tensor,
    width: tl.int32,
    softcap: tl.tensor,
    scales: tl.tensor,
    class_weight: tl.tensor,
    probs: tl.tensor,
    probs_stride: tl.int64,
    probs_matrices: tl.int64,
    probs_columns: tl.tensor,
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
    out: tl.tensor,
    out_stride: tl.int64,
    out_matrices: tl.int64,
    out_columns: tl.tensor,
    out_width: tl.int32,
    LANES: tl.constexpr,
) -> None:
    """The targets' gradients come first and wait in `notes`, since `out` may hold the logits."""
    ENTROPY: tl.constexpr = b is not None
    rows, exist, place = _rows(count, height, LANES)
    logits += _offsets(place, logits_matrices, stride)
    out += _offsets(place, out_matrices, out_stride)
    if probs is not None:
        probs += _offsets(place, probs_matrices, probs_stride)
    slots = rows * pick_count
    numbers = load_numbers(peaks, log_sums, a, b, c, scales, rows)
    zero = tl.full([AREA // LANES], 0, tl.float32)
    total, size = zero, zero + dense_size(numbers)
    for pick in range(pick_count):
        term = tl.load(sparse + slots + pick)
        total, size = total + term, size + tl.abs(term)
    read, written = tl.where(exist & (size != 0), width, 0), tl.where(exist, out_width, 0)

    # The last copy of a repeated target gets the sum of their terms, and is stored last.
    own, previous, there = zero, zero.to(tl.int64) - 1, zero.to(tl.int32)
    for pick in range(pick_count):
        column, held = _target(targets + slots + pick, start, read)
        own = tl.where(column == previous, own, 0.0) + tl.load(sparse + slots + pick)
        picked = capped(load(_at(logits, column, logits_columns), there, held, 0.0, False), softcap)
        its = (
            None if class_weight is None else class_weight + column,
            None if probs is None else _at(probs, column, probs_columns),
            confidence,
            uniform,
        )
        at_target = gradient_at(picked, there, held, numbers, total, own, its, False, ENTROPY)
        tl.store(notes + slots + pick, at_target, held)
        previous = column
    tl.debug_barrier()  # other threads have just read the targets' columns

    here = tl.full([LANES, AREA // LANES], 0, tl.int32)
    for first in range(0, out_width, LANES):
        columns = first + tl.arange(0, LANES)[:, None]
        mask = columns < read
        y = capped(load(_at(logits, columns, logits_columns), here, mask, 0.0, False), softcap)
        theirs = (
            None if class_weight is None else class_weight + columns,
            None if probs is None else _at(probs, columns, probs_columns),
            confidence,
            uniform,
        )
        dx = gradient_at(y, here, mask, numbers, total, None, theirs, False, ENTROPY)
        store(_at(out, columns, out_columns), here, columns < written, masked(dx, mask, 0.0), False)
    tl.debug_barrier()  # and now they have written them

    for pick in range(pick_count):
        column, held = _target(targets + slots + pick, start, read)
        noted = tl.load(notes + slots + pick, held, 0.0)
        store(_at(out, column, out_columns), there, held, noted, False)


@kernel
def narrow_terms(
    count: tl.int64,
    height: tl.tensor,
    student: tl.tensor,
    stride: tl.int64,
    student_matrices: tl.int64,
    student_columns: tl.tensor,
    width: tl.int32,
    softcap: tl.tensor,
    scales: tl.tensor,
    teacher: tl.tensor,
    teacher_stride: tl.int64,
    teacher_matrices: tl.int64,
    teacher_columns: tl.tensor,
    teacher_softcap: tl.tensor,
    log_beta: tl.tensor,
    log_rest: tl.tensor,
    norms: tl.tensor,
    scored: tl.tensor,
    out: tl.tensor,
    FORWARD: tl.constexpr,
    REVERSE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    rows, exist, place = _rows(count, height, LANES)
    student += _offsets(place, student_matrices, stride)
    teacher += _offsets(place, teacher_matrices, teacher_stride)
    read, scale = if_scored(scored, rows, tl.where(exist, width, 0)), load_or(scales, rows, 1)
    norms += rows * 4
    peak, log_sum = tl.load(norms), tl.load(norms + 1)
    teacher_peak, teacher_log_sum = tl.load(norms + 2), tl.load(norms + 3)

    zero = tl.full([LANES, AREA // LANES], 0, tl.float32)
    sums, mixture = (zero, zero), (log_beta, log_rest)
    for first in range(0, width, LANES):
        columns = first + tl.arange(0, LANES)[:, None]
        ours, theirs = (
            _at(student, columns, student_columns),
            _at(teacher, columns, teacher_columns),
        )
        p = (ours, softcap, scale, peak, log_sum)
        q = (theirs, teacher_softcap, scale, teacher_peak, teacher_log_sum)
        sums = add_columns(sums, p, q, mixture, 0, columns < read, False, False, FORWARD, REVERSE)
    tl.store(out + rows * 2, sum_lanes(sums[0]) if FORWARD else 0.0, exist)
    tl.store(out + rows * 2 + 1, sum_lanes(sums[1]) if REVERSE else 0.0, exist)


@kernel
def narrow_student_grad(
    count: tl.int64,
    height: tl.tensor,
    student: tl.tensor,
    stride: tl.int64,
    student_matrices: tl.int64,
    student_columns: tl.tensor,
    width: tl.int32,
    softcap: tl.tensor,
    scales: tl.tensor,
    teacher: tl.tensor,
    teacher_stride: tl.int64,
    teacher_matrices: tl.int64,
    teacher_columns: tl.tensor,
    teacher_softcap: tl.tensor,
    log_beta: tl.tensor,
    log_rest: tl.tensor,
    coefficients: tl.tensor,
    out: tl.tensor,
    out_stride: tl.int64,
    out_matrices: tl.int64,
    out_columns: tl.tensor,
    out_width: tl.int32,
    FORWARD: tl.constexpr,
    REVERSE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    rows, exist, place = _rows(count, height, LANES)
    student += _offsets(place, student_matrices, stride)
    teacher += _offsets(place, teacher_matrices, teacher_stride)
    out += _offsets(place, out_matrices, out_stride)
    at, scale = coefficients + rows * 6, load_or(scales, rows, 1)
    peak, log_sum, factor = tl.load(at), tl.load(at + 1), tl.load(at + 4)
    teacher_peak, teacher_log_sum = tl.load(at + 2), tl.load(at + 3)
    numbers = (factor * scale, tl.load(at + 5), (log_beta, log_rest))
    read, written = tl.where(exist & (factor != 0), width, 0), tl.where(exist, out_width, 0)

    for first in range(0, out_width, LANES):
        columns = first + tl.arange(0, LANES)[:, None]
        mask = columns < read
        ours, theirs = (
            _at(student, columns, student_columns),
            _at(teacher, columns, teacher_columns),
        )
        p = (ours, softcap, scale, peak, log_sum)
        q = (theirs, teacher_softcap, scale, teacher_peak, teacher_log_sum)
        dx = student_gradient(p, q, numbers, 0, mask, False, False, FORWARD, REVERSE)
        store(_at(out, columns, out_columns), 0, columns < written, masked(dx, mask, 0.0), False)


@triton.jit
def _rows(count: tl.tensor, height: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """This program's rows, which of them exist, and each one's matrix and row in that.

    Those past the end repeat the last, so their numbers can be read without a mask.
    """
    rows, exist = run_of_tokens(tl.program_id(0), count, AREA // LANES)
    rows = tl.minimum(rows, count - 1)
    if height is None:
        return rows, exist, (0, rows)
    else:
        matrix = rows // height
        return rows, exist, (matrix, rows - matrix * height)


@triton.jit
def _offsets(place: tl.tuple, between_matrices: tl.tensor, between_rows: tl.tensor) -> tl.tensor:
    return place[0] * between_matrices + place[1] * between_rows


@triton.jit
def _at(rows: tl.tensor, columns: tl.tensor, stride: tl.tensor) -> tl.tensor:
    return rows + (columns if stride is None else columns.to(tl.int64) * stride)


@triton.jit
def _target(targets: tl.tensor, start: tl.tensor, read: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """One of each row's, as a column, and whether that is among those `read`."""
    column = tl.load(targets) - start
    return column, (column >= 0) & (column < read)
