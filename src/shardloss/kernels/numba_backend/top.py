"""The kernel that chooses each row's largest logits, for rows ``begin`` to ``end``."""

import numpy as np

from shardloss.kernels.numba_backend.jit import inlined, kernel
from shardloss.kernels.numba_backend.lanes import (
    FLOAT32,
    LANES,
    keep_first,
    larger,
    largest,
    load,
    splat,
    store,
)
from shardloss.kernels.numba_backend.rows import Shard, row_of, scale_of
from shardloss.kernels.numba_backend.softmax import scan
from shardloss.kernels.numba_backend.values import Floats, Ints, Lanes, Number, Row

_RUN = 8 * LANES
_LOWEST = np.float32(-np.inf)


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
def _offer(values: Floats, columns: Ints, value: Number, column: int) -> None:
    if _ranks_below(values[0], columns[0], value, column):
        _sift(values, columns, value, column)


@inlined
def _numbers(row: Row, column: int, width: int) -> Lanes:
    """With ``-inf`` for a NaN, and past the end."""
    count = width - column
    return larger(keep_first(load(row, column, count), min(count, LANES), _LOWEST), _LOWEST)


@inlined
def _run_peak(row: Row, start: int, width: int) -> Number:
    best = splat(_LOWEST)
    if start + _RUN <= width:
        for at in range(0, _RUN, LANES):
            best = larger(load(row, start + at, LANES), best)
    else:
        for column in range(start, width, LANES):
            best = larger(_numbers(row, column, width), best)
    return largest(best)


@kernel
def row_top(
    begin: int,
    end: int,
    shard: Shard,
    peaks: Floats,
    rests: Floats,
    all_values: Floats,
    all_columns: Ints,
) -> None:
    """The sums leave a row in cache. Its k largest lie in the k runs with the largest peaks."""
    width, k = shard.width, all_values.shape[1]
    run_peaks, starts = np.empty(k, np.float32), np.empty(k, np.int64)
    lanes = np.empty(LANES, np.float32)
    slot = (np.int64(lanes.ctypes.data), FLOAT32)
    for i in range(begin, end):
        row, values, columns = row_of(shard.values, i), all_values[i], all_columns[i]
        ahead = row[0] + shard.values.row_bytes
        peaks[i], _, _, rests[i], _ = scan(
            row, width, ahead, scale_of(shard, i), shard.softcap, False
        )
        # Both heaps start full of entries that rank below all others.
        run_peaks[:], starts[:], values[:], columns[:] = _LOWEST, width, _LOWEST, width
        for start in range(0, width, _RUN):
            _offer(run_peaks, starts, _run_peak(row, start, width), start)
        for start in starts:
            for column in range(start, min(start + _RUN, width), LANES):
                x = _numbers(row, column, width)
                least = max(run_peaks[0], values[0])
                if largest(x) >= least:
                    store(slot, 0, LANES, x)
                    for lane in range(min(LANES, width - column)):
                        if lanes[lane] >= least:
                            _offer(values, columns, lanes[lane], column + lane)
