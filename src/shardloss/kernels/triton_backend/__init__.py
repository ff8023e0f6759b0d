"""The kernels in Triton, for CUDA and ROCm. This file allocates scratch space and launches."""

import math
from typing import Any

import triton
from torch import Tensor

from shardloss.kernels import matmul
from shardloss.kernels.contract import Coefficients, Logits, RowStats, SoftTargets
from shardloss.kernels.triton_backend import divergence, gradient, layer, stats
from shardloss.kernels.triton_backend.launch import aligned_with, contiguous, launch
from shardloss.kernels.triton_backend.merge import compare, normalize, pair_norms
from shardloss.kernels.triton_backend.messages import read_headers, write_message
from shardloss.kernels.triton_backend.tiles import (
    PICKS,
    SUM_SEGMENT,
    TILE,
    WRITE_SEGMENT,
    programs_for,
)
from shardloss.kernels.triton_backend.tokens import screen, softmax_factors, weighted_sum

__all__ = [
    "compare",
    "normalize",
    "pair_norms",
    "read_headers",
    "screen",
    "softmax_factors",
    "weighted_sum",
    "write_message",
]


def row_stats(
    logits: Logits, soft: SoftTargets, targets: Tensor, scored: Tensor | None, out: RowStats
) -> None:
    rows, segments = len(logits.values), programs_for(logits.width, SUM_SEGMENT)
    states, source = _states(out, segments), _logits_arguments(logits)
    arguments = (*source, *_soft_arguments(soft, logits), scored, states)
    launch(
        stats.segment_stats, rows * segments, *arguments, aligned_with(soft.probs, logits.values)
    )
    arguments = (*out, *source, logits.start, targets, targets.shape[1], scored, states)
    launch(stats.merge_stats, rows, *arguments, SUM_SEGMENT, _merge_lanes(segments), one_warp=True)


def layer_stats(
    product: matmul.Product,
    logits: Logits,
    soft: SoftTargets,
    targets: Tensor,
    scored: Tensor | None,
    out: RowStats,
    packs: bool,
) -> Tensor:
    """As in `shardloss.kernels.layer`. With no scratch space, the matmul is Triton's."""
    (rows, picks), width = targets.shape, logits.width
    tiles = programs_for(width, TILE)
    states, transform = _states(out, tiles), (logits.softcap, logits.scale)
    shared = (
        *(rows, width, *contiguous(product.bias), *transform, *_soft_arguments(soft, logits)),
        *(logits.start, targets, picks, out.picked, states),
        *((logits.values, logits.values.stride(0)) if packs else (None, 0)),
        1 if picks < 2 else PICKS,
    )
    if product.scratch is None:
        operands = [x if x.stride(1) == 1 else x.contiguous() for x in product[:2]]
        hidden, weight = ((x, x.stride(0)) for x in operands)
        arguments = (*hidden, *weight, product.rows.shape[1], *shared)
        programs = programs_for(rows, layer.MATMUL_ROWS) * tiles
        launch(layer.matmul_stats, programs, *arguments, threads=layer.MATMUL_THREADS)
    else:
        for first, block in product._replace(bias=None).blocks():
            some = programs_for(min(block.shape[1], width - first), TILE)
            arguments = (block, block.stride(0), first // TILE.value, some, *shared)
            launch(layer.tile_stats, programs_for(rows, layer.READ_ROWS) * some, *arguments)
    arguments = (*out, None, 0, width, *transform, logits.start, targets, picks, scored, states)
    launch(stats.merge_stats, rows, *arguments, TILE, _merge_lanes(tiles, least=1024))
    return states[0]  # type: ignore[no-any-return]


def logit_grad(
    logits: Logits, soft: SoftTargets, targets: Tensor, rows: Coefficients, out: Tensor
) -> None:
    count, picks = targets.shape
    notes = rows.peak.new_empty((count, gradient.ROW_NOTES.value + picks))
    source = (*_logits_arguments(logits), logits.peaks, *_soft_arguments(soft, logits))
    numbers = (rows.peak, rows.log_sum, rows.a, rows.b, rows.c)
    shared = (*source, logits.start, targets, picks, *numbers, notes)
    launch(gradient.target_grad, count, *shared, rows.sparse, one_warp=True)
    programs, destination = _writing(out)
    aligned = (aligned_with(logits.values, out), aligned_with(soft.probs, out))
    launch(gradient.segment_grad, programs, *shared, *destination, *aligned, heavy=soft.used)


def divergence_terms(
    student: Logits,
    teacher: Logits,
    norms: Tensor,
    scored: Tensor | None,
    beta: float,
    out: Tensor,
) -> None:
    rows, segments = len(out), programs_for(student.width, SUM_SEGMENT)
    parts = out.new_empty((rows, segments, 2))
    arguments = (*_pair_arguments(student, teacher, beta), norms, scored, parts)
    options = (aligned_with(teacher.values, student.values), beta < 1, beta > 0)
    launch(divergence.segment_terms, rows * segments, *arguments, *options)
    lanes = _merge_lanes(segments)
    launch(divergence.merge_terms, rows, parts, segments, scored, out, lanes, one_warp=True)


def divergence_grad(
    student: Logits, teacher: Logits, coefficients: Tensor, beta: float, out: Tensor
) -> None:
    programs, destination = _writing(out)
    arguments = (*_pair_arguments(student, teacher, beta), coefficients, *destination)
    aligned = (aligned_with(student.values, out), aligned_with(teacher.values, out))
    options = (*aligned, beta < 1, beta > 0)
    launch(divergence.student_grad, programs, *arguments, *options, heavy=0 < beta < 1)


def _writing(out: Tensor) -> tuple[int, tuple[Tensor, int, int]]:
    """The number of programs that write `out`, and the arguments that describe it."""
    rows, columns = out.shape
    return rows * programs_for(columns, WRITE_SEGMENT), (out, out.stride(0), columns)


def _states(out: RowStats, segments: int) -> tuple[Any, ...]:
    fields = (out.peak, out.rest, out.moment, out.soft_sum, out.soft_mass, out.argmax)
    return tuple(x if x is None else out.peak.new_empty((len(x), segments)) for x in fields)


def _merge_lanes(segments: int, least: int = 32) -> int:
    """The `least` lets one binary serve every usual vocabulary."""
    return max(least, int(triton.next_power_of_2(segments)))


def _logits_arguments(logits: Logits) -> tuple[Any, ...]:
    return logits.values, logits.values.stride(0), logits.width, logits.softcap, logits.scale


def _soft_arguments(soft: SoftTargets, logits: Logits) -> tuple[Any, ...]:
    if not soft.used:
        return None, None, 0, None, None
    class_weight = None if soft.class_weight is None else soft.class_weight[logits.start :]
    stride = 0 if soft.probs is None else soft.probs.stride(0)
    return class_weight, soft.probs, stride, float(soft.confidence), float(soft.uniform)


def _pair_arguments(student: Logits, teacher: Logits, beta: float) -> tuple[Any, ...]:
    mixture = (math.log(beta), math.log1p(-beta)) if 0 < beta < 1 else (0.0, 0.0)
    other = (teacher.values, teacher.values.stride(0), teacher.softcap)
    return *_logits_arguments(student), *other, *mixture
