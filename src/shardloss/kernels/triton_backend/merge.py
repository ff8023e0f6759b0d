"""From shards' sums to whole rows' statistics: functions of the `TokenBackend`, and kernels.

A thread adds up one token's shards, in their order. One shard is the same with a count of 1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss._records import Record, map_tensors, present, tensors_in
from shardloss.kernels import empty
from shardloss.kernels.statistics import Needs, RowStats, Softmax
from shardloss.kernels.triton_backend.elementary import MINUS_INFINITY, exp, log1p, product
from shardloss.kernels.triton_backend.launch import contiguous, kernel, launch
from shardloss.kernels.triton_backend.tiles import programs_for, run_of_tokens

_RUN = tl.constexpr(128)
_NO_CLASS = tl.constexpr(2**62)


def normalize(
    sums: RowStats, stacked: bool, scale: Tensor | None, needs: Needs, dtype: torch.dtype
) -> Softmax:
    stats, state = out = empty.normalize(sums, stacked, scale, needs, dtype)
    tokens = present(state.peak).numel()
    picks = present(stats.logprob).numel() // max(1, tokens)
    (picked,), _, picked_stride = _by_shard((sums.picked,), stacked)
    sums, shards, stride = _by_shard(sums._replace(picked=sums.peak), stacked)  # all of one shape
    launch(
        normalize_rows,
        programs_for(tokens * max(1, picks), _RUN),
        peaks=sums.peak,
        rests=sums.rest,
        moments=sums.moment,
        soft_sums=sums.soft_sum,
        soft_masses=sums.soft_mass,
        square_sums=sums.squares,
        tops=sums.argmax,
        shards=shards,
        stride=stride,
        picked=picked,
        picked_stride=picked_stride,
        pick_count=picks,
        scales=contiguous(scale),
        count=tokens,
        logprob=stats.logprob,
        whole_peak=state.peak,
        whole_log_sum=state.log_sum,
        logsumexp=stats.logsumexp,
        squared_logsumexp=stats.squared_logsumexp,
        entropy=stats.entropy,
        soft_logprob=stats.soft_logprob,
        soft_mass=state.soft_mass,
        log_sum_squares=stats.log_sum_squares,
        mean_logit=stats.mean_logit,
        argmax=stats.argmax,
        logprob_slope=stats.logprob_slope,
        logsumexp_slope=stats.logsumexp_slope,
        soft_logprob_slope=stats.soft_logprob_slope,
    )
    return out


def pair_norms(
    student: RowStats, teacher: RowStats, stacked: bool, scale: Tensor | None, dtype: torch.dtype
) -> Tensor:
    norms = empty.pair_norms(student, teacher, stacked, scale, dtype)
    sums = (student.peak, student.rest, teacher.peak, teacher.rest)
    (peaks, rests, teacher_peaks, teacher_rests), shards, stride = _by_shard(sums, stacked)
    tokens = norms.numel() // 4
    launch(
        normalize_pair,
        programs_for(tokens, _RUN),
        peaks=peaks,
        rests=rests,
        teacher_peaks=teacher_peaks,
        teacher_rests=teacher_rests,
        shards=shards,
        stride=stride,
        scales=contiguous(scale),
        count=tokens,
        norms=norms,
    )
    return norms


def compare(norms: Tensor, terms: Tensor, stacked: bool, beta: float) -> tuple[Tensor, Tensor]:
    divergence, comparison = empty.compare(norms, terms, stacked, beta)
    (terms,), shards, stride = _by_shard((terms,), stacked)
    launch(
        add_terms,
        programs_for(divergence.numel(), _RUN),
        terms=terms,
        shards=shards,
        stride=stride,
        norms=norms.contiguous(),
        beta=float(beta),
        rest_of_beta=1.0 - beta,
        count=divergence.numel(),
        divergence=divergence,
        comparison=comparison,
    )
    return divergence, comparison


def _by_shard(record: Record, stacked: bool) -> tuple[Record, int, int]:
    """The record, the number of shards, and the one stride between them, as in a message."""
    if not stacked:
        return map_tensors(record, Tensor.contiguous), 1, 0
    fields = tensors_in(record)
    shards, stride = len(fields[0]), fields[0].stride(0)
    if all(x.stride(0) == stride and x[0].is_contiguous() for x in fields):
        return record, shards, stride
    return map_tensors(record, Tensor.contiguous), shards, fields[0][0].numel()


@kernel
def normalize_rows(
    peaks: tl.tensor,
    rests: tl.tensor,
    moments: tl.tensor,
    soft_sums: tl.tensor,
    soft_masses: tl.tensor,
    square_sums: tl.tensor,
    tops: tl.tensor,
    shards: tl.int32,
    stride: tl.int64,
    picked: tl.tensor,
    picked_stride: tl.int64,
    pick_count: tl.int32,
    scales: tl.tensor,
    count: tl.int64,
    logprob: tl.tensor,
    whole_peak: tl.tensor,
    whole_log_sum: tl.tensor,
    logsumexp: tl.tensor,
    squared_logsumexp: tl.tensor,
    entropy: tl.tensor,
    soft_logprob: tl.tensor,
    soft_mass: tl.tensor,
    log_sum_squares: tl.tensor,
    mean_logit: tl.tensor,
    argmax: tl.tensor,
    logprob_slope: tl.tensor,
    logsumexp_slope: tl.tensor,
    soft_logprob_slope: tl.tensor,
) -> None:
    """A thread for each target. That of a token's first also writes its other statistics."""
    each = tl.maximum(pick_count, 1)
    places, exist = run_of_tokens(tl.program_id(0), count * each, _RUN)
    rows, leads = places // each, exist & (places % each == 0)
    scale = _scale(scales, rows, exist)
    sums = (peaks, rests, moments, soft_sums, soft_masses, square_sums, tops)
    peak, rest, moment, soft, mass, squares, top = _merged(sums, shards, stride, rows, exist, scale)
    log_sum = log1p(rest)

    exist, y = places < count * pick_count, tl.full([_RUN], 0, tl.float32)
    for _ in range(shards):
        y += _load(picked, places, exist)
        picked += picked_stride
    tl.store(logprob + places, (y - peak) * scale - log_sum, exist)
    tl.store(whole_peak + rows, peak, leads)
    tl.store(whole_log_sum + rows, log_sum, leads)
    total = peak * scale + log_sum
    if logsumexp is not None:
        tl.store(logsumexp + rows, total, leads)
    if squared_logsumexp is not None:
        tl.store(squared_logsumexp + rows, total * total, leads)
    if entropy is not None:
        tl.store(entropy + rows, log_sum - tl.div_rn(moment, rest + 1) + (peak - peak), leads)
    if soft_logprob is not None:
        tl.store(soft_logprob + rows, soft - mass * log_sum, leads)
        tl.store(soft_mass + rows, mass, leads)
    if log_sum_squares is not None:
        tl.store(log_sum_squares + rows, log1p(squares) - 2 * log_sum + (peak - peak), leads)
    if mean_logit is not None:
        tl.store(mean_logit + rows, peak * scale + soft, leads)
    if argmax is not None:
        tl.store(argmax + rows, tl.where(top == _NO_CLASS, 0, top), leads)
    if logprob_slope is not None:
        mean = tl.div_rn(moment, rest + 1)
        tl.store(logprob_slope + places, (y - peak) * scale - mean, exist)
        if logsumexp_slope is not None:
            tl.store(logsumexp_slope + rows, peak * scale + mean, leads)
        if soft_logprob_slope is not None:
            tl.store(soft_logprob_slope + rows, soft - mass * mean, leads)


