"""The gradient kernel, for rows ``begin`` to ``end``."""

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
    fma,
    load,
    load_bfloat16_pairs,
    splat,
    store,
    store_bfloat16_pairs,
    zero_with,
)
from shardloss.kernels.numba_backend.rows import (
    Matrix,
    Shard,
    Weights,
    capped,
    fill_zero,
    item_bytes_of,
    paired_until,
    prefetch,
    row_of,
    scale_of,
    soft_targets,
    through_cap,
)
from shardloss.kernels.numba_backend.values import Floats, Ints, Number, Row

_Terms = tuple[int, Number, Number, Number, Number, Number]
_Numbers = tuple[Number, Number, Number, Number, Number]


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
    paired = paired_until(row, 0, whole) if in_pairs and abs(times) < 2.0**126 else 0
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
    """An empty array stands for None."""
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
