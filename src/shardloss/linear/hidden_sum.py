"""Sums the hidden gradient over the class shards, beside the matmuls that follow."""

from torch import Tensor

from shardloss.linear.layer import Linear
from shardloss.linear.plan import ALL_ROWS, Job, Sizes, Tiling
from shardloss.linear.schedule import Chunk, Schedule
from shardloss.sharding import collectives
from shardloss.sharding.faults import Faults

_ALL = slice(None)


class HiddenSum:
    """One sum for each run of tokens. Between skipped tokens there are no runs, and so just one."""

    def __init__(self, job: Job, schedule: Schedule, faults: Faults, now: bool = True) -> None:
        self.axes = job.student.reduce_axes if now and isinstance(job.student, Linear) else ()
        self._by_run, self._faults = not schedule.may_skip, faults
        self._halves = bool(self.axes) and self._by_run and job.plan.backward.holds == ALL_ROWS

    @staticmethod
    def count(tiling: Tiling, sizes: Sizes) -> int:
        return 1 if sizes.may_skip else 2 if tiling.holds == ALL_ROWS else sizes.chunks(tiling)

    def runs(self, chunk: Chunk) -> list[slice]:
        """Saved logits are one chunk, so its second half's matmul must hide the first's sum."""
        return [slice(chunk.size // 2), slice(chunk.size // 2, None)] if self._halves else [_ALL]

    def start(self, whole: Tensor, chunk: Chunk, run: slice = _ALL) -> None:
        if self.axes and (self._by_run or chunk.last) and not self._faults.all_shards_know():
            collectives.start_sum_(chunk.take(whole)[run] if self._by_run else whole, self.axes)

    def finish(self, whole: Tensor) -> None:
        collectives.finish_sum_(whole, self.axes)
