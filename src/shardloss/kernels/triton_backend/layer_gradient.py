"""The gradient of a half-precision layer's logits, a tile of tokens and classes at a time."""

import triton
import triton.language as tl

from shardloss.kernels.triton_backend.elementary import capped
from shardloss.kernels.triton_backend.gradient import dense_size, gradient_at, load_numbers
from shardloss.kernels.triton_backend.launch import kernel_with_aligned
from shardloss.kernels.triton_backend.packing import unpack
from shardloss.kernels.triton_backend.tiles import TILE, first_slots, store, target_in_tile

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
    firsts: tl.tensor,
    peaks: tl.tensor,
    log_sums: tl.tensor,
    sparse: tl.tensor,
    totals: tl.tensor,
    sizes: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    c: tl.tensor,
    out: tl.tensor,
    out_stride: tl.int64,
    column_sums: tl.tensor,
) -> None:
    """The logits are packed, or else float32 and without their `bias`. Rows hold whole tiles.

    `totals` has each row's sum of `sparse`, and `sizes` is zero only where all its terms are.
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
    has_targets = tl.full(rows.shape, 0, tl.int32) < pick_count
    total = tl.load(totals + rows, has_targets, 0.0)
    size = tl.abs(tl.load(sizes + rows, has_targets, 0.0)) + dense_size(numbers)
    if probs is not None:
        probs += rows * probs_stride
    soft, both = (class_weight, probs, confidence, uniform), exist & inside
    grid = tl.broadcast_to(columns, both.shape)
    dx = gradient_at(transformed, grid, both, numbers, total, None, soft, False, b is not None)
    picks, slots = (start, targets, pick_count), first_slots(firsts, rows, tile, width)
    column, held = target_in_tile(picks, rows, slots, tile, width)
    own, previous = tl.full([GRADIENT_ROWS, 1], 0, tl.float32), column
    while tl.max(held.to(tl.int32)) > 0:  # most tiles hold no target
        term = tl.load(sparse + rows * pick_count + slots, held, 0.0)
        own = tl.where(column == previous, own, 0.0) + term
        y = _transformed(source, column, held, held)
        at_target = gradient_at(y, column, held, numbers, total, own, soft, False, b is not None)
        dx, previous = tl.where(columns == column, at_target, dx), column
        slots += 1
        column, held = target_in_tile(picks, rows, slots, tile, width)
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
