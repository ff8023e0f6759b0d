"""The statistics kernel, for rows ``begin`` to ``end``."""

import numpy as np

from shardloss.kernels.numba_backend.elementary import LOG2E, centring, exp2, exp2_factors
from shardloss.kernels.numba_backend.jit import inlined, kernel
from shardloss.kernels.numba_backend.lanes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    LANES,
    first,
    first_at_least,
    fma,
    keep_first,
    larger,
    largest,
    load,
    load_bfloat16_pairs,
    splat,
    total,
    zero_with,
)
from shardloss.kernels.numba_backend.rows import (
    SEGMENT,
    Shard,
    Weights,
    capped,
    item_bytes_of,
    paired_until,
    prefetch,
    row_of,
    scale_of,
    soft_targets,
)
from shardloss.kernels.numba_backend.values import Flags, Floats, Ints, Number, Row

_NEGATIVE_INFINITY = np.float32(-np.inf)


@inlined
def _find_peak(row: Row, width: int) -> tuple[Number, int]:
    """The largest number in the row, NaN aside, and its lowest column."""
    peak, best_segment = _NEGATIVE_INFINITY, 0
    for segment in range(0, width, SEGMENT):
        stop = min(segment + SEGMENT, width)
        whole = stop - (stop - segment) % LANES
        best = keep_first(load(row, whole, stop - whole), stop - whole, _NEGATIVE_INFINITY)
        best = larger(best, _NEGATIVE_INFINITY)
        paired, other = paired_until(row, segment, whole), best
        for column in range(segment, paired, 2 * LANES):
            even, odd = load_bfloat16_pairs(row[0] + 2 * column)
            best, other = larger(even, best), larger(odd, other)
        best = larger(other, best)
        for column in range(paired, whole, LANES):
            best = larger(load(row, column, LANES), best)
        if largest(best) > peak:
            peak, best_segment = largest(best), segment
    for column in range(best_segment, min(best_segment + SEGMENT, width), LANES):
        top = column + first_at_least(load(row, column, width - column), peak)
        if top < min(column + LANES, width):
            return peak, top
    return np.float32(np.nan if width else -np.inf), 0


@inlined
def _sum_exponentials(
    row: Row,
    start: int,
    stop: int,
    ahead: int,
    centre: Number,
    slope: Number,
    softcap: float,
    entropy: bool,
) -> tuple[float, float]:
    """The sums of ``e = 2**(d * slope)`` and of ``e * d``, where ``d = y - centre``."""
    rest = moment = 0.0
    item_bytes = item_bytes_of(row)
    offset, times, in_pairs = centring(centre, slope)
    in_pairs = in_pairs and softcap == 0  # whatever `entropy` is, which must not change the sum
    for segment in range(start, stop, SEGMENT):
        end = min(segment + SEGMENT, stop)
        whole = end - (end - segment) % LANES
        d = capped(load(row, whole, end - whole), softcap)[1] - centre
        rests = keep_first(exp2(d, slope, 1.0), end - whole, 0.0)
        moments = zero_with(rests, rests * d)
        paired = paired_until(row, segment, whole) if in_pairs else segment
        for column in range(segment, paired, 2 * LANES):
            prefetch(ahead + 2 * column, 4 * LANES)
            for y in load_bfloat16_pairs(row[0] + 2 * column):
                power, series = exp2_factors(y, slope, offset, times)
                rests = fma(power, series, rests)
                if entropy:
                    moments = fma(zero_with(power, power * (y - centre)), series, moments)
        for column in range(paired, whole, LANES):
            # This loop is bound by arithmetic, so the next row arrives from memory for free.
            prefetch(ahead + column * item_bytes, LANES * item_bytes)
            d = capped(load(row, column, LANES), softcap)[1] - centre
            power, series = exp2_factors(d, slope, 0.0, 1.0)
            rests = fma(power, series, rests)
            if entropy:
                moments = fma(zero_with(power, power * d), series, moments)
        rest += total(rests)
        moment += total(moments)
    return rest, moment


