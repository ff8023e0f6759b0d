"""Writing a shard's message and checking all: functions of the `TokenBackend`, and kernels."""

from collections.abc import Iterable, Sequence

import triton
import triton.language as tl
from torch import Tensor

from shardloss.kernels import empty, token_contract
from shardloss.kernels.contract import class_count
from shardloss.kernels.token_contract import Consistency, Header
from shardloss.kernels.triton_backend.launch import contiguous, kernel, launch
from shardloss.kernels.triton_backend.tiles import TOKENS, programs_for, run_of_tokens
from shardloss.kernels.triton_backend.tokens import store_record

_RECORD = tl.constexpr(token_contract.RECORD_SIZE)
_HEADER = tl.constexpr(token_contract.HEADER_SIZE)
_COMPARED = tl.constexpr(len(Consistency._fields))
_SLOTS = tl.constexpr(triton.next_power_of_2(token_contract.HEADER_SIZE))
_ROUNDING = tl.constexpr(token_contract.ROUNDING)
_PLACE_STEP = tl.constexpr(token_contract.PLACE_STEP)
_ID_STEP = tl.constexpr(token_contract.ID_STEP)


def write_message(values: Sequence[Tensor], spare: int, header: Header) -> Tensor:
    message = empty.write_message(values, spare, header)
    compared = Consistency() if header.consistency is None else header.consistency
    tensors = {  # by slot; a scalar on the host goes as a number
        slot: x.contiguous()
        for slot, x in enumerate(compared)
        if isinstance(x, Tensor) and x.device == message.device
    }
    launch(
        pack_message,
        programs_for(len(message), TOKENS),
        message=message,
        length=len(message),
        values=tuple(x.contiguous() for x in values),
        value_lengths=_odd_lengths(values),
        record=contiguous(header.record),
        start=header.start,
        width=class_count(header.start, header.columns, header.size),
        size=header.size,
        numbers=tuple(0.0 if slot in tensors else float(x) for slot, x in enumerate(compared)),
        tensors=tuple(tensors.values()) or None,
        tensor_lengths=_odd_lengths(tensors.values()) or None,
        target_count=token_contract.target_count(tensors[0]) if tensors else 0,
        SLOTS=tuple(tensors) or None,
    )
    return message


def _odd_lengths(tensors: Iterable[Tensor]) -> tuple[int, ...]:
    """In a tuple, Triton would compile again for a 1 or a multiple of 16. `_length` undoes this."""
    return tuple(2 * x.numel() + 3 for x in tensors)


def read_headers(messages: Tensor, known: Tensor | None) -> Tensor:
    record, (shards, length) = empty.read_headers(messages, known), messages.shape
    launch(
        check_headers,
        1,
        messages=messages.contiguous(),
        known=contiguous(known),
        length=length,
        count=shards,
        record=record,
        SHARDS=max(32, triton.next_power_of_2(shards)),
        one_warp=True,
    )
    return record


@kernel
def pack_message(
    message: tl.tensor,
    length: tl.int64,
    values: tl.tuple,
    value_lengths: tl.tuple,
    record: tl.tensor,
    start: tl.int64,
    width: tl.int64,
    size: tl.int64,
    numbers: tl.tuple,
    tensors: tl.tuple,
    tensor_lengths: tl.tuple,
    target_count: tl.int64,
    SLOTS: tl.constexpr,
) -> None:
    """A program for each run of the message. The first also writes the header."""
    places, exist = run_of_tokens(tl.program_id(0), length, TOKENS)
    run, offsets = tl.full([TOKENS], 0, tl.float64), places - _HEADER
    for part in tl.static_range(len(values)):
        inside = (offsets >= 0) & (offsets < _length(value_lengths[part]))
        run = tl.where(inside, tl.load(values[part] + offsets, inside, 0).to(tl.float64), run)
        offsets -= _length(value_lengths[part])
    tl.store(message + places, run, exist & (places >= _HEADER))
    if tl.program_id(0) == 0:
        slots = tl.arange(0, _SLOTS)
        header = tl.full([_SLOTS], 0, tl.float64)
        if record is not None:
            header = tl.load(record + slots, slots < _RECORD, 0.0)
        bounds = (start, width, size)
        for i in tl.static_range(3):
            header = tl.where(slots == _RECORD + i, tl.cast(bounds[i], tl.float64), header)
        for i in tl.static_range(_COMPARED):
            header = tl.where(slots == _RECORD + 3 + i, numbers[i], header)
        if tensors is not None:
            for i in tl.static_range(len(tensors)):
                count = _length(tensor_lengths[i])
                if i == 0:
                    number = (_checksum(tensors[i], count) + target_count).to(tl.float64)
                else:
                    number = _digest(tensors[i], count)
                header = tl.where(slots == _RECORD + 3 + SLOTS[i], number, header)
        tl.store(message + slots, header, slots < _HEADER)


