"""Targets, their coefficients and the loss's sum: functions of the `TokenBackend`, and kernels.

What concerns all tokens is left to one program, which needs no zeroed memory and no atomics. But a
batch of images has millions, so there `_PARTS` programs first sum them up, in one more launch.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from shardloss.kernels import empty, token_contract
from shardloss.kernels.statistics import Softmax, StatGrads
from shardloss.kernels.token_contract import ValidTargets
from shardloss.kernels.triton_backend.elementary import product
from shardloss.kernels.triton_backend.launch import contiguous, kernel, launch
from shardloss.kernels.triton_backend.tiles import TOKENS, programs_for, run_of_tokens

_NO_TARGET = tl.constexpr(token_contract.NO_TARGET)
_MOST_FOR_ONE_PROGRAM = 2**17  # tokens
_PARTS = tl.constexpr(1024)


def validate_targets(
    indices: Tensor,
    allowed: Tensor | None,
    ignore_index: int | None,
    size: int,
    kind: int,
    dtype: torch.dtype,
) -> ValidTargets:
    out = empty.validate_targets(indices, allowed, ignore_index, size, kind, dtype)
    count, firsts = indices.numel(), None
    launch_on_indices = functools.partial(
        launch,
        indices=indices.contiguous(),
        allowed=contiguous(allowed),
        ignore_index=ignore_index,
        count=count,
        size=size,
    )
    if count > _MOST_FOR_ONE_PROGRAM:
        firsts = out.targets.new_empty(_PARTS.value)
        launch_on_indices(find_faults, _PARTS.value, firsts=firsts)
    launch_on_indices(
        check_targets,
        max(1, programs_for(count, TOKENS)),
        firsts=firsts,
        kind=kind,
        targets=out.targets,
        used=out.used,
        ones=out.ones,
        record=out.record,
    )
    return out


def softmax_factors(softmax: Softmax, grads: StatGrads) -> tuple[Tensor, Tensor | None]:
    a, b = empty.softmax_factors(softmax, grads)
    launch(
        write_factors,
        programs_for(a.numel(), TOKENS),
        a=a,
        b=b,
        count=a.numel(),
        for_logsumexp=contiguous(grads.logsumexp),
        for_squared_logsumexp=contiguous(grads.squared_logsumexp),
        for_entropy=contiguous(grads.entropy),
        for_soft_logprob=contiguous(grads.soft_logprob),
        logsumexp=contiguous(softmax.stats.logsumexp),
        entropy=contiguous(softmax.stats.entropy),
        soft_mass=contiguous(softmax.state.soft_mass),
    )
    return a, b


def weighted_sum(
    values: Tensor, weights: Tensor | None, factor: float, shares: Tensor | None
) -> tuple[Tensor, Tensor]:
    result, slopes = empty.weighted_sum(values, weights, factor, shares)
    count, parts = values.numel(), None
    launch_on_losses = functools.partial(
        launch,
        values=values.contiguous(),
        weights=contiguous(weights),
        shares=contiguous(shares),
        count=count,
    )
    if count > _MOST_FOR_ONE_PROGRAM:
        parts = values.new_empty(2 * _PARTS.value, dtype=torch.float64)
        launch_on_losses(add_parts, _PARTS.value, parts=parts)
    launch_on_losses(
        add_losses,
        1 if parts is None else _PARTS.value,
        parts=parts,
        factor=float(factor),
        result=result,
        slopes=slopes,
    )
    return result, slopes


@kernel
def find_faults(
    indices: tl.tensor,
    allowed: tl.tensor,
    ignore_index: tl.tensor,
    count: tl.int64,
    size: tl.int64,
    firsts: tl.tensor,
) -> None:
    part = tl.program_id(0)
    tl.store(firsts + part, _first_fault(indices, allowed, ignore_index, count, size, part, _PARTS))


@kernel
def check_targets(
    indices: tl.tensor,
    allowed: tl.tensor,
    ignore_index: tl.tensor,
    count: tl.int64,
    size: tl.int64,
    firsts: tl.tensor,
    kind: tl.int32,
    targets: tl.tensor,
    used: tl.tensor,
    ones: tl.tensor,
    record: tl.tensor,
) -> None:
    """A program for each run of indices. The first also looks through all for a fault."""
    places, exist = run_of_tokens(tl.program_id(0), count, TOKENS)
    index, use = _load_indices(indices, allowed, ignore_index, places, exist)
    inside = tl.minimum(tl.maximum(index, 0), size - 1)
    tl.store(targets + places, tl.where(use, inside, _NO_TARGET), exist)
    tl.store(used + places, use, exist)
    tl.store(ones + places, tl.where(use, 1.0, 0.0), exist)
    if tl.program_id(0) == 0:
        if firsts is None:
            first = _first_fault(indices, allowed, ignore_index, count, size, 0, 1)
        else:
            first = tl.min(tl.load(firsts + tl.arange(0, _PARTS)))
        found = first < count
        store_record(record, found, kind, tl.load(indices + first, found, 0), size)


@triton.jit
def _first_fault(
    indices: tl.tensor,
    allowed: tl.tensor,
    ignore_index: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    part: tl.tensor,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """The first place in this part with an index out of range, or else `count`."""
    firsts = tl.full([TOKENS], 0, tl.int64) + count
    for step in range(part, (count + (TOKENS - 1)) // TOKENS, PARTS):
        places, exist = run_of_tokens(step, count, TOKENS)
        index, use = _load_indices(indices, allowed, ignore_index, places, exist)
        bad = use & ((index < 0) | (index >= size))
        firsts = tl.where(bad, tl.minimum(firsts, places), firsts)
    return tl.min(firsts)


@triton.jit
def _load_indices(
    indices: tl.tensor,
    allowed: tl.tensor,
    ignore_index: tl.tensor,
    places: tl.tensor,
    exist: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    index, use = tl.load(indices + places, exist, 0), exist
    if ignore_index is not None:
        use = use & (index != ignore_index)
    if allowed is not None:
        use = use & (tl.load(allowed + places, exist, 0) != 0)
    return index, use


@triton.jit
def store_record(
    record: tl.tensor, found: tl.tensor, kind: tl.tensor, seen: tl.tensor, expected: tl.tensor
) -> None:
    fields = (1, kind, seen, expected)
    for field in tl.static_range(4):
        tl.store(record + field, tl.where(found, fields[field], 0).to(tl.float64))


@kernel
def write_factors(
    a: tl.tensor,
    b: tl.tensor,
    count: tl.int64,
    for_logsumexp: tl.tensor,
    for_squared_logsumexp: tl.tensor,
    for_entropy: tl.tensor,
    for_soft_logprob: tl.tensor,
    logsumexp: tl.tensor,
    entropy: tl.tensor,
    soft_mass: tl.tensor,
) -> None:
    """A program for each run of tokens."""
    places, exist = run_of_tokens(tl.program_id(0), count, TOKENS)
    total = tl.full([TOKENS], 0, tl.float32)
    if for_logsumexp is not None:
        total = tl.load(for_logsumexp + places, exist, 0.0)
    if for_squared_logsumexp is not None:
        total += 2 * _term(for_squared_logsumexp, logsumexp, places, exist)
    if for_entropy is not None:
        total -= _term(for_entropy, entropy, places, exist)
        tl.store(b + places, -tl.load(for_entropy + places, exist, 0.0), exist)
    if for_soft_logprob is not None:
        total -= _term(for_soft_logprob, soft_mass, places, exist)
    tl.store(a + places, total, exist)


@triton.jit
def _term(grad: tl.tensor, value: tl.tensor, places: tl.tensor, exist: tl.tensor) -> tl.tensor:
    return product(tl.load(grad + places, exist, 0.0), tl.load(value + places, exist, 0.0))


@kernel
def add_parts(
    values: tl.tensor, weights: tl.tensor, shares: tl.tensor, count: tl.int64, parts: tl.tensor
) -> None:
    part = tl.program_id(0)
    totals, counts = _sums(values, weights, shares, count, part, _PARTS)
    tl.store(parts + part, tl.sum(totals))
    tl.store(parts + _PARTS + part, tl.sum(counts))


@kernel
def add_losses(
    values: tl.tensor,
    weights: tl.tensor,
    shares: tl.tensor,
    count: tl.int64,
    parts: tl.tensor,
    factor: tl.float32,
    result: tl.tensor,
    slopes: tl.tensor,
) -> None:
    """Every program finds the same sums, and then writes its part of the slopes."""
    if parts is None:
        totals, counts = _sums(values, weights, shares, count, 0, 1)
    else:
        parts += tl.arange(0, _PARTS)
        totals, counts = tl.load(parts), tl.load(parts + _PARTS)
    total, slope = tl.sum(totals) * factor, factor
    if shares is not None:
        divisor = tl.sum(counts)
        total, slope = total / divisor, tl.where(divisor == 0, 0.0, factor / divisor).to(tl.float32)
    if tl.program_id(0) == 0:
        tl.store(result, total.to(tl.float32))
    for step in range(tl.program_id(0), (count + (TOKENS - 1)) // TOKENS, tl.num_programs(0)):
        places, exist = run_of_tokens(step, count, TOKENS)
        tl.store(slopes + places, _weights(weights, places, exist) * slope, exist)


@triton.jit
def _sums(
    values: tl.tensor,
    weights: tl.tensor,
    shares: tl.tensor,
    count: tl.tensor,
    part: tl.tensor,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's, of this part's losses and shares. In float64, since it may take many."""
    totals, counts = tl.full([TOKENS], 0, tl.float64), tl.full([TOKENS], 0, tl.float64)
    for step in range(part, (count + (TOKENS - 1)) // TOKENS, PARTS):
        places, exist = run_of_tokens(step, count, TOKENS)
        terms = tl.load(values + places, exist, 0.0) * _weights(weights, places, exist)
        totals += terms.to(tl.float64)
        if shares is not None:
            counts += tl.load(shares + places, exist, 0.0).to(tl.float64)
    return totals, counts


@triton.jit
def _weights(weights: tl.tensor, places: tl.tensor, exist: tl.tensor) -> tl.tensor:
    if weights is None:
        return tl.full([TOKENS], 1, tl.float32)
    else:
        return tl.load(weights + places, exist, 0.0)
