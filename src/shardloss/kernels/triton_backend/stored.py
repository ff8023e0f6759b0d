"""Launches the kernels for stored logits. `shardloss.kernels.contract` says what they do."""

import functools
import math
from collections.abc import Callable

from torch import Tensor

from shardloss.kernels.contract import Coefficients, Logits, SoftTargets
from shardloss.kernels.statistics import RowStats
from shardloss.kernels.triton_backend import divergence, gradient, stats
from shardloss.kernels.triton_backend.arguments import merge_lanes, soft_of, source_of
from shardloss.kernels.triton_backend.launch import aligned_with, launch
from shardloss.kernels.triton_backend.tiles import SUM_SEGMENT, WRITE_SEGMENT, programs_for


def row_stats(
    logits: Logits, soft: SoftTargets, targets: Tensor, scored: Tensor | None, out: RowStats
) -> None:
    rows, segments = len(logits.values), programs_for(logits.width, SUM_SEGMENT)
    states, source = stats.new_states(out, segments), source_of(logits)
    launch(
        stats.segment_stats,
        rows * segments,
        **source,
        **soft_of(soft, logits),
        scored=scored,
        states=states,
        PROBS_ALIGNED=aligned_with(soft.probs, logits.values),
    )
    stats.merge_into(out)(
        **source,
        start=logits.start,
        targets=targets,
        pick_count=targets.shape[1],
        scored=scored,
        states=states,
        SEGMENT=SUM_SEGMENT.value,
        SEGMENTS=merge_lanes(segments),
        one_warp=True,
    )


def logit_grad(
    logits: Logits, soft: SoftTargets, targets: Tensor, rows: Coefficients, out: Tensor
) -> None:
    count, picks = targets.shape
    launch_on_rows = functools.partial(
        launch,
        **source_of(logits),
        **soft_of(soft, logits),
        start=logits.start,
        targets=targets,
        pick_count=picks,
        peaks=rows.peak,
        log_sums=rows.log_sum,
        a=rows.a,
        b=rows.b,
        c=rows.c,
        notes=rows.peak.new_empty((count, gradient.ROW_NOTES.value + picks)),
    )
    launch_on_rows(gradient.target_grad, count, sparse=rows.sparse, one_warp=True)
    launch_on_rows(
        gradient.segment_grad,
        count * programs_for(out.shape[1], WRITE_SEGMENT),
        out=out,
        out_stride=out.stride(0),
        out_width=out.shape[1],
        LOGITS_ALIGNED=aligned_with(logits.values, out),
        PROBS_ALIGNED=aligned_with(soft.probs, out),
        heavy=soft.used,
    )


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
    _on_pair(student, teacher, beta)(
        divergence.segment_terms,
        rows * segments,
        norms=norms,
        scored=scored,
        parts=parts,
        TEACHER_ALIGNED=aligned_with(teacher.values, student.values),
    )
    launch(
        divergence.merge_terms,
        rows,
        parts=parts,
        count=segments,
        scored=scored,
        out=out,
        SEGMENTS=merge_lanes(segments),
        one_warp=True,
    )


def divergence_grad(
    student: Logits, teacher: Logits, coefficients: Tensor, beta: float, out: Tensor
) -> None:
    _on_pair(student, teacher, beta)(
        divergence.student_grad,
        len(out) * programs_for(out.shape[1], WRITE_SEGMENT),
        coefficients=coefficients,
        out=out,
        out_stride=out.stride(0),
        out_width=out.shape[1],
        STUDENT_ALIGNED=aligned_with(student.values, out),
        TEACHER_ALIGNED=aligned_with(teacher.values, out),
        heavy=0 < beta < 1,
    )


def _on_pair(student: Logits, teacher: Logits, beta: float) -> Callable[..., None]:
    """`launch`, with the arguments that describe the two sides."""
    mixed = 0 < beta < 1
    return functools.partial(
        launch,
        student=student.values,
        stride=student.values.stride(0),
        width=student.width,
        softcap=student.softcap,
        scales=student.scale,
        teacher=teacher.values,
        teacher_stride=teacher.values.stride(0),
        teacher_softcap=teacher.softcap,
        log_beta=math.log(beta) if mixed else 0.0,
        log_rest=math.log1p(-beta) if mixed else 0.0,
        FORWARD=beta < 1,
        REVERSE=beta > 0,
    )
