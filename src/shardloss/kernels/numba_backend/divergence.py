"""The kernels for two distributions, for rows ``begin`` to ``end``."""

from shardloss.kernels.numba_backend.elementary import exp, log_blend
from shardloss.kernels.numba_backend.jit import inlined, kernel
from shardloss.kernels.numba_backend.lanes import (
    LANES,
    copysign,
    fma,
    if_positive,
    keep_first,
    load,
    splat,
    store,
    total,
    zero_with,
)
from shardloss.kernels.numba_backend.rows import (
    SEGMENT,
    Matrix,
    Shard,
    capped,
    fill_zero,
    row_of,
    scale_of,
    through_cap,
)
from shardloss.kernels.numba_backend.values import Flags, Floats, Lanes, Number


@inlined
def _log_probability(
    shard: Shard, i: int, column: int, peak: Number, log_sum: Number
) -> tuple[Lanes, Lanes]:
    unit, y = capped(load(row_of(shard.values, i), column, shard.width - column), shard.softcap)
    return unit, fma(y - peak, scale_of(shard, i), -log_sum)


@inlined
def _over_mixture(logp: Lanes, logq: Lanes, beta: float) -> tuple[Lanes, Lanes]:
    """``log(p / m)`` and ``log(q / m)``. Where neither side has probability, nothing uses them.

    They come from the gap between the sides, so they stay precise as the student converges.
    """
    gap = logq - logp
    if beta == 0:
        return splat(0.0), gap
    if beta == 1:
        return logp - logq, splat(0.0)
    of_smaller, of_larger = if_positive(gap, 1 - beta, beta), if_positive(gap, beta, 1 - beta)
    over_larger = log_blend(copysign(gap, -1.0), of_smaller, of_larger)
    return if_positive(gap, 0.0 - gap, 0.0) - over_larger, if_positive(gap, 0.0, gap) - over_larger


@kernel
def divergence_terms(
    begin: int,
    end: int,
    student: Shard,
    teacher: Shard,
    norms: Floats,
    scored: Flags,
    beta: float,
    terms: Floats,
) -> None:
    width = student.width
    for i in range(begin, end):
        if len(scored) and not scored[i]:
            continue
        peak_p, log_sum_p, peak_q, log_sum_q = norms[i, 0], norms[i, 1], norms[i, 2], norms[i, 3]
        teacher_term = student_term = 0.0
        for segment in range(0, width, SEGMENT):
            teacher_terms = student_terms = splat(0.0)
            for column in range(segment, min(segment + SEGMENT, width), LANES):
                count = min(width - column, LANES)
                logp = _log_probability(student, i, column, peak_p, log_sum_p)[1]
                logq = _log_probability(teacher, i, column, peak_q, log_sum_q)[1]
                p = keep_first(exp(logp), count, 0.0) if beta > 0 else splat(0.0)
                q = keep_first(exp(logq), count, 0.0) if beta < 1 else splat(0.0)
                log_p_m, log_q_m = _over_mixture(logp, logq, beta)
                teacher_terms = teacher_terms + zero_with(q, q * log_q_m)
                student_terms = student_terms + zero_with(p, p * log_p_m)
            teacher_term += total(teacher_terms)
            student_term += total(student_terms)
        terms[i, 0], terms[i, 1] = teacher_term, student_term


@kernel
def divergence_grad(
    begin: int,
    end: int,
    student: Shard,
    teacher: Shard,
    numbers: Floats,
    beta: float,
    gradient: Matrix,
) -> None:
    for i in range(begin, end):
        out, factor = row_of(gradient, i), numbers[i, 4] * scale_of(student, i)
        width = student.width if factor != 0 else 0
        fill_zero(out, width, gradient.columns)
        peak_p, log_sum_p = numbers[i, 0], numbers[i, 1]
        peak_q, log_sum_q, student_term = numbers[i, 2], numbers[i, 3], numbers[i, 5]
        for column in range(0, width, LANES):
            unit, logp = _log_probability(student, i, column, peak_p, log_sum_p)
            logq = _log_probability(teacher, i, column, peak_q, log_sum_q)[1]
            p = exp(logp)
            if beta == 0:
                dz = p - exp(logq)
            else:
                dz = zero_with(p, p * (_over_mixture(logp, logq, beta)[0] - student_term))
            store(out, column, width - column, through_cap(dz * factor, unit, student.softcap))
