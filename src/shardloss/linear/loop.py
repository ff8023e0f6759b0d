"""The one loop over an output layer. Each chunk takes the same steps as stored logits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss import _private
from shardloss._ops import define
from shardloss.kernels.contract import TILE, compute_dtype
from shardloss.kernels.layer import layer_grad
from shardloss.kernels.token_contract import Alike
from shardloss.linear.gradients import LayerGradients, StoredGradient
from shardloss.linear.layer import Layer
from shardloss.linear.plan import AT_ONCE, KEPT, Plan, Sizes, divide_up
from shardloss.linear.projection import Kept, Projection, StoredRows, row_length
from shardloss.linear.schedule import Chunk, Schedule, ScoredRows, columns
from shardloss.sharding.collectives import Axes, axes_from_text, axes_to_text
from shardloss.sharding.faults import Faults
from shardloss.softmax import gradient, statistics
from shardloss.softmax.statistics import DIFFERENTIABLE, Request, Stats

# Picks one chunk's rows from a tensor shaped like the tokens.
Take = Callable[[Tensor], Tensor]
# The gradients that arrive for the statistics: known ahead, or a function of one chunk's.
Upstream = Stats | Callable[[Stats, Take], Stats]
# Whether each of the student's `Layer.tensors`, and then the probability targets, want one.
NO_GRADIENTS = (False,) * 5


class Job(NamedTuple):
    """What forward and backward of one call share."""

    student: Layer
    teacher: Layer
    request: Request
    plan: Plan


class Found(NamedTuple):
    """What forward finds, and backward is given."""

    stats: Stats = Stats()
    kept: Kept = Kept()
    scored: ScoredRows = ScoredRows()


_Fields = Sequence[Tensor | None]  # an op takes at most 64 arguments, but a list counts as one
# The first fields of a `Stats`. Autograd may batch them, which it cannot do inside a list.
_Arrived = NamedTuple("_Arrived", [(name, Tensor | None) for name in DIFFERENTIABLE])  # type: ignore[misc]
_Results = tuple[Found, list[Tensor | None]]


def sizes_of(student: Layer, teacher: Layer, request: Request) -> Sizes:
    return Sizes([student] if teacher.hidden is None else [student, teacher], request)


@torch.no_grad()
def run(job: Job, faults: Faults, known: Found, upstream: Any, wanted: Sequence[bool]) -> _Results:
    """What forward finds, unless it is `known`; and from an `Upstream`, the `wanted` gradients."""
    # A traced loop would be unrolled for one token count, so it runs as an op. Otherwise it does
    # not, so that profilers and dispatch modes see its matmuls and collectives.
    batched = isinstance(upstream, Stats) and any(map(_private.is_batched, upstream))
    if not (batched or _private.is_traced(job.student.hidden)):
        overwrite = known.kept.values is None or not _private.backward_keeps_graph()
        return _loop(job, faults, known, upstream, wanted, overwrite)
    record = faults.to_send(job.student.hidden.device)
    arrived, fields = upstream[: len(DIFFERENTIABLE)], [*known.stats, *known.kept, *known.scored]
    faults.record, *results = _op(job, record, faults.alike, fields, arrived, list(wanted))
    faults.alike = Alike()
    return _found(results), results[-len(wanted) :]


def _found(fields: _Fields) -> Found:
    """From its records' fields, in order."""
    kept, scored = len(Stats._fields), len(Stats._fields) + len(Kept._fields)
    rows = fields[scored : scored + len(ScoredRows._fields)]
    return Found(Stats(*fields[:kept]), Kept(*fields[kept:scored]), ScoredRows(*rows))


def _loop(
    job: Job,
    faults: Faults,
    known: Found,
    upstream: Upstream,
    wanted: Sequence[bool],
    overwrite: bool,
) -> _Results:
    """`overwrite` lets the gradient take the memory of the logits."""
    student, teacher, request, plan = job
    schedule = Schedule(sizes_of(student, teacher, request), request, plan, known.scored)
    forward, found = not _holds_any(known.stats), Stats()
    steps = _Steps(job, schedule, known.kept, wanted)
    for chunk in schedule:
        steps.load(chunk)
        stats = steps.read(faults) if forward else known.stats.map(chunk.take)
        if request.classes.axes and faults.known_on_host():
            # All shards have just heard of it, and may disagree on what to send next.
            del steps
            return _loop(_alone(job), faults, known, upstream, wanted, overwrite)
        if forward:
            found = _collect(found, chunk, stats, student.hidden.shape[:-1], schedule)
        if any(wanted):
            arrived = (
                upstream(stats, chunk.take) if callable(upstream) else upstream.map(chunk.take)
            )
            steps.differentiate(stats, arrived, overwrite)
    kept = steps.head.kept() if forward and plan.mode == KEPT else Kept()
    scored = schedule.scored_rows() if forward else ScoredRows()
    return Found(found, kept, scored), steps.finish()


def _alone(job: Job) -> Job:
    """The same work with no collective, for results that have only to be of the right shapes."""
    student, teacher, request, plan = job
    request = request._replace(classes=request.classes._replace(axes=()))
    return Job(student._replace(reduce_axes=()), teacher, request, plan)


