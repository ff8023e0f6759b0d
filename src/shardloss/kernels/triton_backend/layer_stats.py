"""The statistics of a half-precision layer's logits, a tile of tokens and classes at a time.

One kernel reads the tile from a library's matmul, and the other makes it itself. Both then add the
bias, leave each row's *state*, as in `stats`, and may pack the tile for the gradient.
"""

import triton
import triton.language as tl

from shardloss.kernels.triton_backend.elementary import (
    LOG2_E,
    LOWEST,
    MINUS_INFINITY,
    UNDERFLOW,
    capped,
    product,
)
from shardloss.kernels.triton_backend.launch import INTERPRETED, kernel_with_aligned
from shardloss.kernels.triton_backend.packing import pack
from shardloss.kernels.triton_backend.stats import States
from shardloss.kernels.triton_backend.tiles import (
    TILE,
    first_slots,
    load_soft_targets,
    target_in_tile,
)

READ_ROWS = tl.constexpr(16)
MATMUL_ROWS = tl.constexpr(128)
MATMUL_DEPTH = tl.constexpr(64)
MATMUL_STAGES = tl.constexpr(3)
MATMUL_GROUP = tl.constexpr(16)  # tiles of tokens that run together, and so share a weight tile
MATMUL_THREADS = 256


@kernel_with_aligned("logits", "stride", "packed", "packed_stride")
def tile_stats(
    logits: tl.tensor,
    stride: tl.int64,
    first_tile: tl.int32,
    tiles: tl.int32,
    count: tl.int32,
    width: tl.int32,
    bias: tl.tensor,
    softcap: tl.tensor,
    scales: tl.tensor,
    class_weight: tl.tensor,
    probs: tl.tensor,
    probs_stride: tl.int64,
    confidence: tl.tensor,
    uniform: tl.tensor,
    start: tl.int64,
    targets: tl.tensor,
    pick_count: tl.int32,
    firsts: tl.tensor,
    picked: tl.tensor,
    states: States,
    packed: tl.tensor,
    packed_stride: tl.int64,
) -> None:
    """`logits` hold `tiles` whole tiles of each row, from its `first_tile` on."""
    tile = tl.program_id(0) % tiles
    rows = (tl.program_id(0) // tiles * READ_ROWS + tl.arange(0, READ_ROWS)).to(tl.int64)
    places = rows[:, None] * stride + (tile * TILE + tl.arange(0, TILE))
    x = tl.load(logits + places, (rows < count)[:, None], 0.0)
    _summarize(
        x,
        (rows, count, first_tile + tile, width),
        (bias, softcap, scales),
        (class_weight, probs, probs_stride, confidence, uniform),
        ((start, targets, pick_count), firsts, picked),
        (states, packed, packed_stride),
    )


@kernel_with_aligned(
    "hidden", "hidden_stride", "weight", "weight_stride", "features", "packed", "packed_stride"
)
def matmul_stats(
    hidden: tl.tensor,
    hidden_stride: tl.int64,
    weight: tl.tensor,
    weight_stride: tl.int64,
    features: tl.int32,
    count: tl.int32,
    width: tl.int32,
    bias: tl.tensor,
    softcap: tl.tensor,
    scales: tl.tensor,
    class_weight: tl.tensor,
    probs: tl.tensor,
    probs_stride: tl.int64,
    confidence: tl.tensor,
    uniform: tl.tensor,
    start: tl.int64,
    targets: tl.tensor,
    pick_count: tl.int32,
    firsts: tl.tensor,
    picked: tl.tensor,
    states: States,
    packed: tl.tensor,
    packed_stride: tl.int64,
) -> None:
    """The float32 logits stay in registers."""
    programs_a_group = MATMUL_GROUP * ((width + (TILE - 1)) // TILE)
    first = tl.program_id(0) // programs_a_group * MATMUL_GROUP
    group = tl.minimum((count + (MATMUL_ROWS - 1)) // MATMUL_ROWS - first, MATMUL_GROUP)
    place = tl.program_id(0) % programs_a_group
    tile = place // group
    rows = ((first + place % group) * MATMUL_ROWS + tl.arange(0, MATMUL_ROWS)).to(tl.int64)
    # Past either end the last row is read again, which spares the loop two masks.
    classes = tl.minimum(tile * TILE + tl.arange(0, TILE), width - 1).to(tl.int64)
    depth = tl.arange(0, MATMUL_DEPTH)
    left = hidden + tl.minimum(rows, count - 1)[:, None] * hidden_stride + depth[None, :]
    right = weight + classes[None, :] * weight_stride + depth[:, None]
    x = tl.full([MATMUL_ROWS, TILE], 0, tl.float32)
    for done in tl.range(0, features, MATMUL_DEPTH, num_stages=MATMUL_STAGES):
        a = tl.load(left + done, depth[None, :] < features - done, 0.0)
        b = tl.load(right + done, depth[:, None] < features - done, 0.0)
        if INTERPRETED:  # it would multiply the bits of a bfloat16
            a, b = a.to(tl.float32), b.to(tl.float32)
        x = tl.dot(a, b, x)
    _summarize(
        x,
        (rows, count, tile, width),
        (bias, softcap, scales),
        (class_weight, probs, probs_stride, confidence, uniform),
        ((start, targets, pick_count), firsts, picked),
        (states, packed, packed_stride),
    )


@triton.jit
def _summarize(
    x: tl.tensor,
    where: tl.tuple,
    transform: tl.tuple,
    soft: tl.tuple,
    picks: tl.tuple,
    outputs: tl.tuple,
) -> None:
    rows, count, tile, width = where
    bias, softcap, scales = transform
    states, packed, packed_stride = outputs
    lanes = tl.arange(0, TILE)
    columns, exist = tile * TILE + lanes, rows < count
    inside = columns < width
    if bias is not None:
        x += tl.load(bias + columns, inside, 0.0).to(tl.float32)
    transformed = capped(x, softcap)
    y = tl.where(inside[None, :], transformed[0], MINUS_INFINITY)
    _pick(y, tl.minimum(rows, count - 1)[:, None], exist[:, None], tile, width, picks)

    peak = tl.maximum(tl.max(y, 1), LOWEST)
    gap = y - peak[:, None]
    if packed is not None:
        values = pack(transformed, gap, softcap)
        tl.store(packed + rows[:, None] * packed_stride + columns, values, exist[:, None])
    rate = LOG2_E if scales is None else tl.load(scales + rows, exist, 1.0)[:, None] * LOG2_E
    at_peak, exponent = gap == 0, gap * rate
    power = tl.where(at_peak, 0.0, tl.exp2(exponent))
    ties = tl.sum(at_peak.to(tl.int32), 1) - 1
    places = rows * ((width + (TILE - 1)) // TILE) + tile
    tl.store(states.peak + places, peak, exist)
    tl.store(states.rest + places, tl.sum(power, 1) + ties.to(tl.float32), exist)
    if states.moment is not None:
        tl.store(states.moment + places, tl.sum(power * tl.maximum(exponent, UNDERFLOW), 1), exist)
    if states.soft_sum is not None:
        class_weight, probs, probs_stride, confidence, uniform = soft
        if probs is not None:
            probs += rows[:, None] * probs_stride
        both = exist[:, None] & inside[None, :]
        everywhere = tl.broadcast_to(columns[None, :], both.shape)
        r = load_soft_targets((class_weight, probs, confidence, uniform), everywhere, both, False)
        tl.store(states.soft_sum + places, tl.sum(product(r, gap), 1), exist)
        tl.store(states.soft_mass + places, tl.sum(r, 1), exist)
    if states.squares is not None:
        tl.store(states.squares + places, tl.sum(power * power, 1) + ties.to(tl.float32), exist)
    if states.argmax is not None:
        top = tl.min(tl.where(at_peak, lanes[None, :], TILE), 1)
        tl.store(states.argmax + places, top.to(tl.float32), exist)


@triton.jit
def _pick(
    y: tl.tensor,
    rows: tl.tensor,
    exist: tl.tensor,
    tile: tl.tensor,
    width: tl.tensor,
    picks: tl.tuple,
) -> None:
    """Store ``y`` at the targets that this tile holds. Most tiles hold none."""
    targets, firsts, picked = picks
    slots = first_slots(firsts, rows, tile, width)
    columns, held = target_in_tile(targets, rows, slots, tile, width)
    while tl.max(held.to(tl.int32)) > 0:
        found = tl.gather(y, tl.where(held, columns - tile * TILE, 0), 1)
        tl.store(picked + rows * targets[2] + slots, found, held & exist)
        slots += 1
        columns, held = target_in_tile(targets, rows, slots, tile, width)
