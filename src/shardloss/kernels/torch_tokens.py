"""The `TokenBackend` in plain torch. It serves the numba backend too: a CPU has no launches."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardloss._records import present
from shardloss.kernels.contract import class_count
from shardloss.kernels.merge import add_shards, merge_message, product
from shardloss.kernels.merge import normalize as normalize
from shardloss.kernels.statistics import RowStats, Softmax, StatGrads
from shardloss.kernels.token_contract import (
    HEADER_SIZE,
    ID_STEP,
    NO_TARGET,
    PLACE_STEP,
    RECORD_SIZE,
    ROUNDING,
    Consistency,
    Header,
    ValidTargets,
    target_count,
)


def note(
    record: Tensor | None, kind: int, bad: Tensor, seen: Tensor, expected: Tensor | None, limit: int
) -> Tensor:
    """`record` if it holds a fault, and otherwise one for the first place where `bad` is set.

    Without an `expected` tensor, the record holds `limit`.
    """
    if not bad.is_cpu:  # the assert on the device can show no values
        found = torch.nn.functional.pad(bad.any().view(1).double(), (0, RECORD_SIZE - 1))
        return found if record is None else found + record
    if record is not None and record[0]:
        return record.clone()
    if not bad.any():
        return torch.zeros(RECORD_SIZE, dtype=torch.float64, device="cpu")
    values = [limit if x is None else float(x.expand_as(bad)[bad][0]) for x in (seen, expected)]
    return torch.tensor([1, kind, *values], dtype=torch.float64, device="cpu")


def validate_targets(
    indices: Tensor,
    allowed: Tensor | None,
    ignore_index: int | None,
    size: int,
    kind: int,
    dtype: torch.dtype,
) -> ValidTargets:
    if ignore_index is None:
        used = torch.ones_like(indices, dtype=torch.bool)
    else:
        used = indices != ignore_index
    used = used if allowed is None else used.logical_and_(allowed)
    inside = indices.clamp(0, size - 1)
    record = note(None, kind, used & (inside != indices), indices, None, size)
    return ValidTargets(torch.where(used, inside, NO_TARGET), used, used.to(dtype), record)


def write_message(values: Sequence[Tensor], spare: int, header: Header) -> Tensor:
    compared = Consistency() if header.consistency is None else header.consistency
    bounds = [header.start, class_count(header.start, header.columns, header.size), header.size]
    numbers = [*bounds, *[0 if isinstance(x, Tensor) else x for x in compared]]
    if values[0].is_cpu:
        head = values[0].new_tensor([0] * RECORD_SIZE + numbers, dtype=torch.float64)
    else:  # a copy from the host would wait for the device
        head = values[0].new_zeros(HEADER_SIZE, dtype=torch.float64)
        for slot, number in enumerate(numbers, RECORD_SIZE):
            if number:
                head[slot].fill_(number)
    if header.record is not None:
        head[:RECORD_SIZE] = header.record
    for slot, x in enumerate(compared):
        if isinstance(x, Tensor):
            head[RECORD_SIZE + len(bounds) + slot].fill_(_digest(x) if slot else checksum(x))
    return torch.cat([head, *(x.flatten().double() for x in values), head.new_zeros(spare)])


def _scrambled(like: Tensor, ids: Tensor | None) -> Tensor:
    x = torch.arange(1, like.numel() + 1, device=like.device).mul_(PLACE_STEP)
    x = x if ids is None else x.add_(ids.flatten(), alpha=ID_STEP)
    return (x >> 29).bitwise_xor_(x).mul_(x)


def checksum(targets: Tensor) -> Tensor:
    """As `Consistency` describes it."""
    return (_scrambled(targets, targets).sum() >> 11) + target_count(targets)


def _digest(tensor: Tensor) -> Tensor:
    values, root = tensor.flatten().double(), max(1, tensor.numel()) ** 0.5
    size = values.norm() / root
    spread = (values - size).mul_(_scrambled(values, None)).sum()
    return torch.add(size, spread / (2.0**66 * root))


def read_headers(messages: Tensor, known: Tensor | None) -> Tensor:
    records = messages[:, :RECORD_SIZE]
    record = records.index_select(0, records[:, 0].argmax(0, keepdim=True)).squeeze(0)
    record = record if known is None else torch.where(known[0] > 0, known, record)
    start, width, size = messages[:, RECORD_SIZE : RECORD_SIZE + 3].unbind(1)
    start, order = start.sort(stable=True)
    width = width.index_select(0, order)
    end = width.cumsum(0)
    before = end - width
    checks = (
        (size != size[0], size, size[0]),
        ((width > 0) & (start != before), start, before),
        (end[-1] != size[0], end[-1], size[0]),
    )
    for kind, check in enumerate(checks):
        record = note(record, kind, *check, 0)
    compared = messages[:, RECORD_SIZE + 3 : HEADER_SIZE]
    same = compared.isclose(compared[0], ROUNDING, 0, equal_nan=True)
    same[:, 0] = compared[:, 0] == compared[0, 0]
    differs = ~same.all(0)
    first = differs.tolist().index(True) if differs.is_cpu and differs.any() else 0
    return note(record, len(checks) + first, differs, differs, None, 0)


def pair_norms(
    student: RowStats, teacher: RowStats, stacked: bool, scale: Tensor | None, dtype: torch.dtype
) -> Tensor:
    sides = [merge_message(sums, scale, dtype) if stacked else sums for sums in (student, teacher)]
    return torch.stack([x for sums in sides for x in (sums.peak, sums.rest.log1p())], -1)


def compare(norms: Tensor, terms: Tensor, stacked: bool, beta: float) -> tuple[Tensor, Tensor]:
    terms = add_shards(terms.to(norms.dtype)) if stacked else terms
    forward, reverse = terms.unbind(-1)
    mixed = beta * forward + (1 - beta) * reverse if 0 < beta < 1 else reverse if beta else forward
    return mixed.clone(), torch.cat([norms, terms], -1)


def softmax_factors(softmax: Softmax, grads: StatGrads) -> tuple[Tensor, Tensor | None]:
    stats, state = softmax
    a = (
        torch.zeros_like(present(state.peak))
        if grads.logsumexp is None
        else grads.logsumexp.clone()
    )
    if grads.squared_logsumexp is not None:
        a.add_(product(grads.squared_logsumexp, present(stats.logsumexp)), alpha=2)
    if grads.entropy is not None:
        a -= product(grads.entropy, present(stats.entropy))
    if grads.soft_logprob is not None:
        a -= product(grads.soft_logprob, present(state.soft_mass))
    return a, None if grads.entropy is None else -grads.entropy


def weighted_sum(
    values: Tensor, weights: Tensor | None, factor: float, shares: Tensor | None
) -> tuple[Tensor, Tensor]:
    slopes = torch.full_like(values, factor) if weights is None else weights * factor
    total = (values * slopes).sum()
    if shares is None:
        return total, slopes
    count = shares.sum()
    return total.div_(count), slopes.div_(count).masked_fill_(count.logical_not(), 0)
