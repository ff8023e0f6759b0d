"""The kernels in Triton, for CUDA and ROCm. This file allocates scratch space and launches."""

import math
from typing import Any

from torch import Tensor

from shardloss.kernels.contract import Coefficients, Logits, RowStats, SoftTargets
from shardloss.kernels.triton_backend import divergence, gradient, stats
from shardloss.kernels.triton_backend.launch import aligned_with, launch
from shardloss.kernels.triton_backend.tiles import SUM_SEGMENT, WRITE_SEGMENT


def row_stats(
    logits: Logits, soft: SoftTargets, targets: Tensor, scored: Tensor | None, out: RowStats
) -> None:
    rows, segments = len(logits.values), _segments(logits.width, SUM_SEGMENT)
    states = out.peak.new_empty((rows, segments, stats.STATE_SIZE.value))
    source = _logits_arguments(logits)
    arguments = (*source, *_soft_arguments(soft, logits), scored, states)
    asked = (out.moment is not None, out.argmax is not None)
    aligned = aligned_with(soft.probs, logits.values)
    launch(stats.segment_stats, rows * segments, *arguments, aligned, *asked)
    arguments = (*source, logits.start, targets, targets.shape[1], scored, states, *out)
    launch(stats.merge_stats, rows, *arguments, _merge_lanes(segments), one_warp=True)


def logit_grad(
    logits: Logits, soft: SoftTargets, targets: Tensor, rows: Coefficients, out: Tensor
) -> None:
    count, picks = targets.shape
    notes = rows.peak.new_empty((count, gradient.ROW_NOTES.value + picks))
    source = (*_logits_arguments(logits), *_soft_arguments(soft, logits))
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
    rows, segments = len(out), _segments(student.width, SUM_SEGMENT)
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
    return rows * _segments(columns, WRITE_SEGMENT), (out, out.stride(0), columns)


def _segments(columns: int, length: Any) -> int:
    return -(-columns // int(length.value))


def _merge_lanes(segments: int) -> int:
    """One binary serves every shard of up to a million classes."""
    return max(32, 1 << (segments - 1).bit_length())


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
