"""The kernel that chooses each row's largest logits, for rows ``begin`` to ``end``.

A row is cut into blocks, and each lane of a block has a peak. A value that k peaks reach, k logits
reach too, and few more. Only those go through a heap. Throughout, a NaN counts as ``-inf``.
"""

import math

import numpy as np

from shardloss.kernels.numba_backend.jit import inlined, kernel
from shardloss.kernels.numba_backend.lanes import (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    LANES,
    first_at_least,
    keep_first,
    larger,
    load,
    splat,
    store,
)
from shardloss.kernels.numba_backend.rows import Shard, row_of, scale_of
from shardloss.kernels.numba_backend.stats import scan
from shardloss.kernels.numba_backend.values import Floats, Ints, Lanes, Number, Row

_MOST_VECTORS = 32  # in a block
_LOWEST, _HIGHEST = np.float32(-np.inf), np.float32(np.inf)
_INFINITY_BITS = 0x7F800000


@inlined
def _ranks_below(
    value: Number, column: int, other_value: Number, other_column: int
) -> bool | np.bool_:
    return value < other_value or (value == other_value and column > other_column)


@inlined
def _sift(values: Floats, columns: Ints, value: Number, column: int) -> None:
    """Put an entry in place of a heap's root, which ranks lowest."""
    place = 0
    while 2 * place + 1 < len(values):
        child = 2 * place + 1
        right = min(child + 1, len(values) - 1)
        child += _ranks_below(values[right], columns[right], values[child], columns[child])
        if _ranks_below(value, column, values[child], columns[child]):
            break
        values[place], columns[place], place = values[child], columns[child], child
    values[place], columns[place] = value, column


@inlined
def _offer(
    values: Floats, columns: Ints, lanes: Floats, column: int, width: int, least: Number
) -> Number:
    """Put the `lanes` that reach `least` into the heap. Returns what later ones must reach."""
    for lane in range(min(LANES, width - column)):
        value = lanes[lane]
        if value >= least and _ranks_below(values[0], columns[0], value, column + lane):
            _sift(values, columns, value, column + lane)
    is_full = columns[0] < width
    return np.float32(math.nextafter(values[0], _HIGHEST)) if is_full else least


@inlined
def _numbers(row: Row, column: int, width: int) -> Lanes:
    """With ``-inf`` past the end."""
    count = width - column
    return larger(keep_first(load(row, column, count), min(count, LANES), _LOWEST), _LOWEST)


@inlined
def _note_peaks(row: Row, width: int, block: int, peaks: Row) -> None:
    for start in range(0, width, block):
        stop = min(start + block, width)
        whole = stop - (stop - start) % (2 * LANES)
        best = other = splat(_LOWEST)
        for column in range(start, whole, 2 * LANES):
            best = larger(load(row, column, LANES), best)
            other = larger(load(row, column + LANES, LANES), other)
        for column in range(whole, stop, LANES):
            best = larger(_numbers(row, column, width), best)
        store(peaks, start // block * LANES, LANES, larger(best, other))


@inlined
def _threshold(peaks: Floats, k: int) -> Number:
    """One that k peaks reach and few more, or ``-inf``. Bisecting the bits suits any range."""
    low, high, found = -_INFINITY_BITS, _INFINITY_BITS, _LOWEST
    while low < high:
        middle = (low + high + 1) >> 1
        size = np.int32(abs(middle)).view(np.float32)
        value, count = size if middle >= 0 else -size, np.int32(0)
        for i in range(len(peaks)):
            count = np.int32(count + (peaks[i] >= value))
        if count < k:
            high = middle - 1
        else:
            low, found = high if count <= k + k // 8 else middle, value
    return found


@inlined
def _choose(
    row: Row, width: int, block: int, peaks: Floats, lanes: Floats, values: Floats, columns: Ints
) -> None:
    noted, slot = (np.int64(peaks.ctypes.data), FLOAT32), (np.int64(lanes.ctypes.data), FLOAT32)
    _note_peaks(row, width, block, noted)
    least = _threshold(peaks, len(values))
    values[:], columns[:] = _LOWEST, width  # these rank below all others
    for start in range(0, width, block):
        if first_at_least(load(noted, start // block * LANES, LANES), least) == LANES:
            continue
        for column in range(start, min(start + block, width), LANES):
            x = _numbers(row, column, width)
            if first_at_least(x, least) < LANES:
                store(slot, 0, LANES, x)
                least = _offer(values, columns, lanes, column, width, least)


@kernel
def row_top(
    begin: int,
    end: int,
    shard: Shard,
    row_peaks: Floats,
    rests: Floats,
    all_values: Floats,
    all_columns: Ints,
) -> None:
    """A row comes from memory once: the sums of the one before it bring it into cache."""
    width, k = shard.width, all_values.shape[1]
    block = LANES * min(max(1, width // (8 * k)), _MOST_VECTORS)
    peaks, lanes = np.empty(-(-width // block) * LANES, np.float32), np.empty(LANES, np.float32)
    for i in range(begin, end):
        row, values, columns = row_of(shard.values, i), all_values[i], all_columns[i]
        # Each dtype gets loops with no branch on it inside.
        if row[1] == FLOAT32:
            _choose((row[0], FLOAT32), width, block, peaks, lanes, values, columns)
        elif row[1] == BFLOAT16:
            _choose((row[0], BFLOAT16), width, block, peaks, lanes, values, columns)
        else:
            _choose((row[0], FLOAT16), width, block, peaks, lanes, values, columns)
        ahead, scale = row[0] + shard.values.row_bytes, scale_of(shard, i)
        row_peaks[i], _, _, rests[i], _ = scan(row, width, ahead, scale, shard.softcap, False)
