"""Launches the kernels for a half-precision layer. `shardloss.kernels.layer` says what they do."""

from torch import Tensor

from shardloss.kernels.contract import Coefficients, Logits, RowStats, SoftTargets
from shardloss.kernels.matmul import Product
from shardloss.kernels.triton_backend import layer_gradient, layer_stats, stats
from shardloss.kernels.triton_backend.arguments import (
    logits_arguments,
    merge_lanes,
    new_states,
    soft_arguments,
)
from shardloss.kernels.triton_backend.launch import contiguous, launch
from shardloss.kernels.triton_backend.tiles import PICKS, TILE, programs_for


def read_layer(
    product: Product,
    logits: Logits,
    soft: SoftTargets,
    targets: Tensor,
    scored: Tensor | None,
    out: RowStats,
    packs: bool,
) -> Tensor:
    """Fills `out`, and returns the tiles' peaks."""
    (rows, picks), width = targets.shape, logits.width
    targets, scored, scale, bias = contiguous(targets, scored, logits.scale, product.bias)
    tiles = programs_for(width, TILE)
    states, transform = new_states(out, tiles), (logits.softcap, scale)
    shared = (
        *(rows, width, bias, *transform, *soft_arguments(_by_rows(soft), logits)),
        *(logits.start, targets, picks, out.picked, states),
        *((logits.values, logits.values.stride(0)) if packs else (None, 0)),
        _at_a_time(picks),
    )
    if product.scratch is None:
        operands = (product.rows, product.weight.main)
        hidden, weight = (x if x.stride(1) == 1 else x.contiguous() for x in operands)
        arguments = (hidden, hidden.stride(0), weight, weight.stride(0), hidden.shape[1], *shared)
        programs = programs_for(rows, layer_stats.MATMUL_ROWS) * tiles
        launch(layer_stats.matmul_stats, programs, *arguments, threads=layer_stats.MATMUL_THREADS)
    else:
        for first, block in product._replace(bias=None).blocks():
            some = programs_for(min(block.shape[1], width - first), TILE)
            arguments = (block, block.stride(0), first // TILE.value, some, *shared)
            programs = programs_for(rows, layer_stats.READ_ROWS) * some
            launch(layer_stats.tile_stats, programs, *arguments, threads=256 if soft.used else None)
    arguments = (*out, None, 0, width, *transform, logits.start, targets, picks, scored, states)
    lanes = merge_lanes(tiles, least=1024)
    launch(stats.merge_stats, rows, *arguments, TILE.value, lanes, heavy=True)
    return states[0]  # type: ignore[no-any-return]


def write_layer_grad(
    logits: Logits,
    bias: Tensor | None,
    soft: SoftTargets,
    targets: Tensor,
    coefficients: Coefficients,
    out: Tensor,
    sums_columns: bool,
) -> Tensor | None:
    """Returns a matrix with the column sums of `out`, and few rows."""
    (rows, picks), tiles, peaks = targets.shape, programs_for(logits.width, TILE), logits.peaks
    runs = programs_for(rows, layer_gradient.GRADIENT_ROWS)
    sums = coefficients.peak.new_empty((runs, tiles * TILE.value)) if sums_columns else None
    targets, scale, bias = contiguous(targets, logits.scale, bias)
    arguments = (
        *logits_arguments(logits._replace(scale=scale)),
        *soft_arguments(_by_rows(soft), logits),
        *(rows, peaks, 0 if peaks is None else peaks.stride(0), bias),
        *(logits.start, targets, picks, *contiguous(*coefficients)),
        *(out, out.stride(0), sums, _at_a_time(picks)),
    )
    launch(layer_gradient.tile_grad, runs * tiles, *arguments, threads=256)
    return None if sums is None else sums[:, : out.shape[1]]


def _by_rows(soft: SoftTargets) -> SoftTargets:
    if soft.probs is None or soft.probs.stride(1) == 1:
        return soft
    return soft._replace(probs=soft.probs.contiguous())


def _at_a_time(picks: int) -> int:
    return 1 if picks < 2 else int(PICKS.value)
