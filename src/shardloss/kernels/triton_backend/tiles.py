"""Reading and writing rows at any address.

A program works on one *segment* of one row. Its *head* runs to the first cache line, its *body*
moves 16 bytes at a time, and its *tail* is the rest. So an odd vocabulary costs only two short
masked accesses.

A kernel that adds up a segment keeps `LANES` running sums. One lane takes every `LANES`-th
column in order, so the address decides which lane has a given sum but not the sum's bits.
`sum_lanes` is blind to that rotation. Segments depend on the width alone. Together these make
a row's result independent of its address and of the other rows.
"""

import triton
import triton.language as tl

from shardloss.kernels import contract
from shardloss.kernels.triton_backend.launch import INTERPRETED

LINE = tl.constexpr(64)  # elements: 128 bytes in half precision
LANES = tl.constexpr(1024)  # 8 a thread
STEP = tl.constexpr(2048)  # columns in one turn of a summing loop
# Steps on their way through shared memory, plus one. Unrolling alone does not overlap the loads:
# the assembler moves each down to its first use.
STAGES = tl.constexpr(3)
SUM_SEGMENT = tl.constexpr(32768)
RUN = tl.constexpr(32)  # columns that share a peak for `top`; a part of a line
WRITE_TILE = tl.constexpr(2048)  # 16 a thread
WRITE_SEGMENT = tl.constexpr(16384)
TILE = tl.constexpr(contract.TILE)
PICKS = tl.constexpr(32)  # targets at a time
TOKENS = tl.constexpr(1024)  # at a time, in a kernel that reads no logits


