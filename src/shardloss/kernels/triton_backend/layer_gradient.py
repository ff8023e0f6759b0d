"""The gradient of a half-precision layer's logits, a tile of tokens and classes at a time."""

import triton
import triton.language as tl

from shardloss.kernels.triton_backend.elementary import capped
from shardloss.kernels.triton_backend.gradient import dense_size, gradient_at, load_numbers
from shardloss.kernels.triton_backend.launch import kernel_with_aligned
from shardloss.kernels.triton_backend.packing import unpack
from shardloss.kernels.triton_backend.tiles import TILE, store

GRADIENT_ROWS = tl.constexpr(32)


@kernel_with_aligned("logits", "stride", "out", "out_stride")
def tile_grad(
    logits: tl.tensor,
    stride: tl.int64,
    width: tl.int32,
    softcap: tl.tensor,
    scales: tl.tensor,
    class_weight: tl.tensor,
    probs: tl.tensor,
    probs_stride: tl.int64,
    confidence: tl.tensor,
    uniform: tl.tensor,
    count: tl.int32,
    tile_peaks: tl.tensor,
    tile_peaks_stride: tl.int64,
    bias: tl.tensor,
    start: tl.int64,
    targets: tl.tensor,
    pick_count: tl.int32,
    peaks: tl.tensor,
    log_sums: tl.tensor,
    sparse: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    out: tl.tensor,
    out_stride: tl.int64,
    column_sums: tl.tensor,
    PICKS: tl.constexpr,
) -> None:
    """The logits are packed, or else float32 and without their `bias`. Rows hold whole tiles.

    `column_sums` gets a row for each run of `GRADIENT_ROWS`, towards the bias's gradient.
    """
    tiles = (width + (TILE - 1)) // TILE
    run, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    places = run * GRADIENT_ROWS + tl.arange(0, GRADIENT_ROWS)[:, None]
    rows, exist = tl.minimum(places, count - 1), places < count
    columns = tile * TILE + tl.arange(0, TILE)[None, :]
    inside = columns < width
    source = (logits + rows * stride, tile_peaks, rows * tile_peaks_stride + tile, bias, softcap)
    transformed = _transformed(source, columns, exist, inside)

    numbers = load_numbers(peaks, log_sums, a, b, c, scales, rows)
    total = tl.full([GRADIENT_ROWS, 1], 0, tl.float32)
    size = total + dense_size(numbers)
    # A row's targets ascend, so this tile holds those from slot `first` to `stop`.
    first, stop = total.to(tl.int32), total.to(tl.int32)
    targets, sparse = targets + rows * pick_count, sparse + rows * pick_count
    for done in range(0, pick_count, PICKS):
        slots = done + tl.arange(0, PICKS)[None, :]
        terms = tl.load(sparse + slots, slots < pick_count, 0.0)
        total += tl.sum(terms, 1, keep_dims=True)
        size += tl.sum(tl.abs(terms), 1, keep_dims=True)
        own_columns = tl.load(targets + slots, slots < pick_count, start + width) - start
        end = tl.minimum(tile * TILE + TILE, width)
        first += tl.sum((own_columns < tile * TILE).to(tl.int32), 1, keep_dims=True)
        stop += tl.sum((own_columns < end).to(tl.int32), 1, keep_dims=True)

    if probs is not None:
        probs += rows * probs_stride
    soft, both = (class_weight, probs, confidence, uniform), exist & inside
    grid = tl.broadcast_to(columns, both.shape)
    dx = gradient_at(transformed, grid, both, numbers, total, None, soft, False, b is not None)
    own, previous = tl.full([GRADIENT_ROWS, 1], 0, tl.float32), first * 0 - 1
    for hit in range(tl.max(stop - first)):  # most tiles hold no target
        held = first + hit < stop
        column = tl.where(held, tl.load(targets + first + hit, held, 0) - start, -1).to(tl.int32)
        own = tl.where(column == previous, own, 0.0) + tl.load(sparse + first + hit, held, 0.0)
        y = _transformed(source, column, held, held)
        at_target = gradient_at(y, column, held, numbers, total, own, soft, False, b is not None)
        dx, previous = tl.where(columns == column, at_target, dx), column
    tl.debug_barrier()  # `out` may hold the logits, of which other threads have just read targets
    dx = tl.where(both & (size != 0), dx, 0.0)
    store(out, rows * out_stride + columns, exist, dx, False)
    if column_sums is not None:
        tl.store(column_sums + run * (tiles * TILE) + columns, tl.sum(dx, 0, keep_dims=True))


@triton.jit
def _transformed(
    source: tl.tuple, columns: tl.tensor, mask: tl.tensor, inside: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """As `capped` gives them. `inside` says which columns have a bias."""
    logits, peaks, places, bias, softcap = source
    x = tl.load(logits + columns, mask, 0.0).to(tl.float32)
    if peaks is None:
        if bias is not None:
            x += tl.load(bias + columns, inside, 0.0).to(tl.float32)
        y, slope = capped(x, softcap)
    else:
        y, slope = unpack(x, tl.load(peaks + places), softcap)
    return y, slope