@inlined
def _scan(
    row: Row, width: int, ahead: int, scale: Number, softcap: float, entropy: bool
) -> tuple[Number, Number, int, Number, Number]:
    peak, top = _find_peak(row, width)
    if width:
        peak = first(capped(splat(peak), softcap)[1])  # the cap is monotonic
    centre = np.float32(0) if peak == _NEGATIVE_INFINITY else peak
    rest = moment = 0.0
    for start, stop in ((0, top), (top + 1, width)):
        sums = _sum_exponentials(row, start, stop, ahead, centre, scale * LOG2E, softcap, entropy)
        rest, moment = rest + sums[0], moment + sums[1]
    return peak, centre, top, peak if np.isnan(peak) else rest, moment * scale


@inlined
def scan(
    row: Row, width: int, ahead: int, scale: Number, softcap: float, entropy: bool
) -> tuple[Number, Number, int, Number, Number]:
    """``peak, centre, top, rest, moment``. The usual cases get loops with no branch inside."""
    plain = softcap == 0 and not entropy
    if plain and row[1] == FLOAT32:
        return _scan((row[0], FLOAT32), width, ahead, scale, 0.0, False)
    if plain and row[1] == BFLOAT16:
        return _scan((row[0], BFLOAT16), width, ahead, scale, 0.0, False)
    if plain:
        return _scan((row[0], FLOAT16), width, ahead, scale, 0.0, False)
    if softcap == 0 and row[1] == FLOAT32:
        return _scan((row[0], FLOAT32), width, ahead, scale, 0.0, True)
    return _scan(row, width, ahead, scale, softcap, entropy)


@inlined
def _sum_squares(
    row: Row, width: int, top: int, centre: Number, scale: Number, softcap: float
) -> float:
    """A second sweep, of a row that is in cache by now."""
    squares, slope = 0.0, 2 * scale * LOG2E
    for start, stop in ((0, top), (top + 1, width)):
        squares += _sum_exponentials(row, start, stop, row[0], centre, slope, softcap, False)[0]
    return squares


@inlined
def _soft_sums(shard: Shard, weights: Weights, i: int, centre: Number) -> tuple[float, float]:
    row, width = row_of(shard.values, i), shard.width
    soft = mass = 0.0
    for segment in range(0, width, SEGMENT):
        soft_sums = masses = splat(0.0)
        for column in range(segment, min(segment + SEGMENT, width), LANES):
            count = width - column
            r = keep_first(soft_targets(weights, i, column, count), min(count, LANES), 0.0)
            y = capped(load(row, column, count), shard.softcap)[1]
            soft_sums = soft_sums + zero_with(r, r * (y - centre))
            masses = masses + r
        soft += total(soft_sums)
        mass += total(masses)
    return soft * scale_of(shard, i), mass


@kernel
def row_stats(
    begin: int,
    end: int,
    shard: Shard,
    weights: Weights,
    targets: Ints,
    scored: Flags,
    peaks: Floats,
    rests: Floats,
    picked: Floats,
    moments: Floats,
    soft_sums: Floats,
    soft_masses: Floats,
    squares: Floats,
    argmax: Ints,
) -> None:
    """An empty array stands for None."""
    width, softcap, entropy = shard.width, shard.softcap, len(moments) > 0
    for i in range(begin, end):
        if len(scored) and not scored[i]:
            continue
        row, scale = row_of(shard.values, i), scale_of(shard, i)
        ahead = row[0] + shard.values.row_bytes
        peaks[i], centre, top, rests[i], moment = scan(row, width, ahead, scale, softcap, entropy)
        if entropy:
            moments[i] = moment
        if weights.used:
            soft_sums[i], soft_masses[i] = _soft_sums(shard, weights, i, centre)
        if len(squares):
            squares[i] = _sum_squares(row, width, top, centre, scale, softcap)
        if len(argmax) and width:
            argmax[i] = shard.start + top
        for k in range(targets.shape[1]):
            column = targets[i, k] - shard.start
            if 0 <= column < width:
                picked[i, k] = first(capped(load(row, column, 1), softcap)[1])
