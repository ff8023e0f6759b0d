"""The statistics: one kernel reads each segment once, and a small one merges a row's segments.

A *state* describes a set of columns, be it a lane, a segment or a row. It is ``peak, rest, moment,
soft, mass, squares`` as in `RowStats`, and ``top``, the first column at the peak. In a state
``moment`` is in bits and ``soft`` is not yet scaled. A set with no probability has the lowest
finite peak, and -1 as its rest and squares. So ``rest + 1`` is always its sum, and no infinity is
subtracted from another.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from shardloss.kernels.statistics import RowStats
from shardloss.kernels.triton_backend.elementary import (
    LN_2,
    LOG2_E,
    LOWEST,
    MINUS_INFINITY,
    UNDERFLOW,
    capped,
    product,
)
from shardloss.kernels.triton_backend.launch import kernel, launch
from shardloss.kernels.triton_backend.tiles import (
    LANES,
    PICKS,
    RUN,
    STAGES,
    STEP,
    SUM_SEGMENT,
    if_scored,
    lanes_from,
    lead_of,
    load,
    load_or,
    load_soft_targets,
    load_targets,
    locate,
    masked,
    run_at,
    runs_a_row,
    split,
    store,
    sum_lanes,
)

_NO_COLUMN = tl.constexpr(2**30)


class States(NamedTuple):
    """In memory: a ``[rows, segments]`` tensor for each field, or None if it is not needed."""

    peak: Tensor
    rest: Tensor
    moment: Tensor | None
    soft_sum: Tensor | None
    soft_mass: Tensor | None
    squares: Tensor | None
    argmax: Tensor | None  # a column of one segment is exact in float32


_STATE_FIELDS = tl.constexpr(len(States._fields))  # Triton 3.6 has no `len` of a tuple with None


def new_states(out: RowStats, segments: int) -> States:
    wanted = [getattr(out, name) for name in States._fields]
    shape = (len(out.peak), segments)
    return States._make(None if x is None else out.peak.new_empty(shape) for x in wanted)


def launch_into(out: RowStats) -> Callable[..., None]:
    """`launch`, with the fields of `out`. In a tuple, each alignment would get its own binary."""
    fields = {f"out_{name}": field for name, field in out._asdict().items()}
    launcher: Callable[..., None] = launch  # mypy cannot tell which keywords a dict holds
    return functools.partial(launcher, **fields)


@kernel
def segment_stats(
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
    scored: tl.tensor,
    states: States,
    run_peaks: tl.tensor,
    PROBS_ALIGNED: tl.constexpr,
) -> None:
    """A program for each segment. `uniform` is None if there is no soft term."""
    ENTROPY: tl.constexpr = states.moment is not None
    SQUARES: tl.constexpr = states.squares is not None
    ARGMAX: tl.constexpr = states.argmax is not None
    row, first = locate(width, SUM_SEGMENT)
    if scored is not None:  # noqa: SIM102 (the first test is made by the compiler)
        if tl.load(scored + row) == 0:
            return
    count = tl.minimum(width - first, SUM_SEGMENT)
    logits += row * stride + first
    if probs is not None:
        probs += row * probs_stride + first
    if class_weight is not None:
        class_weight += first
    rate = load_or(scales, row, 1) * LOG2_E
    head, body = split(logits, count, STEP)

    state = empty_state(tl.full([LANES], 0, tl.float32))
    if run_peaks is not None:
        run_peaks += row * runs_a_row(width) + run_at(first, lead_of(logits))
    source = (logits, softcap, rate, (class_weight, probs, confidence, uniform), run_peaks)
    if head > 0:
        state = _read(state, source, head - LANES, count, False, ENTROPY, SQUARES, ARGMAX)
    for step in tl.range(body // STEP, num_stages=STAGES):
        for offset in tl.static_range(0, STEP, LANES):
            tile = head + step * STEP + offset
            state = _read(state, source, tile, None, PROBS_ALIGNED, ENTROPY, SQUARES, ARGMAX)
    for tail in range(head + body, count, LANES):
        state = _read(state, source, tail, count, False, ENTROPY, SQUARES, ARGMAX)

    merged = _merge(state, rate, uniform is not None, ENTROPY, SQUARES, ARGMAX)
    for field in tl.static_range(_STATE_FIELDS):
        if states[field] is not None:
            tl.store(states[field] + tl.program_id(0), merged[field])


@kernel
def merge_stats(
    out_peak: tl.tensor,
    out_rest: tl.tensor,
    out_picked: tl.tensor,
    out_moment: tl.tensor,
    out_soft_sum: tl.tensor,
    out_soft_mass: tl.tensor,
    out_squares: tl.tensor,
    out_argmax: tl.tensor,
    logits: tl.tensor,
    stride: tl.int64,
    width: tl.int32,
    softcap: tl.tensor,
    scales: tl.tensor,
    start: tl.int64,
    targets: tl.tensor,
    pick_count: tl.int32,
    scored: tl.tensor,
    states: States,
    SEGMENT: tl.constexpr,
    SEGMENTS: tl.constexpr,
) -> None:
    """A program for each row. `SEGMENTS` is a power of two, no less than a row has.

    Without `logits`, the targets that this shard holds have been picked already.
    """
    row = tl.program_id(0).to(tl.int64)
    live, read = if_scored(scored, row, tl.full([], 1, tl.int32)) > 0, if_scored(scored, row, width)
    count = (width + (SEGMENT - 1)) // SEGMENT
    segments = tl.arange(0, SEGMENTS)
    places, mask = row * count + segments, segments * SEGMENT < read
    state = (
        _load_field(states.peak, places, mask, LOWEST),
        _load_field(states.rest, places, mask, -1.0),
        _load_field(states.moment, places, mask, 0.0),
        _load_field(states.soft_sum, places, mask, 0.0),
        _load_field(states.soft_mass, places, mask, 0.0),
        _load_field(states.squares, places, mask, -1.0),
        _load_field(states.argmax, places, mask, 0.0).to(tl.int32) + segments * SEGMENT,
    )
    scale = tl.where(live, load_or(scales, row, 1), 1.0)
    out = (out_peak, out_rest, out_moment, out_soft_sum, out_soft_mass, out_squares, out_argmax)
    store_merged(out, row, None, state, scale, live, read, start)

    for step in range((pick_count + (PICKS - 1)) // PICKS):
        picks = step * PICKS + tl.arange(0, PICKS)
        columns, held = load_targets(targets + row * pick_count, picks, pick_count, start, read)
        slots = out_picked + row * pick_count + picks
        if logits is None:
            tl.store(slots, 0.0, (picks < pick_count) & ~held)
        else:
            y, _ = capped(load(logits + row * stride, columns, held, 0.0, False), softcap)
            tl.store(slots, tl.where(held, y, 0.0), picks < pick_count)


@triton.jit
def empty_state(zero: tl.tensor) -> tl.tuple:
    return zero + LOWEST, zero - 1, zero, zero, zero, zero - 1, zero.to(tl.int32)


@triton.jit
def store_merged(
    out: tl.tuple,
    rows: tl.tensor,
    exist: tl.tensor,
    state: tl.tuple,
    scale: tl.tensor,
    live: tl.tensor,
    read: tl.tensor,
    start: tl.tensor,
) -> None:
    """Merge the states of one row or of many, of which `read` columns were, into their sums."""
    out_peak, out_rest, out_moment, out_soft_sum, out_soft_mass, out_squares, out_argmax = out
    peak, rest, moment, soft, mass, squares, top = _merge(
        state,
        scale * LOG2_E,
        out_soft_sum is not None,
        out_moment is not None,
        out_squares is not None,
        out_argmax is not None,
    )
    empty = rest == -1
    tl.store(out_peak + rows, tl.where(empty, tl.where(live, MINUS_INFINITY, 0.0), peak), exist)
    tl.store(out_rest + rows, tl.where(empty, 0.0, rest), exist)
    if out_moment is not None:
        tl.store(out_moment + rows, moment * LN_2, exist)
    if out_soft_sum is not None:
        tl.store(out_soft_sum + rows, soft * scale, exist)
        tl.store(out_soft_mass + rows, mass, exist)
    if out_squares is not None:
        tl.store(out_squares + rows, tl.where(empty, 0.0, squares), exist)
    if out_argmax is not None:
        top = tl.where(empty, 0, top).to(tl.int64) + start
        tl.store(out_argmax + rows, tl.where(read > 0, top, 0), exist)


@triton.jit
def _load_field(
    field: tl.tensor, places: tl.tensor, mask: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    if field is None:
        return tl.full(places.shape, other, tl.float32)
    else:
        return tl.load(field + places, mask, other)


@triton.jit
def _read(
    state: tl.tuple,
    source: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    PROBS_ALIGNED: tl.constexpr,
    ENTROPY: tl.constexpr,
    SQUARES: tl.constexpr,
    ARGMAX: tl.constexpr,
) -> tl.tuple:
    """Absorb a column for each lane from `first` on: those among `count`, or without it all."""
    logits, softcap, rate, soft, run_peaks = source
    columns = first + tl.arange(0, LANES)
    mask = None if count is None else lanes_from(first, count)[1]
    x = load(logits, columns, mask, 0.0, True)
    _class_weight, _probs, _confidence, uniform = soft
    weights = None if uniform is None else load_soft_targets(soft, columns, mask, PROBS_ALIGNED)
    state = absorb(state, x, weights, columns, mask, softcap, rate, ENTROPY, SQUARES, ARGMAX)
    if run_peaks is not None:  # last, where it needs fewer registers
        _note_runs(run_peaks, masked(x, mask, MINUS_INFINITY), first, count, lead_of(logits))
    return state


@triton.jit
def _note_runs(
    run_peaks: tl.tensor, x: tl.tensor, first: tl.tensor, count: tl.tensor, lead: tl.tensor
) -> None:
    peaks = tl.max(tl.reshape(x, [LANES // RUN, RUN]), 1)
    runs = (first + lead) // RUN + tl.arange(0, LANES // RUN)  # it divides, even if negative
    exist = None if count is None else (runs >= 0) & (runs * RUN - lead < count)
    store(run_peaks, runs, exist, peaks, False)


@triton.jit
def absorb(
    state: tl.tuple,
    x: tl.tensor,
    weights: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    softcap: tl.tensor,
    rate: tl.tensor,
    ENTROPY: tl.constexpr,
    SQUARES: tl.constexpr,
    ARGMAX: tl.constexpr,
) -> tl.tuple:
    """Give each lane one more logit. A lane outside `mask` keeps its state, bit for bit.

    One exponential serves both cases: it is the new term, or it rescales the old ones.
    """
    peak, rest, moment, soft, mass, squares, top = state
    y = masked(capped(x, softcap)[0], mask, MINUS_INFINITY)
    rises = y > peak
    gap = tl.abs(y - peak)
    exponent = gap * -rate
    power = tl.exp2(exponent)
    if ARGMAX:
        top = tl.where(rises | (rest < 0), columns, top)
    rest = tl.where(rises, tl.fma(rest, power, power), rest + power)
    if SQUARES:
        square = power * power
        squares = tl.where(rises, tl.fma(squares, square, square), squares + square)
    if ENTROPY:
        earlier = tl.where(rises, moment * power, moment)
        moment = tl.fma(tl.where(rises, rest, power), tl.maximum(exponent, UNDERFLOW), earlier)
    if weights is not None:
        soft -= product(tl.where(rises, mass, weights), gap)
        mass += weights
    return tl.where(rises, y, peak), rest, moment, soft, mass, squares, top


@triton.jit
def _merge(
    state: tl.tuple,
    rate: tl.tensor,
    SOFT: tl.constexpr,
    ENTROPY: tl.constexpr,
    SQUARES: tl.constexpr,
    ARGMAX: tl.constexpr,
) -> tl.tuple:
    """The state of the union of the states along the first axis."""
    peaks, rests, moments, soft_sums, masses, square_sums, tops = state
    peak = tl.max(peaks, 0)
    at_peak = (peaks == peak) & (rests != -1)
    exponents = tl.maximum((peaks - peak) * rate, UNDERFLOW)
    powers = tl.exp2(exponents)
    sums = tl.fma(rests, powers, powers)
    ties = tl.sum(at_peak.to(tl.int32), 0) - 1
    rest = sum_lanes(tl.where(at_peak, rests, sums)) + ties.to(tl.float32)
    moment, soft, mass, squares, top = 0.0, 0.0, 0.0, 0.0, 0
    if ENTROPY:
        moment = sum_lanes(tl.fma(sums, exponents, moments * powers))
    if SOFT:
        soft = sum_lanes(soft_sums + product(masses, peaks - peak))
        mass = sum_lanes(masses)
    if SQUARES:
        moved = (square_sums + 1) * (powers * powers)
        squares = sum_lanes(tl.where(at_peak, square_sums, moved)) + ties.to(tl.float32)
    if ARGMAX:
        top = tl.min(tl.where(at_peak, tops, _NO_COLUMN), 0)
    return peak, rest, moment, soft, mass, squares, top
