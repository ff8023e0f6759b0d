"""Products with chosen rows of a matrix: functions of the `Backend`, and their kernels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss.kernels.contract import Bags
from shardloss.kernels.triton_backend.launch import kernel_with_aligned, launch
from shardloss.kernels.triton_backend.tiles import programs_for, rounded, store

ROWS_AT_A_TIME = tl.constexpr(8)
FEATURES_AT_A_TIME = tl.constexpr(512)
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def row_dots(hidden: Tensor, weight: Tensor, columns: Tensor, out: Tensor) -> None:
    tokens, picks = columns.shape
    launch(
        multiply_rows,
        tokens * programs_for(picks, ROWS_AT_A_TIME),
        hidden=hidden,
        hidden_stride=hidden.stride(0),
        weight=weight,
        weight_stride=weight.stride(0),
        features=hidden.shape[1],
        columns=columns,
        pick_count=picks,
        out=out,
        heavy=True,
    )


def row_sums(table: Tensor, precision: torch.dtype, bags: Bags, out: Tensor) -> None:
    rows, features = out.shape
    launch(
        add_rows,
        rows * programs_for(features, FEATURES_AT_A_TIME),
        out=out,
        features=features,
        table=table,
        stride=table.stride(0),
        rows=bags.rows,
        factors=bags.factors,
        bounds=bags.bounds,
        PRECISION=_DTYPES[precision],
        heavy=True,
    )


@kernel_with_aligned("hidden", "hidden_stride", "weight", "weight_stride", "features")
def multiply_rows(
    hidden: tl.tensor,
    hidden_stride: tl.int64,
    weight: tl.tensor,
    weight_stride: tl.int64,
    features: tl.int32,
    columns: tl.tensor,
    pick_count: tl.int32,
    out: tl.tensor,
) -> None:
    """A program for each few columns of a token."""
    runs = (pick_count + (ROWS_AT_A_TIME - 1)) // ROWS_AT_A_TIME
    token = (tl.program_id(0) // runs).to(tl.int64)
    slots = tl.program_id(0) % runs * ROWS_AT_A_TIME + tl.arange(0, ROWS_AT_A_TIME)
    rows = tl.load(columns + token * pick_count + slots, slots < pick_count, -1)
    sums = tl.full([ROWS_AT_A_TIME, FEATURES_AT_A_TIME], 0, tl.float32)
    for first in range(0, features, FEATURES_AT_A_TIME):
        at = first + tl.arange(0, FEATURES_AT_A_TIME)
        state = tl.load(hidden + token * hidden_stride + at, at < features, 0.0).to(tl.float32)
        x = _load_rows(weight, weight_stride, rows, at, features, hidden.dtype.element_ty)
        sums = tl.fma(x, state[None, :], sums)
    dots = tl.where(rows >= 0, tl.sum(sums, 1), 0.0)
    tl.store(out + token * pick_count + slots, dots, slots < pick_count)


@kernel_with_aligned("out", "features", "table", "stride")
def add_rows(
    out: tl.tensor,
    features: tl.int32,
    table: tl.tensor,
    stride: tl.int64,
    rows: tl.tensor,
    factors: tl.tensor,
    bounds: tl.tensor,
    PRECISION: tl.constexpr,
) -> None:
    """A program for each run of features in a row of `out`."""
    runs = (features + (FEATURES_AT_A_TIME - 1)) // FEATURES_AT_A_TIME
    bag = (tl.program_id(0) // runs).to(tl.int64)
    at = tl.program_id(0) % runs * FEATURES_AT_A_TIME + tl.arange(0, FEATURES_AT_A_TIME)
    start, stop = tl.load(bounds + bag), tl.load(bounds + bag + 1)
    sums = tl.full([ROWS_AT_A_TIME, FEATURES_AT_A_TIME], 0, tl.float32)
    for first in range(start, stop, ROWS_AT_A_TIME):
        slots = first + tl.arange(0, ROWS_AT_A_TIME)
        factor = tl.load(factors + slots, slots < stop, 0.0)
        chosen = tl.load(rows + slots, factor != 0, -1)
        x = _load_rows(table, stride, chosen, at, features, PRECISION)
        sums = tl.fma(x, tl.where(chosen >= 0, factor, 0.0)[:, None], sums)
    store(out + bag * features, at, at < features, tl.sum(sums, 0), False)


@triton.jit
def _load_rows(
    matrix: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    at: tl.tensor,
    features: tl.tensor,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """In float32, and zero for a negative row."""
    mask = (rows >= 0)[:, None] & (at < features)[None, :]
    x = tl.load(matrix + rows[:, None] * stride + at[None, :], mask, 0.0)
    if x.dtype != PRECISION:
        x = rounded(x.to(tl.float32), PRECISION)
    return x.to(tl.float32)