@triton.jit
def _length(odd: tl.tensor) -> tl.tensor:
    return tl.cast(odd // 2 - 1, tl.int64)


@triton.jit
def _scrambled(places: tl.tensor, ids: tl.tensor) -> tl.tensor:
    x = (places + 1) * _PLACE_STEP + ids * _ID_STEP
    return ((x >> 29) ^ x) * x


@triton.jit
def _checksum(targets: tl.tensor, count: tl.tensor) -> tl.tensor:
    sums = tl.full([TOKENS], 0, tl.int64)
    for step in range((count + (TOKENS - 1)) // TOKENS):
        places, exist = run_of_tokens(step, count, TOKENS)
        sums += tl.where(exist, _scrambled(places, tl.load(targets + places, exist, 0)), 0)
    return tl.sum(sums) >> 11


@triton.jit
def _digest(tensor: tl.tensor, count: tl.tensor) -> tl.tensor:
    squares = tl.full([TOKENS], 0, tl.float64)
    products, factors = squares, squares
    for step in range((count + (TOKENS - 1)) // TOKENS):
        places, exist = run_of_tokens(step, count, TOKENS)
        values = tl.load(tensor + places, exist, 0).to(tl.float64)
        factor = tl.where(exist, _scrambled(places, 0 * places), 0).to(tl.float64)
        squares += values * values
        products += factor * values
        factors += factor
    root = tl.sqrt(tl.maximum(count, 1).to(tl.float64))
    size = tl.sqrt(tl.sum(squares)) / root
    return size + (tl.sum(products) - size * tl.sum(factors)) / (2.0**66 * root)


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
    size = tl.load(messages + _RECORD + 2)
    sizes = tl.load(headers + _RECORD + 2, exist, size)
    before, other = tl.full([SHARDS], 0, tl.float64), messages + _RECORD
    for shard in range(count):
        earlier = (tl.load(other) < start) | ((tl.load(other) == start) & (shard < shards))
        before += tl.where(earlier, tl.load(other + 1), 0.0)
        other += length

    # From the last of `SHARD_FAULTS` to the first, since each replaces those before it.
    differs = _first_difference(messages + _RECORD + 3, length, count)
    fault = (
        tl.where(differs < _COMPARED, 3 + differs, -1),
        tl.full([], 1, tl.float64),
        size - size,
    )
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
def _first_difference(compared: tl.tensor, length: tl.tensor, count: tl.tensor) -> tl.tensor:
    """The first field of `Consistency` in which the shards differ, or else their number."""
    slots = tl.arange(0, _SLOTS)
    first = tl.load(compared + slots, slots < _COMPARED, 0.0)
    allowed = tl.where(slots == 0, 0.0, tl.abs(first) * _ROUNDING)
    found = tl.full([_SLOTS], _COMPARED, tl.int32)
    for _ in range(1, count):
        compared += length
        own = tl.load(compared + slots, slots < _COMPARED, 0.0)
        differs = (tl.abs(own - first) > allowed) | ((own != own) != (first != first))
        found = tl.where(differs, slots, found)
    return tl.min(found)


@triton.jit
def _first(
    fault: tl.tuple, KIND: tl.constexpr, bad: tl.tensor, seen: tl.tensor, expected: tl.tensor
) -> tl.tuple:
    """``kind, seen, expected`` of the first shard that is `bad`, or else `fault`."""
    shards = tl.arange(0, bad.shape[0])
    first = tl.min(tl.where(bad, shards, bad.shape[0]))
    found = first < bad.shape[0]
    old_kind, old_seen, old_expected = fault
    return (
        tl.where(found, KIND, old_kind),
        tl.where(found, tl.sum(tl.where(shards == first, seen, 0.0)), old_seen),
        tl.where(found, tl.sum(tl.where(shards == first, expected, 0.0)), old_expected),
    )