@kernel
def normalize_pair(
    peaks: tl.tensor,
    rests: tl.tensor,
    teacher_peaks: tl.tensor,
    teacher_rests: tl.tensor,
    shards: tl.int32,
    stride: tl.int64,
    scales: tl.tensor,
    count: tl.int64,
    norms: tl.tensor,
) -> None:
    rows, exist = run_of_tokens(tl.program_id(0), count, _RUN)
    scale, sides = _scale(scales, rows, exist), (peaks, rests, teacher_peaks, teacher_rests)
    for side in tl.static_range(0, 4, 2):
        sums = (sides[side], sides[side + 1], None, None, None, None, None)
        peak, rest, _, _, _, _, _ = _merged(sums, shards, stride, rows, exist, scale)
        tl.store(norms + rows * 4 + side, peak, exist)
        tl.store(norms + rows * 4 + side + 1, log1p(rest), exist)


@kernel
def add_terms(
    terms: tl.tensor,
    shards: tl.int32,
    stride: tl.int64,
    norms: tl.tensor,
    beta: tl.float32,
    rest_of_beta: tl.float32,
    count: tl.int64,
    divergence: tl.tensor,
    comparison: tl.tensor,
) -> None:
    rows, exist = run_of_tokens(tl.program_id(0), count, _RUN)
    forward, reverse = tl.full([_RUN], 0, tl.float32), tl.full([_RUN], 0, tl.float32)
    for _ in range(shards):
        forward += _load(terms, rows * 2, exist)
        reverse += _load(terms, rows * 2 + 1, exist)
        terms += stride
    mixed = tl.where(rest_of_beta == 0, reverse, beta * forward + rest_of_beta * reverse)
    tl.store(divergence + rows, tl.where(beta == 0, forward, mixed), exist)
    for field in tl.static_range(4):
        tl.store(comparison + rows * 6 + field, _load(norms, rows * 4 + field, exist), exist)
    tl.store(comparison + rows * 6 + 4, forward, exist)
    tl.store(comparison + rows * 6 + 5, reverse, exist)


