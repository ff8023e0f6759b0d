"""The three passes over an output layer. Each chunk takes the same steps as stored logits."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._records import map_tensors, tensors_in, with_tensors
from shardloss.kernels.statistics import Softmax, StatGrads, Stats
from shardloss.linear.buffer import GradBuffer
from shardloss.linear.gradients import Gradients, Grads
from shardloss.linear.hidden_sum import HiddenSum
from shardloss.linear.layer import Linear
from shardloss.linear.plan import GRAD_IN_FORWARD, SAVE_LOGITS, Job
from shardloss.linear.projection import SavedLogits
from shardloss.linear.schedule import Chunk, Schedule, ScoredRows
from shardloss.linear.tiles import Tiles
from shardloss.sharding.classes import Chunks, Exchange
from shardloss.sharding.faults import Faults

# Picks one chunk's rows from a tensor shaped like the tokens.
Take = Callable[[Tensor], Tensor]
# The gradients of a sum of losses for the statistics: known ahead, or a function of one chunk's.
SumGrads = StatGrads | Callable[[Stats, Take], StatGrads]


class ForwardState(NamedTuple):
    """What forward finds, and backward is given."""

    softmax: Softmax
    logits: SavedLogits
    scored: ScoredRows


def forward(job: Job, faults: Faults) -> ForwardState:
    schedule = Schedule(job, job.plan.forward)
    tiles, exchange = Tiles(job, schedule), _exchange(job, schedule, faults)
    found = _Collected(schedule)
    for chunk in schedule:
        tiles.load(chunk)
        found.put(chunk, tiles.softmax(exchange))
    logits = tiles.saved() if job.plan.strategy == SAVE_LOGITS else SavedLogits()
    return ForwardState(found.softmax, logits, schedule.scored_rows())


def forward_and_grad(job: Job, faults: Faults, grads: SumGrads) -> tuple[ForwardState, Grads]:
    """The loss scale is not yet known, so the gradients stay in float32."""
    schedule = Schedule(job, job.plan.forward)
    tiles, exchange = Tiles(job, schedule, for_gradient=True), _exchange(job, schedule, faults)
    # Slopes are summed only once they have been scaled.
    hidden_sum = HiddenSum(job, schedule, faults, now=job.plan.strategy == GRAD_IN_FORWARD)
    found, gradients = _Collected(schedule), Gradients(job, schedule, hidden_sum, rounds=False)
    for chunk in schedule:
        tiles.load(chunk)
        softmax = tiles.softmax(exchange)
        found.put(chunk, softmax)
        own = (
            grads(softmax.stats, chunk.take) if callable(grads) else map_tensors(grads, chunk.take)
        )
        gradients.add(tiles, softmax, own, overwrite=True)
    del tiles  # makes room for the last steps
    return ForwardState(found.softmax, SavedLogits(), schedule.scored_rows()), gradients.finish()


def backward(
    job: Job,
    state: ForwardState,
    grads: StatGrads,
    overwrite: bool,
    buffer: GradBuffer | None = None,
) -> Grads:
    """`overwrite` lets the gradient take the memory of saved logits.

    With a `buffer`, the weight's gradient is in float32, and includes what that holds.
    """
    schedule = Schedule(job, job.plan.backward, state.scored)
    saved = state.logits
    tiles = Tiles(job, schedule, for_gradient=True, saved=saved.taken() if overwrite else saved)
    hidden_sum = HiddenSum(job, schedule, Faults())
    gradients = Gradients(job, schedule, hidden_sum, rounds=True, buffer=buffer)
    for chunk in schedule:
        tiles.load(chunk)
        softmax, own = map_tensors((state.softmax, grads), chunk.take)
        gradients.add(tiles, softmax, own, overwrite=overwrite or saved.values is None)
    del tiles
    return gradients.finish()


def _exchange(job: Job, schedule: Schedule, faults: Faults) -> Exchange:
    """Its first message also compares what the plan will send."""
    student, request, plan = job.student, job.request, job.plan
    hidden_sums = 0  # how many, and negative if in forward
    if isinstance(student, Linear) and student.reduce_axes and job.needs_grad.hidden:
        hidden_sums = HiddenSum.count(plan.backward, schedule.sizes)
        hidden_sums *= -1 if plan.strategy == GRAD_IN_FORWARD else 1
    if request.classes.axes:
        faults.compare(
            skipped=int(schedule.skips), chunks=schedule.count - 1, hidden_sums=hidden_sums
        )
    sends_more = schedule.count > 1 or hidden_sums < 0 or job.teacher is not None
    chunks = Chunks(schedule.sizes.tokens, schedule.capacity, sends_more)
    return Exchange(request.classes, faults, request.backend, chunks)


class _Collected:
    """The softmax of all tokens, put together from the chunks'. A skipped token gets zeros."""

    softmax: Softmax

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._wholes: list[Tensor] = []

    def put(self, chunk: Chunk, softmax: Softmax) -> None:
        schedule, tokens = self._schedule, self._schedule.sizes.token_shape
        if schedule.count == 1 and not schedule.skips:
            self.softmax = map_tensors(softmax, lambda x: x.view((*tokens, *x.shape[1:])))
            return
        parts = tensors_in(softmax)
        if not self._wholes:
            new = torch.Tensor.new_zeros if schedule.skips else torch.Tensor.new_empty
            self._wholes = [new(x, (*tokens, *x.shape[1:])) for x in parts]
            self.softmax = with_tensors(softmax, self._wholes)
        for whole, part in zip(self._wholes, parts, strict=True):
            chunk.put(whole, part)