def programs_for(count: int, each: tl.constexpr) -> int:
    return -(-count // int(each.value))


@triton.jit
def run_of_tokens(
    index: tl.tensor, count: tl.tensor, LENGTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The places in the run with this index, and which of them exist."""
    places = tl.cast(index, tl.int64) * LENGTH + tl.arange(0, LENGTH)
    return places, places < count


@triton.jit
def locate(columns: tl.tensor, SEGMENT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's row, in 64 bits so that offsets are, and its segment's first column."""
    segments = (columns + (SEGMENT - 1)) // SEGMENT
    program = tl.program_id(0)
    return (program // segments).to(tl.int64), program % segments * SEGMENT


@triton.jit
def split(segment: tl.tensor, count: tl.tensor, UNIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The lengths of the head, which may exceed `count`, and of a body of whole `UNIT`s."""
    element = segment.to(tl.int64) // (segment.dtype.element_ty.primitive_bitwidth // 8)
    head = (-element & (LINE - 1)).to(tl.int32)
    return head, tl.maximum(count - head, 0) // UNIT * UNIT


@triton.jit
def lead_of(row: tl.tensor) -> tl.tensor:
    """Runs follow the address, so a row's first lacks this many columns."""
    return -split(row, 0, LINE)[0] & (RUN - 1)


@triton.jit
def run_at(columns: tl.tensor, lead: tl.tensor) -> tl.tensor:
    """The number of each one's run. With a `lead`, a segment's end cuts a run in two."""
    return (columns + lead) // RUN + tl.where(lead > 0, columns // SUM_SEGMENT, 0)


@triton.jit
def runs_a_row(width: tl.tensor) -> tl.tensor:
    """At most."""
    return width // RUN + width // SUM_SEGMENT + 2


@triton.jit
def edges(head: tl.tensor, body: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The columns around a body of whole lines, as one tile, and which of them exist."""
    lanes = tl.arange(0, 2 * LINE)
    columns = tl.where(lanes < head, lanes, lanes + body)
    return columns, columns < count


@triton.jit
def lanes_from(first: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A column for each lane, and which of them exist."""
    columns = first + tl.arange(0, LANES)
    return columns, (columns >= 0) & (columns < count)


@triton.jit
def sum_lanes(values: tl.tensor) -> tl.tensor:
    """The sum over the first axis, by adding the upper half to the lower until one is left.

    A rotation of the lanes keeps every pair together, and so every bit of the result. The order
    of a plain `tl.sum` also changes with the dtype that was loaded and with Triton's version.
    """
    if values.shape[0] == 2:
        return tl.sum(values, 0)
    elif len(values.shape) == 1:
        return sum_lanes(tl.sum(tl.reshape(values, [2, values.shape[0] // 2]), 0))
    else:
        halves = tl.reshape(values, [2, values.shape[0] // 2, values.shape[1]])
        return sum_lanes(tl.sum(halves, 0))


@triton.jit
def load(
    base: tl.tensor, columns: tl.tensor, mask: tl.tensor, other: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Float32 values. `ALIGNED` promises consecutive columns from a 16-byte boundary.

    A `mask` of None takes every column.
    """
    pointers = base + columns
    if ALIGNED:
        pointers = tl.multiple_of(pointers, 16)
    values = tl.load(pointers) if mask is None else tl.load(pointers, mask, other)
    return values.to(tl.float32)


@triton.jit
def masked(values: tl.tensor, mask: tl.tensor, other: tl.constexpr) -> tl.tensor:
    return values if mask is None else tl.where(mask, values, other)


@triton.jit
def store(
    base: tl.tensor, columns: tl.tensor, mask: tl.tensor, values: tl.tensor, ALIGNED: tl.constexpr
) -> None:
    pointers = base + columns
    if ALIGNED:
        pointers = tl.multiple_of(pointers, 16)
    tl.store(pointers, rounded(values, base.dtype.element_ty), mask)


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and tl.bfloat16 == DTYPE:
        # The interpreter truncates where a GPU rounds to the nearest even.
        bits = values.to(tl.int32, bitcast=True)
        nearest = tl.where(values == values, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        return nearest.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)


@triton.jit
def store_zeros(base: tl.tensor, count: tl.tensor) -> None:
    if count > 0:
        head, body = split(base, count, LINE)
        for step in range((body + (WRITE_TILE - 1)) // WRITE_TILE):
            offsets = step * WRITE_TILE + tl.arange(0, WRITE_TILE)
            store(base, head + offsets, offsets < body, tl.full([WRITE_TILE], 0, tl.float32), True)
        columns, mask = edges(head, body, count)
        store(base, columns, mask, tl.full([2 * LINE], 0, tl.float32), False)


@triton.jit
def load_or(values: tl.tensor, row: tl.tensor, missing: tl.constexpr) -> tl.tensor:
    """A row's number, or `missing` if `values` is None."""
    if values is None:
        return tl.full([], missing, tl.float32)
    else:
        return tl.load(values + row)


@triton.jit
def if_scored(scored: tl.tensor, row: tl.tensor, count: tl.tensor) -> tl.tensor:
    """`count`, or 0 for a row that is not scored."""
    return count if scored is None else tl.where(tl.load(scored + row) != 0, count, 0)


@triton.jit
def load_targets(
    targets: tl.tensor, picks: tl.tensor, pick_count: tl.tensor, first: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Some of a row's targets as columns from class `first`, and which are among `count`."""
    columns = tl.load(targets + picks, picks < pick_count, -1).to(tl.int64) - first
    return columns, (columns >= 0) & (columns < count)


@triton.jit
def first_slots(firsts: tl.tensor, rows: tl.tensor, tile: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Where each row's targets in a layer's tile begin. One target a row needs no `firsts`."""
    if firsts is None:
        return tl.full(rows.shape, 0, tl.int32)
    else:
        return tl.load(firsts + rows * ((width + (TILE - 1)) // TILE + 1) + tile)


@triton.jit
def target_in_tile(
    picks: tl.tuple, rows: tl.tensor, slots: tl.tensor, tile: tl.tensor, width: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The column of each row's target at its slot, or -1 outside the tile, and which are inside."""
    start, targets, pick_count = picks
    columns = tl.load(targets + rows * pick_count + slots, slots < pick_count, -1) - start
    held = (columns >= tile * TILE) & (columns < tl.minimum(tile * TILE + TILE, width))
    return tl.where(held, columns, -1).to(tl.int32), held


@triton.jit
def load_soft_targets(
    soft: tl.tuple, columns: tl.tensor, mask: tl.tensor, ALIGNED: tl.constexpr
) -> tl.tensor:
    """The ``r`` of `SoftTargets`, and zero outside `mask`. `ALIGNED` is about the probabilities."""
    class_weight, probs, confidence, uniform = soft
    weights = masked(tl.full(columns.shape, uniform, tl.float32), mask, 0.0)
    if probs is not None:
        weights = tl.fma(load(probs, columns, mask, 0.0, ALIGNED), confidence, weights)
    if class_weight is not None:
        weights *= load(class_weight, columns, mask, 0.0, False)
    return weights
