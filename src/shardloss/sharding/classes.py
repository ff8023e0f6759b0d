"""The exchange of per-token values between class shards."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._ops import define
from shardloss.sharding import collectives
from shardloss.sharding.collectives import Axes
from shardloss.sharding.faults import RECORD_SIZE, Faults, note

_HEADER_SIZE = RECORD_SIZE + 4


class ClassShard(NamedTuple):
    """This rank's part of the class dimension."""

    start: int
    columns: int  # padding included
    size: int
    axes: Axes

    @property
    def width(self) -> int:
        return max(0, min(self.columns, self.size - self.start))

    def exchange(
        self, values: Sequence[Tensor], targets: Tensor, faults: Faults, capacity: int | None = None
    ) -> list[Tensor]:
        """Each of `values` from every shard, as ``[shards, ...]``, by one all-gather an axis.

        The shard's bounds, a checksum of `targets` and any fault ride along, so checking them
        costs no message. Everything travels as float64, which holds a class index exactly. With a
        `capacity`, the message is padded to that many tokens.
        """
        record = faults.to_send(targets.device)
        header = _header(record, targets, self.start, self.columns, self.size)
        message = torch.cat([header, *(value.flatten().double() for value in values)])
        if capacity is not None:
            spare = sum((capacity - len(value)) * math.prod(value.shape[1:]) for value in values)
            message = torch.nn.functional.pad(message, (0, spare))
        rows = collectives.all_gather(message, self.axes)
        faults.receive(_read_headers(rows.narrow(1, 0, _HEADER_SIZE)))
        gathered, offset = [], _HEADER_SIZE
        for value in values:
            count = math.prod(value.shape)
            part = rows.narrow(1, offset, count).reshape(rows.shape[0], *value.shape)
            gathered.append(part.to(value.dtype))
            offset = offset + count
        return gathered

    def total(self, local: Tensor, targets: Tensor, faults: Faults) -> Tensor:
        """The sum of `local` over the shards. Its backward sends nothing."""
        if not self.axes:
            return local
        (shards,) = self.exchange([local.detach()], targets, faults)
        return collectives.as_sum_of(local, shards.sum(0))


def _write_header(record: Tensor, targets: Tensor, start: int, columns: int, size: int) -> Tensor:
    header = record.new_empty(_HEADER_SIZE)
    header[:RECORD_SIZE] = record
    width = ClassShard(start, columns, size, ()).width
    for slot, value in enumerate((start, width, size), RECORD_SIZE):
        header[slot].fill_(value)  # a copy from the host would wait for the device
    positions = torch.arange(1, targets.numel() + 1, device=targets.device)
    header[-1] = torch.addcmul(positions, positions, targets.flatten()).sum() + sum(targets.shape)
    return header


def _first_fault(headers: Tensor) -> Tensor:
    records = headers[:, :RECORD_SIZE]
    record = records.index_select(0, records[:, 0].argmax(0, keepdim=True)).squeeze(0)
    start, width, size, checksum = headers[:, RECORD_SIZE:].unbind(1)
    record = note(record, "size", size != size[0], size, size[0], 0)
    start, order = start.sort(stable=True)
    width = width.index_select(0, order)
    end = width.cumsum(0)
    record = note(record, "tiling", (width > 0) & (start != end - width), start, end - width, 0)
    record = note(record, "coverage", end[-1] != size[0], end[-1], size[0], 0)
    return note(record, "batch", checksum != checksum[0], checksum, checksum[0], 0)


_header = define("shard_header", _write_header, lambda record, *_: record.new_empty(_HEADER_SIZE))
_read_headers = define("read_shard_headers", _first_fault, lambda rows: rows.new_empty(RECORD_SIZE))