class _Steps:
    """What the loop does with each chunk, and the buffers and sums that last between chunks."""

    def __init__(self, job: Job, schedule: Schedule, kept: Kept, wanted: Sequence[bool]) -> None:
        student, teacher, request, plan = job
        self._request, self._capacity = request, schedule.capacity
        _, wants_weight, self._wants_bias, wants_adapter, wants_probs = wanted

        def source(layer: Layer, kept: Kept, masks: bool) -> Any:
            if layer.weight is None:
                return StoredRows(layer.hidden)
            return Projection(layer, schedule, request, kept, masks)

        # With kept logits, the hidden states have been masked already.
        self.head = source(student, kept, (wants_weight or wants_adapter) and plan.mode != KEPT)
        self._teacher = None if teacher.hidden is None else source(teacher, Kept(), False)
        self._sums: Any = None
        if student.weight is not None:
            self._sums = LayerGradients(student, schedule, request, wanted)
        elif any(wanted):
            self._sums = StoredGradient(student.hidden)
        probs: Any = request.soft.probs
        self._for_probs = probs.new_zeros(probs.shape) if wants_probs else None

    def load(self, chunk: Chunk) -> None:
        self._chunk, self._part, self._beside = chunk, chunk.of(self._request), None
        self.head.load(chunk, self._part)
        if self._teacher is not None:
            self._teacher.load(chunk, self._part)
            self._beside = self._teacher.whole()

    def read(self, faults: Faults) -> Stats:
        if self._beside is None and not self._part.top:
            return statistics.from_sums(self.head.sums(), self._part, faults, self._capacity)
        return statistics.read(self.head.whole(), self._beside, self._part, faults, self._capacity)

    def differentiate(self, stats: Stats, arrived: Stats, overwrite: bool) -> None:
        part, sums, beside = self._part, self._sums, self._beside
        scale = sums.fp16_scale(functools.partial(gradient.largest_of_logits, part, stats, arrived))
        scaled = arrived if scale is None else arrived.map(scale.mul)
        coefficients = gradient.coefficients(part, stats, scaled) if beside is None else None
        for first, logits, out, bias in self.head.blocks(overwrite):
            if self._for_probs is not None:  # then there is one block
                rows = gradient.of_probs(logits.values, part, stats, arrived)
                self._chunk.put(self._for_probs[..., : rows.shape[1]], rows.to(self._for_probs))
            if coefficients is None:
                sums.add_to_bias(
                    first, gradient.of_logits(logits, beside, part, stats, scaled, out)
                )
            else:
                row = (part.soft_from(first), part.targets, coefficients, self._wants_bias)
                sums.add_to_bias(first, layer_grad(out, logits, bias, *row, part.backend))
            sums.add(self._chunk, self.head, first, out)

    def finish(self) -> list[Tensor | None]:
        """The gradients. The workspace is freed before they are rounded."""
        self.head = self._teacher = self._beside = None
        return [*([None] * 4 if self._sums is None else self._sums.finish()), self._for_probs]


def _collect(
    found: Stats, chunk: Chunk, stats: Stats, tokens: torch.Size, schedule: Schedule
) -> Stats:
    """`found` for all tokens, with this chunk's `stats` in their place."""
    if schedule.count == 1 and not schedule.skips:
        return stats.map(lambda x: x.view((*tokens, *x.shape[1:])))
    if not _holds_any(found):
        new = Tensor.new_zeros if schedule.skips else Tensor.new_empty
        found = stats.map(lambda x: new(x, (*tokens, *x.shape[1:])))
    for whole, field in zip(found, stats, strict=True):
        if whole is not None and field is not None:
            chunk.put(whole, field)
    return found


def _holds_any(stats: Stats) -> bool:
    return any(field is not None for field in stats)


def _op_body(
    job: Job,
    record: Tensor,
    alike: Alike,
    fields: _Fields,
    upstream: _Arrived,
    wanted: Sequence[bool],
) -> tuple[Any, ...]:
    faults, known = Faults(record.clone(), alike), _found(fields)
    overwrite = known.kept.values is None  # an op may not write to its arguments
    (stats, kept, scored), gradients = _loop(
        job, faults, known, Stats(*upstream), wanted, overwrite
    )
    return (faults.record, *stats, *kept, *scored, *gradients)


def _op_shapes(
    job: Job,
    record: Tensor,
    alike: Alike,
    fields: _Fields,
    upstream: _Arrived,
    wanted: Sequence[bool],
) -> tuple[Any, ...]:
    student, teacher, request, plan = job
    wide, stats, kept = compute_dtype(student.hidden.dtype), Stats(), Kept()
    scored = ScoredRows()
    if not _holds_any(_found(fields).stats):
        # One class of one shard has statistics of the same shapes.
        logits = student.hidden.new_empty((*student.hidden.shape[:-1], 1), dtype=wide)
        alone = _alone(job).request
        stats = statistics.read(logits, None if teacher.hidden is None else logits, alone, Faults())
        sizes = sizes_of(student, teacher, request)
        if sizes.may_skip:
            rows = logits.new_empty(sizes.tokens, dtype=torch.int64)
            scored = ScoredRows(rows, rows.new_empty((), device="cpu"))
        if plan.mode == KEPT:
            shape = (sizes.tokens, row_length(columns(sizes, request), sizes.operands[0]))
            peaks = logits.new_empty((sizes.tokens, divide_up(request.classes.width, TILE)))
            kept = Kept(logits.new_empty(shape, dtype=torch.float16), peaks)
    dtype = wide if plan.mode == AT_ONCE else None
    inputs = zip((*student.tensors, request.soft.probs), wanted, strict=True)
    gradients = [x.new_empty(x.shape, dtype=dtype) if want else None for x, want in inputs]  # type: ignore[union-attr]
    return (record.clone(), *stats.map(lambda x: x.new_empty(x.shape)), *kept, *scored, *gradients)


_op = define(
    "linear_loop",
    _op_body,
    _op_shapes,
    results=1 + sum(map(len, Found())) + len(NO_GRADIENTS),
    spellings={
        Axes: (axes_to_text, axes_from_text),
        # torch 2.11's Dynamo cannot trace the bound method itself.
        tuple[str, ...]: (lambda words: " ".join(words), str.split),
    },
)
