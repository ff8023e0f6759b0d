"""The kernels that read chosen rows of a matrix, for rows ``begin`` to ``end``."""

import numpy as np

from shardloss.kernels.numba_backend.jit import inlined, kernel
from shardloss.kernels.numba_backend.lanes import (
    FLOAT32,
    LANES,
    fma,
    load,
    splat,
    store,
    total,
)
from shardloss.kernels.numba_backend.rows import Matrix, fill_zero, item_bytes_of, prefetch, row_of
from shardloss.kernels.numba_backend.values import Floats, Ints, Lanes, Row


@inlined
def _load_as(row: Row, column: int, count: int, slot: Row) -> Lanes:
    """`load`, rounded by way of `slot` to that one's storage."""
    x = load(row, column, count)
    if slot[1] == row[1]:
        return x
    store(slot, 0, LANES, x)
    return load(slot, 0, LANES)


@kernel
def row_dots(
    begin: int, end: int, hidden: Matrix, weight: Matrix, columns: Ints, out: Floats
) -> None:
    features, scratch = hidden.columns, np.empty(LANES, np.float32)
    slot = (np.int64(scratch.ctypes.data), hidden.storage)
    for i in range(begin, end):
        token = row_of(hidden, i)
        for k in range(columns.shape[1]):
            sums = splat(0.0)
            if columns[i, k] >= 0:
                row = row_of(weight, columns[i, k])
                ahead = row_of(weight, columns[i, min(k + 1, columns.shape[1] - 1)])[0]
                for at in range(0, features, LANES):
                    prefetch(ahead + at * item_bytes_of(row), 1)
                    count = features - at
                    sums = fma(_load_as(row, at, count, slot), load(token, at, count), sums)
            out[i, k] = total(sums)
    scratch[0] = 0  # numba would free it after its last mention


@kernel
def row_sums(
    begin: int,
    end: int,
    table: Matrix,
    precision: int,
    rows: Ints,
    factors: Floats,
    bounds: Ints,
    out: Matrix,
) -> None:
    features = out.columns
    scratch = np.empty(features + 2 * LANES, np.float32)
    address = np.int64(scratch.ctypes.data)
    slot, sums = (address, precision), (address + 4 * LANES, FLOAT32)
    for i in range(begin, end):
        result, started = row_of(out, i), False
        for j in range(bounds[i], bounds[i + 1]):
            if rows[j] < 0 or factors[j] == 0:
                continue
            row, ahead = row_of(table, rows[j]), row_of(table, rows[min(j + 1, len(rows) - 1)])[0]
            for at in range(0, features, LANES):
                prefetch(ahead + at * item_bytes_of(row), 1)
                before = load(sums, at, LANES) if started else splat(0.0)
                x = _load_as(row, at, features - at, slot)
                store(sums, at, LANES, fma(x, factors[j], before))
            started = True
        if not started:
            fill_zero(result, 0, features)
            continue
        for at in range(0, features, LANES):
            store(result, at, features - at, load(sums, at, LANES))
    scratch[0] = 0  # as above
