"""The exchange of per-token values between class shards."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._ops import define
from shardloss.kernels.columns import class_columns
from shardloss.sharding import collectives
from shardloss.sharding.collectives import Axis
from shardloss.sharding.faults import RECORD_SIZE, Faults, note

_HEADER_SIZE = RECORD_SIZE + 4


class ClassShard(NamedTuple):
    """This rank's part of the class dimension."""

    start: int
    columns: int  # padding included
    size: int
    axes: tuple[Axis, ...]
    faults: Faults
    capacity: int | None = None  # if set, messages are padded to this many tokens

    @property
    def width(self) -> int:
        return class_columns(self.start, self.columns, self.size)

    def exchange(self, values: Sequence[Tensor], targets: Tensor) -> list[Tensor]:
        """Each of `values` from every shard, as ``[shards, ...]``, by one all-gather an axis.

        The shard's bounds, a checksum of `targets` and any fault ride along, so checking them
        costs no message. Everything travels as float64, which holds a class index exactly.
        """
        on_host = self.faults.record is None and _torch_private.is_on_host(targets)
        if on_host:  # the same header, in a fraction of the ops
            checksum = _checksum(targets).item() + sum(targets.shape)
            fields = [*[0] * RECORD_SIZE, self.start, self.width, self.size, checksum]
            header = torch.tensor(fields, dtype=torch.float64)
        else:
            header = _header(self.faults.to_send(targets.device), targets, *self[:3])
        message = torch.cat([header, *(value.flatten().double() for value in values)])
        if self.capacity is not None:
            spare = sum(
                (self.capacity - len(value)) * math.prod(value.shape[1:]) for value in values
            )
            message = torch.nn.functional.pad(message, (0, spare))
        rows = collectives.all_gather(message, self.axes)
        headers = rows.narrow(1, 0, _HEADER_SIZE)
        if not (on_host and _are_sound(headers.tolist())):
            self.faults.hear(_read_headers(headers))
        gathered, offset = [], _HEADER_SIZE
        for value in values:
            count = math.prod(value.shape)
            part = rows.narrow(1, offset, count).reshape(rows.shape[0], *value.shape)
            gathered.append(part.to(value.dtype))
            offset = offset + count
        return gathered


def _write_header(record: Tensor, targets: Tensor, start: int, columns: int, size: int) -> Tensor:
    header = record.new_empty(_HEADER_SIZE)
    header[:RECORD_SIZE] = record
    width = class_columns(start, columns, size)
    for slot, value in enumerate((start, width, size), RECORD_SIZE):
        header[slot].fill_(value)  # a copy from the host would wait for the device
    header[-1] = _checksum(targets) + sum(targets.shape)
    return header


def _checksum(targets: Tensor) -> Tensor:
    positions = torch.arange(1, targets.numel() + 1, device=targets.device)
    return torch.addcmul(positions, positions, targets.flatten()).sum()


def _are_sound(headers: list[list[float]]) -> bool:
    """True only if `_first_fault` would find nothing."""
    end = 0.0
    for fault, *_, start, width, size, checksum in headers:
        if fault or (width and start != end) or [size, checksum] != headers[0][-2:]:
            return False
        end += width
    return end == size


def _first_fault(headers: Tensor) -> Tensor:
    records = headers[:, :RECORD_SIZE]
    record = records.index_select(0, records[:, 0].argmax(0, keepdim=True)).squeeze(0)
    start, width, size, checksum = headers[:, RECORD_SIZE:].unbind(1)
    record = note(record, "size", size != size[0], size, size[0])
    start, order = start.sort(stable=True)
    width = width.index_select(0, order)
    end = width.cumsum(0)
    record = note(record, "tiling", (width > 0) & (start != end - width), start, end - width)
    record = note(record, "coverage", end[-1] != size[0], end[-1], size[0])
    return note(record, "batch", checksum != checksum[0], checksum, checksum[0])


_header = define(
    "shard_header(Tensor record, Tensor targets, SymInt start, SymInt columns, SymInt size)"
    " -> Tensor",
    _write_header,
    lambda record, *_: record.new_empty(_HEADER_SIZE),
)
_read_headers = define(
    "read_shard_headers(Tensor headers) -> Tensor",
    _first_fault,
    lambda headers: headers.new_empty(RECORD_SIZE),
)
