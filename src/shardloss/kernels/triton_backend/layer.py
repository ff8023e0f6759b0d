"""Launches the kernels for a half-precision layer. `shardloss.kernels.layer` says what they do.

A row's targets ascend, so those in one tile are neighbours.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from shardloss.kernels.contract import Coefficients, Logits, SoftTargets
from shardloss.kernels.matmul import Product
from shardloss.kernels.statistics import RowStats
from shardloss.kernels.triton_backend import layer_gradient, layer_stats, stats
from shardloss.kernels.triton_backend.arguments import merge_lanes, soft_of, source_of
from shardloss.kernels.triton_backend.launch import contiguous, launch
from shardloss.kernels.triton_backend.tiles import TILE, programs_for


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
    targets, scale = targets.contiguous(), contiguous(logits.scale)
    tiles = programs_for(width, TILE)
    states = stats.new_states(out, tiles)
    shared = {
        "width": width,
        "softcap": logits.softcap,
        "scales": scale,
        "start": logits.start,
        "targets": targets,
        "pick_count": picks,
        "states": states,
    }
    launcher: Callable[..., None] = launch  # mypy cannot tell which keywords a dict holds
    launch_on_tiles = functools.partial(
        launcher,
        **shared,
        **soft_of(_by_rows(soft), logits),
        count=rows,
        bias=contiguous(product.bias),
        picked=out.picked,
        packed=logits.values if packs else None,
        packed_stride=logits.values.stride(0) if packs else 0,
        firsts=_firsts(targets, logits),
    )
    if product.scratch is None:
        operands = (product.rows, product.weight.main)
        hidden, weight = (x if x.stride(1) == 1 else x.contiguous() for x in operands)
        launch_on_tiles(
            layer_stats.matmul_stats,
            programs_for(rows, layer_stats.MATMUL_ROWS) * tiles,
            hidden=hidden,
            hidden_stride=hidden.stride(0),
            weight=weight,
            weight_stride=weight.stride(0),
            features=hidden.shape[1],
            threads=layer_stats.MATMUL_THREADS,
        )
    else:
        for first, block in product._replace(bias=None).blocks():
            some = programs_for(min(block.shape[1], width - first), TILE)
            launch_on_tiles(
                layer_stats.tile_stats,
                programs_for(rows, layer_stats.READ_ROWS) * some,
                logits=block,
                stride=block.stride(0),
                first_tile=first // TILE.value,
                tiles=some,
                threads=256 if soft.used else None,
            )
    stats.launch_into(out)(
        stats.merge_stats,
        rows,
        **shared,
        logits=None,
        stride=0,
        scored=contiguous(scored),
        SEGMENT=TILE.value,
        SEGMENTS=merge_lanes(tiles, least=1024),
        heavy=True,
    )
    return states.peak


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
    sparse = coefficients.sparse.contiguous()
    launch(
        layer_gradient.tile_grad,
        runs * tiles,
        **source_of(logits._replace(scale=contiguous(logits.scale))),
        **soft_of(_by_rows(soft), logits),
        count=rows,
        tile_peaks=peaks,
        tile_peaks_stride=0 if peaks is None else peaks.stride(0),
        bias=contiguous(bias),
        start=logits.start,
        targets=targets.contiguous(),
        pick_count=picks,
        firsts=_firsts(targets, logits),
        peaks=coefficients.peak.contiguous(),
        log_sums=coefficients.log_sum.contiguous(),
        sparse=sparse,
        totals=sparse if picks < 2 else sparse.sum(1),
        sizes=sparse if picks < 2 else sparse.abs().sum(1),
        a=contiguous(coefficients.a),
        b=contiguous(coefficients.b),
        c=contiguous(coefficients.c),
        out=out,
        out_stride=out.stride(0),
        column_sums=sums,
        threads=256,
    )
    return None if sums is None else sums[:, : out.shape[1]]


def _by_rows(soft: SoftTargets) -> SoftTargets:
    if soft.probs is None or soft.probs.stride(1) == 1:
        return soft
    return soft._replace(probs=soft.probs.contiguous())


def _firsts(targets: Tensor, logits: Logits) -> Tensor | None:
    """For each row and tile, the slot of its first target, or K. So no tile looks through all K."""
    (rows, picks), tiles = targets.shape, programs_for(logits.width, TILE)
    if picks < 2:
        return None
    # Targets outside all tiles go to a spare one at the end.
    homes = ((targets - logits.start) // TILE.value).clamp_(-1, tiles).remainder_(tiles + 1)
    slots = torch.arange(picks, dtype=torch.int32, device=targets.device).expand(rows, -1)
    return slots.new_full((rows, tiles + 1), picks).scatter_reduce_(1, homes, slots, "amin")
