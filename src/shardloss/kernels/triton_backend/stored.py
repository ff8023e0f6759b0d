"""Launches the kernels for stored logits. `shardloss.kernels.contract` says what they do."""

import functools
import math
from collections.abc import Callable

import torch
import triton
from torch import Tensor

from shardloss.kernels.contract import NARROW, Coefficients, Logits, SoftTargets
from shardloss.kernels.statistics import RowStats
from shardloss.kernels.triton_backend import divergence, gradient, narrow, stats, top
from shardloss.kernels.triton_backend.arguments import merge_lanes, soft_of, source_of
from shardloss.kernels.triton_backend.launch import aligned_with, launch
from shardloss.kernels.triton_backend.tiles import (
    SUM_SEGMENT,
    WRITE_SEGMENT,
    programs_for,
    runs_a_row,
)


def row_stats(
    logits: Logits, soft: SoftTargets, targets: Tensor, scored: Tensor | None, out: RowStats
) -> None:
    if logits.values.shape[-1] <= NARROW:
        stats.launch_into(out)(
            narrow.narrow_stats,
            **_narrow_tiles(logits.values),
            **source_of(logits),
            **soft_of(soft, logits),
            **_other_strides(logits=logits.values, probs=soft.probs),
            start=logits.start,
            targets=targets,
            pick_count=targets.shape[1],
            scored=scored,
            heavy=True,
            threads=256 if soft.used else None,
        )
    else:
        _sum_segments(logits, soft, targets, scored, out, None)


def row_top(logits: Logits, sums: RowStats, values: Tensor, columns: Tensor) -> None:
    (rows, k), x = values.shape, logits.values
    run_peaks = x.new_empty((rows, int(runs_a_row.fn(logits.width))))
    _sum_segments(logits, SoftTargets(), columns[:, :0], None, sums, run_peaks)
    launch(
        top.choose_largest,
        rows,
        logits=x,
        stride=x.stride(0),
        width=logits.width,
        run_peaks=run_peaks,
        spans=x.new_empty((rows, k, 2), dtype=torch.int32),
        k=k,
        values=values,
        columns=columns,
        out_stride=values.stride(0),
    )


def _sum_segments(
    logits: Logits,
    soft: SoftTargets,
    targets: Tensor,
    scored: Tensor | None,
    out: RowStats,
    run_peaks: Tensor | None,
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
        run_peaks=run_peaks,
        PROBS_ALIGNED=aligned_with(soft.probs, logits.values),
    )
    stats.launch_into(out)(
        stats.merge_stats,
        rows,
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
    launch_on_rows: Callable[..., None] = functools.partial(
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
    )
    if out.shape[-1] <= NARROW:
        launch_on_rows(
            narrow.narrow_grad,
            **_narrow_tiles(out),
            **_other_strides(logits=logits.values, probs=soft.probs, out=out),
            notes=torch.empty_like(rows.sparse),
            sparse=rows.sparse,
            out=out,
            out_stride=out.stride(-2),
            out_width=out.shape[-1],
        )
        return
    notes = rows.peak.new_empty((count, gradient.ROW_NOTES.value + picks))
    launch_on_rows(gradient.target_grad, count, notes=notes, sparse=rows.sparse, one_warp=True)
    launch_on_rows(
        gradient.segment_grad,
        count * programs_for(out.shape[1], WRITE_SEGMENT),
        notes=notes,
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
    if student.values.shape[-1] <= NARROW:
        _on_pair(student, teacher, beta)(
            narrow.narrow_terms,
            **_narrow_tiles(student.values),
            **_other_strides(student=student.values, teacher=teacher.values),
            norms=norms,
            scored=scored,
            out=out,
        )
        return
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
    launch_on_rows = functools.partial(
        _on_pair(student, teacher, beta),
        coefficients=coefficients,
        out=out,
        out_stride=out.stride(-2),
        out_width=out.shape[-1],
    )
    if out.shape[-1] <= NARROW:
        strides = _other_strides(student=student.values, teacher=teacher.values, out=out)
        launch_on_rows(narrow.narrow_student_grad, **_narrow_tiles(out), **strides)
        return
    launch_on_rows(
        divergence.student_grad,
        len(out) * programs_for(out.shape[1], WRITE_SEGMENT),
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
        stride=student.values.stride(-2),
        width=student.width,
        softcap=student.softcap,
        scales=student.scale,
        teacher=teacher.values,
        teacher_stride=teacher.values.stride(-2),
        teacher_softcap=teacher.softcap,
        log_beta=math.log(beta) if mixed else 0.0,
        log_rest=math.log1p(-beta) if mixed else 0.0,
        FORWARD=beta < 1,
        REVERSE=beta > 0,
    )


def _narrow_tiles(values: Tensor) -> dict[str, object]:
    """The lanes follow the columns alone, since they decide the order of a row's sums."""
    count = values.shape[:-1].numel()
    lanes = min(max(2, triton.next_power_of_2(values.shape[-1]) // narrow.STEPS), narrow.MOST_LANES)
    return {
        "programs": -(-count * lanes // narrow.AREA.value),
        "count": count,
        "height": values.shape[1] if values.dim() == 3 else None,
        "LANES": lanes,
    }


def _other_strides(**stacks: Tensor | None) -> dict[str, int | None]:
    """Those between matrices and between columns. None stands for adjacent columns."""
    strides: dict[str, int | None] = {}
    for name, x in stacks.items():
        strides[f"{name}_matrices"] = 0 if x is None else x.stride(0)
        strides[f"{name}_columns"] = None if x is None or x.stride(-1) == 1 else x.stride(-1)
    return strides