@triton.jit
def _merged(
    sums: tl.tuple,
    shards: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    exist: tl.tensor,
    scale: tl.tensor,
) -> tl.tuple:
    """The fields of `RowStats` but `picked`, over all shards."""
    peaks, rests, moments, soft_sums, soft_masses, square_sums, tops = sums
    zero = tl.full([_RUN], 0, tl.float32)
    peak, holder, places = zero + MINUS_INFINITY, zero.to(tl.int32), rows
    for shard in range(shards):
        own = _load(peaks, places, exist)
        peak, holder = tl.where(own > peak, own, peak), tl.where(own > peak, shard, holder)
        places += stride
    base = tl.where(peak == MINUS_INFINITY, 0.0, peak)  # as of an empty support
    rest, moment, soft, mass, squares = zero, zero, zero, zero, zero
    top, places = tl.full([_RUN], _NO_CLASS, tl.int64), rows
    for shard in range(shards):
        own, own_rest = _load(peaks, places, exist), _load(rests, places, exist)
        shift = tl.where(holder == shard, 0.0, (own - base) * scale)
        power = exp(shift)
        exps = (own_rest + 1) * power
        rest += tl.where(holder == shard, own_rest, exps)
        if moments is not None:
            moment += _load(moments, places, exist) * power + product(exps, shift)
        if soft_sums is not None:
            own_mass = _load(soft_masses, places, exist)
            centre = tl.where(own == MINUS_INFINITY, 0.0, own)
            soft += _load(soft_sums, places, exist) + own_mass * ((centre - base) * scale)
            mass += own_mass
        if square_sums is not None:
            own_squares = _load(square_sums, places, exist)
            squares += tl.where(holder == shard, own_squares, (own_squares + 1) * (power * power))
        if tops is not None:
            own_top = tl.load(tops + places, exist, 0).to(tl.int64)
            top = tl.where(own == peak, tl.minimum(top, own_top), top)
        places += stride
    return peak, rest, moment, soft, mass, squares, top


@triton.jit
def _load(values: tl.tensor, places: tl.tensor, exist: tl.tensor) -> tl.tensor:
    return tl.load(values + places, exist, 0.0).to(tl.float32)


@triton.jit
def _scale(scales: tl.tensor, rows: tl.tensor, exist: tl.tensor) -> tl.tensor:
    if scales is None:
        return tl.full([_RUN], 1, tl.float32)
    else:
        return _load(scales, rows, exist)
