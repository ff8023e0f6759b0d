"""How compiled code sees its arguments, and the steps on a row that all kernels share.

Matrices cross as addresses, with their dtype and options as plain values. So each kernel compiles
once, whatever the dtype and options, and no tensor has to be exported to NumPy.
"""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from shardloss.kernels.numba_backend.elementary import tanh
from shardloss.kernels.numba_backend.jit import inlined
from shardloss.kernels.numba_backend.lanes import (
    BFLOAT16,
    FLOAT32,
    LANES,
    fma,
    load,
    prefetch_line,
    splat,
    store,
)
from shardloss.kernels.numba_backend.values import Lanes, Number, Row

# float32 lanes are added into a float64 this often, so that the error does not grow with the row.
SEGMENT = 2048
_CACHE_LINE = 64


class Matrix(NamedTuple):
    address: int  # 0 for none
    row_bytes: int
    storage: int
    columns: int


class Shard(NamedTuple):
    """`Logits`."""

    values: Matrix
    start: int
    width: int
    softcap: float  # 0 for none
    scale: npt.NDArray[np.generic]  # float32 for each row, or empty


class Weights(NamedTuple):
    """`SoftTargets`."""

    used: bool
    class_weight: int  # the address of column 0's weight, or 0
    probs: Matrix
    confidence: float
    uniform: float


@inlined
def row_of(matrix: Matrix, i: int) -> Row:
    return matrix.address + i * matrix.row_bytes, matrix.storage


@inlined
def item_bytes_of(row: Row) -> int:
    return 4 if row[1] == FLOAT32 else 2


@inlined
def scale_of(shard: Shard, i: int) -> Number:
    return shard.scale[i] if len(shard.scale) else np.float32(1)


@inlined
def capped(x: Lanes, softcap: float) -> tuple[Lanes, Lanes]:
    """``y / softcap`` and ``y``. Kernels subtract ``y``, so every caller must get the same bits."""
    if softcap == 0:
        return x, x
    unit = tanh(x * (1 / softcap))
    return unit, unit * softcap


@inlined
def through_cap(dz: Lanes, unit: Lanes, softcap: float) -> Lanes:
    return dz if softcap == 0 else dz * fma(0.0 - unit, unit, 1.0)


@inlined
def soft_targets(weights: Weights, i: int, column: int, count: int) -> Lanes:
    r = splat(weights.uniform)
    if weights.probs.address:
        r = fma(load(row_of(weights.probs, i), column, count), weights.confidence, r)
    if weights.class_weight:
        r = r * load((weights.class_weight, FLOAT32), column, count)
    return r


@inlined
def prefetch(address: int, size: int) -> None:
    for offset in range(0, size, _CACHE_LINE):
        prefetch_line(address + offset)


@inlined
def fill_zero(row: Row, start: int, stop: int) -> None:
    for column in range(start, stop, LANES):
        store(row, column, stop - column, splat(0.0))


@inlined
def paired_until(row: Row, start: int, stop: int) -> int:
    """The end of the columns that can be taken in pairs."""
    return stop - (stop - start) % (2 * LANES) if row[1] == BFLOAT16 else start
