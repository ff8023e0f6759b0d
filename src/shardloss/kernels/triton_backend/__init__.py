"""The kernels in Triton, for CUDA and ROCm. This file launches those for stored logits."""

import math
from typing import Any

from torch import Tensor

from shardloss.kernels.contract import Coefficients, Logits, RowStats, SoftTargets
from shardloss.kernels.torch_backend import largest_columns  # its one long pass is an `amax`
from shardloss.kernels.triton_backend import divergence, gradient, stats
from shardloss.kernels.triton_backend.arguments import (
    logits_arguments,
    merge_lanes,
    new_states,
    soft_arguments,
)
from shardloss.kernels.triton_backend.launch import aligned_with, launch
from shardloss.kernels.triton_backend.layer import read_layer, write_layer_grad
from shardloss.kernels.triton_backend.merge import compare, normalize, pair_norms
from shardloss.kernels.triton_backend.messages import read_headers, write_message
from shardloss.kernels.triton_backend.rows import row_dots, row_sums
from shardloss.kernels.triton_backend.tiles import SUM_SEGMENT, WRITE_SEGMENT, programs_for
from shardloss.kernels.triton_backend.tokens import screen, softmax_factors, weighted_sum

__all__ = [
    "compare",
    "largest_columns",
    "normalize",
    "pair_norms",
    "read_headers",
    "read_layer",
    "row_dots",
    "row_sums",
    "screen",
    "softmax_factors",
    "weighted_sum",
    "write_layer_grad",
    "write_message",
]


def row_stats(
    logits: Logits, soft: SoftTargets, targets: Tensor, scored: Tensor | None, out: RowStats
) -> None:
    rows, segments = len(logits.values), programs_for(logits.width, SUM_SEGMENT)
    states, source = new_states(out, segments), logits_arguments(logits)
    arguments = (*source, *soft_arguments(soft, logits), scored, states)
    launch(
        stats.segment_stats, rows * segments, *arguments, aligned_with(soft.probs, logits.values)
    )
    arguments = (*out, *source, logits.start, targets, targets.shape[1], scored, states)
    launch(
        stats.merge_stats, rows, *arguments, SUM_SEGMENT.value, merge_lanes(segments), one_warp=True
    )


def logit_grad(
    logits: Logits, soft: SoftTargets, targets: Tensor, rows: Coefficients, out: Tensor
) -> None:
    count, picks = targets.shape
    notes = rows.peak.new_empty((count, gradient.ROW_NOTES.value + picks))
    source = (*logits_arguments(logits), *soft_arguments(soft, logits))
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
    lanes = merge_lanes(segments)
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


def _pair_arguments(student: Logits, teacher: Logits, beta: float) -> tuple[Any, ...]:
    mixture = (math.log(beta), math.log1p(-beta)) if 0 < beta < 1 else (0.0, 0.0)
    other = (teacher.values, teacher.values.stride(0), teacher.softcap)
    return *logits_arguments(student), *other, *mixture
