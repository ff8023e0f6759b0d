"""The gradient of a half-precision layer's logits, a tile of tokens and classes at a time."""

import triton
import triton.language as tl

from shardloss.kernels.triton_backend.elementary import capped
from shardloss.kernels.triton_backend.gradient import gradient_at, load_numbers
from shardloss.kernels.triton_backend.launch import kernel_with_aligned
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
    x = tl.load(logits + rows * stride + columns, exist, 0.0).to(tl.float32)
    if tile_peaks is None:
        if bias is not None:
            x += tl.load(bias + columns, inside, 0.0).to(tl.float32)
        transformed = capped(x, softcap)
    else:
        transformed = _unpacked(x, tl.load(tile_peaks + rows * tile_peaks_stride + tile), softcap)

    numbers = load_numbers(peaks, log_sums, a, b, c, scales, rows)
    own, hits = tl.full([GRADIENT_ROWS, TILE], 0, tl.float32), 0
    total = tl.full([GRADIENT_ROWS, 1], 0, tl.float32)
    size = total + tl.abs(numbers[2]) + tl.abs(numbers[3]) + tl.abs(numbers[4])
    targets, sparse = targets + rows * pick_count, sparse + rows * pick_count
    for done in range(0, pick_count, PICKS):
        slots = done + tl.arange(0, PICKS)[None, :]
        terms = tl.load(sparse + slots, slots < pick_count, 0.0)
        total += tl.sum(terms, 1, keep_dims=True)
        size += tl.sum(tl.abs(terms), 1, keep_dims=True)
        lanes = tl.load(targets + slots, slots < pick_count, -1) - (start + tile * TILE)
        if tl.max(((lanes >= 0) & (lanes < TILE)).to(tl.int32)) > 0:  # most tiles hold no target
            hits += 1
            for slot in range(done, tl.minimum(done + PICKS, pick_count)):
                held = (tl.load(targets + slot) - start) == columns
                own += tl.where(held, tl.load(sparse + slot), 0.0)

    if probs is not None:
        probs += rows * probs_stride
    soft, both = (class_weight, probs, confidence, uniform), exist & inside
    grid = tl.broadcast_to(columns, both.shape)
    if hits > 0:
        dx = gradient_at(transformed, grid, both, numbers, total, own, soft, False, b is not None)
    else:
        dx = gradient_at(transformed, grid, both, numbers, total, None, soft, False, b is not None)
    dx = tl.where(both & (size != 0), dx, 0.0)
    store(out, rows * out_stride + columns, exist, dx, False)
    if column_sums is not None:
        tl.store(column_sums + run * (tiles * TILE) + columns, tl.sum(dx, 0, keep_dims=True))


@triton.jit
def _unpacked(gap: tl.tensor, peak: tl.tensor, softcap: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """As `capped` gives them."""
    y = gap + peak
    if softcap is None:
        return y, 1.0
    else:
        unit = y * tl.div_rn(1.0, softcap)
        return y, tl.maximum(tl.fma(-unit, unit, 1.0), 0.0)
