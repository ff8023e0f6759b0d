"""The exchange of per-token values between class shards."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from shardloss.kernels import ops
from shardloss.kernels.contract import class_count
from shardloss.kernels.token_contract import HEADER_SIZE, Alike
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

    def exchange(
        self, values: Sequence[Tensor], faults: Faults, backend: str, capacity: int | None = None
    ) -> list[Tensor]:
        """Each of `values` from every shard, as ``[shards, ...]``, by one all-gather an axis.

        The shard's bounds, any fault and, once a call, what must be alike ride along, so checking
        them costs no message. Everything travels, and is returned, as float64, which holds a class
        index exactly. With a `capacity`, the message is padded to that many tokens.
        """
        spare = 0
        if capacity is not None:
            spare = sum((capacity - len(value)) * math.prod(value.shape[1:]) for value in values)
        header = (faults.record, self.start, self.columns, self.size, faults.alike)
        message, faults.alike = ops.write_message(list(values), spare, *header, backend), Alike()
        rows = collectives.all_gather(message, self.axes)
        faults.receive(ops.read_headers(rows, faults.hand_over(), backend))
        gathered, offset = [], HEADER_SIZE
        for value in values:
            count = math.prod(value.shape)
            gathered.append(rows.narrow(1, offset, count).reshape(rows.shape[0], *value.shape))
            offset = offset + count
        return gathered

    def total(self, local: Tensor, faults: Faults, backend: str) -> Tensor:
        """The sum of `local` over the shards. Its backward sends nothing."""
        if not self.axes:
            return local
        (shards,) = self.exchange([local.detach()], faults, backend)
        return collectives.as_sum_of(local, shards.sum(0))
