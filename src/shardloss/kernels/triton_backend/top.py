"""Each row's largest logits. The k largest lie in the k runs with the largest peaks.

The kernel that sums a row notes those peaks, so only k runs are read again. The runs and then the
logits are chosen alike: by bisecting for the least that is taken. That is done on *keys*, integers
in the order of the numbers, in which a NaN counts as ``-inf``.
"""

import triton
import triton.language as tl

from shardloss.kernels.triton_backend.launch import kernel
from shardloss.kernels.triton_backend.tiles import RUN, SUM_SEGMENT, lead_of, run_at, runs_a_row

_AT_A_TIME = tl.constexpr(1024)
_NO_KEY = tl.constexpr(-(2**31))


@kernel
def choose_largest(
    logits: tl.tensor,
    stride: tl.int64,
    width: tl.int32,
    run_peaks: tl.tensor,
    spans: tl.tensor,
    k: tl.int32,
    values: tl.tensor,
    columns: tl.tensor,
    out_stride: tl.int64,
) -> None:
    """A program for each row. `spans` has room for the first and the last column of k runs."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    run_peaks += row * runs_a_row(width)
    spans += row * k * 2
    lead, zero = lead_of(logits), tl.full([], 0, tl.int32)
    runs = run_at(width - 1, lead) + 1
    chosen = tl.minimum(k, runs)

    lows, highs = (
        tl.full([_AT_A_TIME], 2**31 - 1, tl.int32),
        tl.full([_AT_A_TIME], _NO_KEY, tl.int32),
    )
    for done in range(0, runs, _AT_A_TIME):
        keys, _ = _keys(run_peaks, None, done, runs)
        lows, highs = (
            tl.where(keys == _NO_KEY, lows, tl.minimum(lows, keys)),
            tl.maximum(highs, keys),
        )
    high = tl.max(highs)
    least, spare = _least(run_peaks, None, runs, chosen, tl.min(lows), high)
    seen = (zero, zero)
    for done in range(0, runs, _AT_A_TIME):
        keys, places = _keys(run_peaks, None, done, runs)
        slots, taken, seen = _take(keys, least, spare, seen)
        first, last = _span(places, lead, width)
        tl.store(spans + slots * 2, first, taken)
        tl.store(spans + slots * 2 + 1, last, taken)
    tl.debug_barrier()  # other threads will read them

    # With fewer runs than k, their peaks bound nothing.
    count, low = chosen * RUN, tl.where(runs < k, -_infinity(logits.dtype.element_ty), least)
    least, spare = _least(logits, spans, count, k, low, high)
    seen = (zero, zero)
    for done in range(0, count, _AT_A_TIME):
        keys, places = _keys(logits, spans, done, count)
        slots, taken, seen = _take(keys, least, spare, seen)
        x = tl.load(logits + places, taken, 0.0).to(tl.float32)
        tl.store(values + row * out_stride + slots, x, taken)
        tl.store(columns + row * out_stride + slots, places, taken)


@triton.jit
def _span(runs: tl.tensor, lead: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The first and the last column of each: the reverse of `run_at`."""
    segment = tl.where(lead > 0, runs // (SUM_SEGMENT // RUN + 1), runs // (SUM_SEGMENT // RUN))
    first, bound = (runs - tl.where(lead > 0, segment, 0)) * RUN - lead, segment * SUM_SEGMENT
    return tl.maximum(first, bound), tl.minimum(
        tl.minimum(first + RUN, bound + SUM_SEGMENT), width
    ) - 1


@triton.jit
def _infinity(DTYPE: tl.constexpr) -> tl.tensor:
    """Its key."""
    bits: tl.constexpr = (
        0x7F800000 if tl.float32 == DTYPE else 0x7F80 if tl.bfloat16 == DTYPE else 0x7C00
    )
    return tl.full([], bits, tl.int32)


@triton.jit
def _keys(
    numbers: tl.tensor, spans: tl.tensor, done: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Those of the next few of `count` numbers, and their places. With `spans`, only of those."""
    places = done + tl.arange(0, _AT_A_TIME)
    exist = places < count
    if spans is not None:
        spans += places // RUN * 2
        places = tl.load(spans, exist, 0) + places % RUN
        exist = places <= tl.load(spans + 1, exist, -1)
    x, infinity = tl.load(numbers + places, exist, 0.0), _infinity(numbers.dtype.element_ty)
    if x.dtype == tl.float32:
        bits = x.to(tl.int32, bitcast=True)
        size = bits & 0x7FFFFFFF
    else:
        bits = x.to(tl.int16, bitcast=True).to(tl.int32)
        size = bits & 0x7FFF
    keys = tl.where(size > infinity, -infinity, tl.where(bits < 0, -size, size))
    return tl.where(exist, keys, _NO_KEY), places


@triton.jit
def _least(
    numbers: tl.tensor,
    spans: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """The k largest are those above this key, and so many at it. k reach `low`, none top `high`."""
    above = tl.full([], 0, tl.int32)
    while low < high:
        middle = ((low.to(tl.int64) + high + 1) >> 1).to(tl.int32)
        counts = tl.full([_AT_A_TIME], 0, tl.int32)
        for done in range(0, count, _AT_A_TIME):
            counts += (_keys(numbers, spans, done, count)[0] >= middle).to(tl.int32)
        reach = tl.sum(counts)
        # Exactly k close the range from both sides.
        low = tl.where(reach < k, low, tl.where(reach == k, middle - 1, middle))
        high, above = tl.where(reach > k, high, middle - 1), tl.where(reach > k, above, reach)
    return low, k - above


@triton.jit
def _take(keys: tl.tensor, least: tl.tensor, spare: tl.tensor, seen: tl.tuple) -> tl.tuple:
    """Each one's slot, whether it is taken, and how many above and at `least` have been `seen`."""
    above, tied = keys > least, keys == least
    both = above.to(tl.int32) + (tied.to(tl.int32) << 16)  # so that one scan counts the two
    so_far, total = tl.cumsum(both, 0), tl.sum(both)
    ties = seen[1] + (so_far >> 16)
    slots = seen[0] + (so_far & 0xFFFF) + tl.minimum(ties, spare) - 1
    return (
        slots,
        above | (tied & (ties <= spare)),
        (seen[0] + (total & 0xFFFF), seen[1] + (total >> 16)),
    )
