"""The statistics and gradient kernels, for rows ``begin`` to ``end``."""

import math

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
    store,
    store_bfloat16_pairs,
    total,
    zero_with,
)
from shardloss.kernels.numba_backend.rows import (
    SEGMENT,
    Matrix,
    Shard,
    Weights,
    capped,
    fill_zero,
    item_bytes_of,
    prefetch,
    row_of,
    scale_of,
    soft_targets,
    through_cap,
)
from shardloss.kernels.numba_backend.values import Flags, Floats, Ints, Number, Row

_NEGATIVE_INFINITY = np.float32(-np.inf)
_Terms = tuple[int, Number, Number, Number, Number, Number]
_Numbers = tuple[Number, Number, Number, Number, Number]


@inlined
def _paired_until(row: Row, start: int, stop: int) -> int:
    """The end of the columns that can be taken in pairs."""
    return stop - (stop - start) % (2 * LANES) if row[1] == BFLOAT16 else start


@inlined
def _find_peak(row: Row, width: int) -> tuple[Number, int]:
    """The largest number in the row, NaN aside, and its lowest column."""
    peak, best_segment = _NEGATIVE_INFINITY, 0
    for segment in range(0, width, SEGMENT):
        stop = min(segment + SEGMENT, width)
        whole = stop - (stop - segment) % LANES
        best = keep_first(load(row, whole, stop - whole), stop - whole, _NEGATIVE_INFINITY)
        best = larger(best, _NEGATIVE_INFINITY)
        paired, other = _paired_until(row, segment, whole), best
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
        paired = _paired_until(row, segment, whole) if in_pairs else segment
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
    """Here and below, an empty array stands for None."""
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


@inlined
def _write_softmax(
    row: Row, out: Row, width: int, peak: Number, slope: Number, factor: Number
) -> None:
    """The whole gradient, targets aside, when there is no softcap, entropy or soft term."""
    whole = width - width % LANES
    item_bytes = item_bytes_of(row)
    offset, times, in_pairs = centring(peak, slope)
    times *= factor
    # A NaN in the row would have reached the peak or the factor.
    paired = _paired_until(row, 0, whole) if in_pairs and abs(times) < 2.0**126 else 0
    for column in range(0, paired, 2 * LANES):
        prefetch(row[0] + 2 * column + 4096, 4 * LANES)
        even, odd = load_bfloat16_pairs(row[0] + 2 * column)
        low = exp2_factors(even, slope, offset, times)
        high = exp2_factors(odd, slope, offset, times)
        store_bfloat16_pairs(out[0] + 2 * column, low[0] * low[1], high[0] * high[1])
    for column in range(paired, whole, LANES):
        prefetch(row[0] + column * item_bytes + 4096, LANES * item_bytes)
        store(out, column, LANES, exp2(load(row, column, LANES) - peak, slope, factor))
    count = width - whole
    store(out, whole, count, exp2(load(row, whole, count) - peak, slope, factor))


@inlined
def _write_any(
    row: Row,
    out: Row,
    weights: Weights,
    i: int,
    terms: _Terms,
    softcap: float,
    entropy: bool,
    soft: bool,
) -> None:
    """The whole gradient, targets aside."""
    width, peak, slope, constant, linear, on_soft = terms
    item_bytes = item_bytes_of(row)
    for column in range(0, width, LANES):
        prefetch(row[0] + column * item_bytes + 4096, 4 * LANES)
        count = width - column
        unit, y = capped(load(row, column, count), softcap)
        e = exp2(y - peak, slope, 1.0)
        dx = zero_with(e, e * fma(y - peak, linear, constant)) if entropy else e * constant
        if soft:
            dx = fma(soft_targets(weights, i, column, count), on_soft, dx)
        store(out, column, count, through_cap(dx, unit, softcap))


@inlined
def _target_gradient(
    shard: Shard,
    weights: Weights,
    i: int,
    column: int,
    own: float,
    others: float,
    numbers: _Numbers,
) -> Number:
    peak, log_sum, a, b, c = numbers
    scale = scale_of(shard, i)
    unit, y = capped(load(row_of(shard.values, i), column, 1), shard.softcap)
    logp = (np.float64(first(y)) - peak) * scale - log_sum
    p = math.exp(logp)
    dz = p * (a - others) - own * math.expm1(logp)
    if p != 0:
        dz += p * b * logp
    if weights.used:
        dz += c * first(soft_targets(weights, i, column, 1))
    return first(through_cap(splat(dz * scale), unit, shard.softcap))


@inlined
def _or_zero(values: Floats, i: int) -> Number:
    return values[i] if len(values) else np.float32(0)


@kernel
def logit_grad(
    begin: int,
    end: int,
    shard: Shard,
    weights: Weights,
    targets: Ints,
    peaks: Floats,
    log_sums: Floats,
    sparse: Floats,
    all_a: Floats,
    all_b: Floats,
    all_c: Floats,
    gradient: Matrix,
) -> None:
    width, softcap, picks, entropy = shard.width, shard.softcap, targets.shape[1], len(all_b) > 0
    at_targets = np.empty(picks, np.float32)
    for i in range(begin, end):
        row, out, scale = row_of(shard.values, i), row_of(gradient, i), scale_of(shard, i)
        numbers = peaks[i], log_sums[i], _or_zero(all_a, i), _or_zero(all_b, i), _or_zero(all_c, i)
        peak, log_sum, a, b, c = numbers
        live, sparse_total = a != 0 or b != 0 or c != 0, 0.0
        for k in range(picks):
            live = live or sparse[i, k] != 0
            sparse_total += sparse[i, k]
        fill_zero(out, width if live else 0, gradient.columns)
        if not live:
            continue

        # Before the sweep, which may overwrite the logits. The last of repeats is stored last.
        own = 0.0
        for k in range(picks):
            column = targets[i, k] - shard.start
            if 0 <= column < width:
                own = sparse[i, k] + (own if k and targets[i, k - 1] == targets[i, k] else 0.0)
                others = sparse_total - own
                at_targets[k] = _target_gradient(shard, weights, i, column, own, others, numbers)

        # With e = exp(z - peak): dx = e * (constant + linear * (y - peak)) + c * scale * r.
        slope, per_exp = scale * LOG2E, scale * math.exp(-np.float64(log_sum))
        constant, linear = (a - sparse_total - b * log_sum) * per_exp, b * scale * per_exp
        terms = (width, peak, slope, constant, linear, c * scale)
        usual = softcap == 0 and not weights.used and row[1] == out[1]
        plain = usual and not entropy
        if plain and row[1] == FLOAT32:
            _write_softmax((row[0], FLOAT32), (out[0], FLOAT32), width, peak, slope, constant)
        elif plain and row[1] == BFLOAT16:
            _write_softmax((row[0], BFLOAT16), (out[0], BFLOAT16), width, peak, slope, constant)
        elif plain:
            _write_softmax((row[0], FLOAT16), (out[0], FLOAT16), width, peak, slope, constant)
        elif usual and row[1] == FLOAT32:
            _write_any((row[0], FLOAT32), (out[0], FLOAT32), weights, i, terms, 0.0, True, False)
        elif usual and row[1] == BFLOAT16:
            _write_any((row[0], BFLOAT16), (out[0], BFLOAT16), weights, i, terms, 0.0, True, False)
        else:
            _write_any(row, out, weights, i, terms, softcap, entropy, weights.used)

        for k in range(picks):
            column = targets[i, k] - shard.start
            if 0 <= column < width:
                store(out, column, 1, splat(at_targets[k]))
