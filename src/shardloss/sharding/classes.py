"""The exchange of per-token values between class shards."""

import math
from typing import NamedTuple

from torch import Tensor

from shardloss._records import Record, map_tensors, tensors_in, with_tensors
from shardloss.kernels import ops
from shardloss.kernels.contract import class_count
from shardloss.kernels.token_contract import HEADER_SIZE, Header
from shardloss.sharding import collectives
from shardloss.sharding.collectives import Axes
from shardloss.sharding.faults import Faults


class ClassShard(NamedTuple):
    """This rank's part of the class dimension."""

    start: int
    columns: int  # padding included
    size: int
    axes: Axes

    @property
    def width(self) -> int:
        return class_count(self.start, self.columns, self.size)

    def total(self, local: Tensor, faults: Faults, backend: str) -> Tensor:
        """The sum of `local` over the shards. Its backward sends nothing."""
        if not self.axes:
            return local
        (shards,) = Exchange(self, faults, backend).gather((local.detach(),))
        return collectives.as_sum_of(local, shards.sum(0))


class Chunks(NamedTuple):
    """How a pass over a layer cuts its tokens."""

    tokens: int
    capacity: int  # of a chunk
    sends_more: bool  # than one message


class Exchange:
    """The messages of one pass over the logits, each by one all-gather an axis.

    The shard's bounds, any fault and, once a call, what must be consistent ride along, so checking
    them costs no message. A rank is heard only if its message has the others' length. So the first
    has room for all tokens, however a rank means to cut them.
    """

    def __init__(
        self, classes: ClassShard, faults: Faults, backend: str, chunks: Chunks | None = None
    ) -> None:
        self._classes, self._faults, self._backend, self._chunks = classes, faults, backend, chunks
        self._first = True
        self.stacks = bool(classes.axes)  # whether `gather` gives ``[shards, ...]``

    def gather(self, record: Record, *, room: int = 0, has_news: bool = True) -> Record:
        """Each tensor of `record` from every shard, as float64, which holds a class index exactly.

        A first message has `room` for so many more values a token. One that directly follows
        another `has_news` of no fault.
        """
        classes, faults, first = self._classes, self._faults, self._first
        if not self.stacks:
            return record
        if faults.all_shards_know():  # they may disagree on what to send next
            return map_tensors(record, lambda x: x.double().unsqueeze(0))
        values, self._first = tensors_in(record), False
        header = Header(
            faults.record, classes.start, classes.columns, classes.size, faults.take_consistency()
        )
        spare = self._spare(values, first, room)
        message = ops.write_message(self._backend, tuple(values), spare, header)
        rows = collectives.all_gather(message, classes.axes)
        if has_news:
            faults.hear(ops.read_headers(self._backend, rows, faults.record))
        if first and self._chunks is not None and self._chunks.sends_more:
            faults.stop_on_device()
        gathered, offset = [], HEADER_SIZE
        for value in values:
            count = math.prod(value.shape)
            gathered.append(rows.narrow(1, offset, count).reshape(rows.shape[0], *value.shape))
            offset = offset + count
        return with_tensors(record, gathered)

    def _spare(self, values: list[Tensor], first: bool, room: int) -> int:
        """The first of the `values` has one for each token."""
        if self._chunks is None:
            return room * math.prod(values[0].shape)
        tokens = self._chunks.tokens if first else self._chunks.capacity
        padding = sum((tokens - len(x)) * math.prod(x.shape[1:]) for x in values)
        return padding + (room * tokens if first else 0)
