"""Writing a shard's message and checking all: functions of the `TokenBackend`, and kernels."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from shardloss.kernels import token_contract
from shardloss.kernels.contract import class_count
from shardloss.kernels.token_contract import EmptyResults
from shardloss.kernels.triton_backend.launch import contiguous, kernel, launch
from shardloss.kernels.triton_backend.tiles import TOKENS, programs_for, run_of_tokens
from shardloss.kernels.triton_backend.tokens import store_record

_RECORD = tl.constexpr(token_contract.RECORD_SIZE)
_HEADER = tl.constexpr(token_contract.HEADER_SIZE)


def write_message(
    targets: Tensor,
    record: Tensor | None,
    start: int,
    columns: int,
    size: int,
    values: Sequence[Tensor],
    spare: int,
) -> Tensor:
    message = EmptyResults.write_message(targets, values, spare)
    # Triton would compile again for other sizes in a tuple, so they are given as multiples.
    unit = min((x.numel() for x in values if x.numel()), default=1)
    parts = (contiguous(*values), unit, tuple(x.numel() // unit for x in values))
    bounds = (start, class_count(start, columns, size), size)
    header = (*contiguous(record, targets), targets.numel(), sum(targets.shape), *bounds)
    launch(pack_message, programs_for(len(message), TOKENS), message, len(message), *header, *parts)
    return message


def read_headers(messages: Tensor, known: Tensor | None) -> Tensor:
    record, (shards, length) = EmptyResults.read_headers(messages, known), messages.shape
    arguments = (*contiguous(messages, known), length, shards, record)
    launch(check_headers, 1, *arguments, max(32, triton.next_power_of_2(shards)), one_warp=True)
    return record


@kernel
def pack_message(
    message: tl.tensor,
    length: tl.int64,
    record: tl.tensor,
    targets: tl.tensor,
    target_count: tl.int64,
    shape_sum: tl.int64,
    start: tl.int64,
    width: tl.int64,
    size: tl.int64,
    values: tl.tuple,
    unit: tl.int64,
    UNITS: tl.constexpr,
) -> None:
    """A program for each run of the message. The first also writes the header."""
    places, exist = run_of_tokens(tl.program_id(0), length, TOKENS)
    run, offsets = tl.full([TOKENS], 0, tl.float64), places - _HEADER
    for part in tl.static_range(len(values)):
        inside = (offsets >= 0) & (offsets < unit * UNITS[part])
        run = tl.where(inside, tl.load(values[part] + offsets, inside, 0).to(tl.float64), run)
        offsets -= unit * UNITS[part]
    tl.store(message + places, run, exist & (places >= _HEADER))
    if tl.program_id(0) == 0:
        sums = tl.full([TOKENS], 0, tl.int64)
        for step in range((target_count + (TOKENS - 1)) // TOKENS):
            others, among = run_of_tokens(step, target_count, TOKENS)
            sums += (others + 1) * (tl.load(targets + others, among, -1) + 1)
        slots = tl.arange(0, _RECORD)
        if record is None:
            tl.store(message + slots, tl.full([_RECORD], 0, tl.float64))
        else:
            tl.store(message + slots, tl.load(record + slots))
        fields = (start, width, size, tl.sum(sums) + shape_sum)
        for field in tl.static_range(_HEADER - _RECORD):
            tl.store(message + _RECORD + field, tl.cast(fields[field], tl.float64))


@kernel
def check_headers(
    messages: tl.tensor,
    known: tl.tensor,
    length: tl.int64,
    count: tl.int32,
    record: tl.tensor,
    SHARDS: tl.constexpr,
) -> None:
    """One program. `SHARDS` is a power of two, no less than their `count`."""
    shards = tl.arange(0, SHARDS)
    headers, exist = messages + shards.to(tl.int64) * length, shards < count
    sent = tl.load(headers, exist, 0.0)
    start, width = (
        tl.load(headers + _RECORD, exist, 0.0),
        tl.load(headers + _RECORD + 1, exist, 0.0),
    )
    size, checksum = tl.load(messages + _RECORD + 2), tl.load(messages + _RECORD + 3)
    sizes = tl.load(headers + _RECORD + 2, exist, size)
    checksums = tl.load(headers + _RECORD + 3, exist, checksum)
    before, other = tl.full([SHARDS], 0, tl.float64), messages + _RECORD
    for shard in range(count):
        earlier = (tl.load(other) < start) | ((tl.load(other) == start) & (shard < shards))
        before += tl.where(earlier, tl.load(other + 1), 0.0)
        other += length

    # From the last of `SHARD_FAULTS` to the first, since each replaces those before it.
    fault = (tl.full([], -1, tl.int32), size, size)
    fault = _first(fault, 3, checksums != checksum, checksums, checksum)
    fault = _first(fault, 2, sizes != tl.sum(width), tl.sum(width), size)
    misplaced = (width > 0) & (start != before)
    lowest = tl.min(tl.where(misplaced, start, 1e18))
    fault = _first(fault, 1, misplaced & (start == lowest), start, before)
    kind, seen, expected = _first(fault, 0, sizes != size, sizes, size)

    source = messages + tl.min(tl.where(sent == tl.max(sent), shards, SHARDS)).to(tl.int64) * length
    if known is not None:
        source = tl.where(tl.load(known) > 0, known, source)
    if tl.load(source) > 0:
        tl.store(record + tl.arange(0, _RECORD), tl.load(source + tl.arange(0, _RECORD)))
    else:
        store_record(record, kind >= 0, kind, seen, expected)


@triton.jit
def _first(
    fault: tl.tuple, KIND: tl.constexpr, bad: tl.tensor, seen: tl.tensor, expected: tl.tensor
) -> tl.tuple:
    """``kind, seen, expected`` of the first shard that is `bad`, or else `fault`."""
    shards = tl.arange(0, bad.shape[0])
    first = tl.min(tl.where(bad, shards, bad.shape[0]))
    found = first < bad.shape[0]
    return (
        tl.where(found, KIND, fault[0]),
        tl.where(found, tl.sum(tl.where(shards == first, seen, 0.0)), fault[1]),
        tl.where(found, tl.sum(tl.where(shards == first, expected, 0.0)), fault[2]),
    )
