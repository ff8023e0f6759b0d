"""Divergences between two softmaxes, and the student's gradient.

`FORWARD` says that beta is below 1 and `REVERSE` that it is above 0. With both, the *mixture* is
the logs of beta and of 1 - beta.
"""

import triton
import triton.language as tl

from shardloss.kernels.triton_backend.elementary import add_log1p, capped, exp, product
from shardloss.kernels.triton_backend.launch import kernel
from shardloss.kernels.triton_backend.tiles import (
    LANES,
    LINE,
    STAGES,
    STEP,
    SUM_SEGMENT,
    WRITE_SEGMENT,
    WRITE_TILE,
    edges,
    if_scored,
    lanes_from,
    load,
    load_or,
    locate,
    masked,
    split,
    store,
    store_zeros,
    sum_lanes,
)


@kernel
def segment_terms(
    student: tl.tensor,
    stride: tl.int64,
    width: tl.int32,
    softcap: tl.tensor,
    scales: tl.tensor,
    teacher: tl.tensor,
    teacher_stride: tl.int64,
    teacher_softcap: tl.tensor,
    log_beta: tl.tensor,
    log_rest: tl.tensor,
    norms: tl.tensor,
    scored: tl.tensor,
    parts: tl.tensor,
    TEACHER_ALIGNED: tl.constexpr,
    FORWARD: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """A program for each segment."""
    row, first = locate(width, SUM_SEGMENT)
    if scored is not None:  # noqa: SIM102 (the first test is made by the compiler)
        if tl.load(scored + row) == 0:
            return
    count = tl.minimum(width - first, SUM_SEGMENT)
    norms += row * 4
    scale = load_or(scales, row, 1)
    student += row * stride + first
    teacher += row * teacher_stride + first
    p = (student, softcap, scale, tl.load(norms), tl.load(norms + 1))
    q = (teacher, teacher_softcap, scale, tl.load(norms + 2), tl.load(norms + 3))
    mixture = (log_beta, log_rest)
    head, body = split(student, count, STEP)

    sums = (tl.full([LANES], 0, tl.float32), tl.full([LANES], 0, tl.float32))
    if head > 0:
        columns, mask = lanes_from(head - LANES, count)
        sums = add_columns(
            sums, p, q, mixture, columns, mask, True, TEACHER_ALIGNED, FORWARD, REVERSE
        )
    for step in tl.range(body // STEP, num_stages=STAGES):
        for offset in tl.static_range(0, STEP, LANES):
            tile = head + step * STEP + offset + tl.arange(0, LANES)
            sums = add_columns(
                sums, p, q, mixture, tile, None, True, TEACHER_ALIGNED, FORWARD, REVERSE
            )
    for tail in range(head + body, count, LANES):
        columns, mask = lanes_from(tail, count)
        sums = add_columns(
            sums, p, q, mixture, columns, mask, True, TEACHER_ALIGNED, FORWARD, REVERSE
        )

    parts += tl.program_id(0).to(tl.int64) * 2
    tl.store(parts, sum_lanes(sums[0]) if FORWARD else 0.0)
    tl.store(parts + 1, sum_lanes(sums[1]) if REVERSE else 0.0)


@kernel
def merge_terms(
    parts: tl.tensor, count: tl.int32, scored: tl.tensor, out: tl.tensor, SEGMENTS: tl.constexpr
) -> None:
    """A program for each row. `SEGMENTS` is a power of two, no less than their `count`."""
    row = tl.program_id(0).to(tl.int64)
    segments = tl.arange(0, SEGMENTS)
    mask = segments < if_scored(scored, row, count)
    for term in tl.static_range(2):
        values = tl.load(parts + (row * count + segments) * 2 + term, mask, 0.0)
        tl.store(out + row * 2 + term, tl.sum(values))


@kernel
def student_grad(
    student: tl.tensor,
    stride: tl.int64,
    width: tl.int32,
    softcap: tl.tensor,
    scales: tl.tensor,
    teacher: tl.tensor,
    teacher_stride: tl.int64,
    teacher_softcap: tl.tensor,
    log_beta: tl.tensor,
    log_rest: tl.tensor,
    coefficients: tl.tensor,
    out: tl.tensor,
    out_stride: tl.int64,
    out_width: tl.int32,
    STUDENT_ALIGNED: tl.constexpr,
    TEACHER_ALIGNED: tl.constexpr,
    FORWARD: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    """A program for each segment of `out`."""
    row, first = locate(out_width, WRITE_SEGMENT)
    at = coefficients + row * 6
    scale = load_or(scales, row, 1)
    student += row * stride + first
    teacher += row * teacher_stride + first
    out += row * out_stride + first
    p = (student, softcap, scale, tl.load(at), tl.load(at + 1))
    q = (teacher, teacher_softcap, scale, tl.load(at + 2), tl.load(at + 3))
    factor = tl.load(at + 4)
    numbers = (factor * scale, tl.load(at + 5), (log_beta, log_rest))
    count = tl.where(factor == 0, 0, tl.minimum(tl.maximum(width - first, 0), WRITE_SEGMENT))

    head, body = split(out, count, LINE)
    for step in range((body + (WRITE_TILE - 1)) // WRITE_TILE):
        offsets = step * WRITE_TILE + tl.arange(0, WRITE_TILE)
        tile, inside = head + offsets, offsets < body
        dx = student_gradient(
            p, q, numbers, tile, inside, STUDENT_ALIGNED, TEACHER_ALIGNED, FORWARD, REVERSE
        )
        store(out, tile, inside, dx, True)
    if body < count:
        columns, mask = edges(head, body, count)
        dx = student_gradient(p, q, numbers, columns, mask, False, False, FORWARD, REVERSE)
        store(out, columns, mask, dx, False)
    store_zeros(out + count, tl.minimum(out_width - first, WRITE_SEGMENT) - count)


@triton.jit
def _log_probability(
    side: tl.tuple, columns: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Also gives the softcap's derivative."""
    logits, softcap, scale, peak, log_sum = side
    y, slope = capped(load(logits, columns, mask, 0.0, ALIGNED), softcap)
    return tl.fma(y - peak, scale, -log_sum), slope


@triton.jit
def _log_mixture(
    logp: tl.tensor,
    logq: tl.tensor,
    mixture: tl.tuple,
    FORWARD: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    """NaN where neither side has probability, and there nothing uses it."""
    if not REVERSE:
        return logp
    elif not FORWARD:
        return logq
    else:
        left, right = logq + mixture[0], logp + mixture[1]
        return add_log1p(tl.maximum(left, right), exp(-tl.abs(left - right)))


@triton.jit
def add_columns(
    sums: tl.tuple,
    p: tl.tuple,
    q: tl.tuple,
    mixture: tl.tuple,
    columns: tl.tensor,
    mask: tl.tensor,
    STUDENT_ALIGNED: tl.constexpr,
    TEACHER_ALIGNED: tl.constexpr,
    FORWARD: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tuple:
    forward, reverse = sums
    logp = _log_probability(p, columns, mask, STUDENT_ALIGNED)[0]
    logq = _log_probability(q, columns, mask, TEACHER_ALIGNED)[0]
    logm = _log_mixture(logp, logq, mixture, FORWARD, REVERSE)
    if FORWARD:
        forward += masked(product(exp(logq), logq - logm), mask, 0.0)
    if REVERSE:
        reverse += masked(product(exp(logp), logp - logm), mask, 0.0)
    return forward, reverse


@triton.jit
def student_gradient(
    p: tl.tuple,
    q: tl.tuple,
    numbers: tl.tuple,
    columns: tl.tensor,
    mask: tl.tensor,
    STUDENT_ALIGNED: tl.constexpr,
    TEACHER_ALIGNED: tl.constexpr,
    FORWARD: tl.constexpr,
    REVERSE: tl.constexpr,
) -> tl.tensor:
    factor, student_term, mixture = numbers
    logp, slope = _log_probability(p, columns, mask, STUDENT_ALIGNED)
    logq = _log_probability(q, columns, mask, TEACHER_ALIGNED)[0]
    if REVERSE:
        logm = _log_mixture(logp, logq, mixture, FORWARD, REVERSE)
        dz = product(exp(logp), logp - logm - student_term)
    else:
        dz = exp(logp) - exp(logq)
    return dz * (slope * factor)
