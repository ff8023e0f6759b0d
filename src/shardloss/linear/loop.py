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
from shardloss.linear.gradients import LayerGradients, StoredGradient
from shardloss.linear.layer import Layer
from shardloss.linear.plan import AT_ONCE, KEPT, Plan, Sizes, divide_up
from shardloss.linear.projection import Kept, Projection, StoredRows, row_length
from shardloss.linear.schedule import Chunk, Schedule, columns
from shardloss.sharding.collectives import Axes, axes_from_text, axes_to_text
from shardloss.sharding.faults import Faults
from shardloss.softmax import gradient, statistics
from shardloss.softmax.statistics import Request, Stats

# Picks one chunk's rows from a tensor shaped like the tokens.
Take = Callable[[Tensor], Tensor]
# The gradients that arrive for the statistics: known ahead, or a function of one chunk's.
Upstream = Stats | Callable[[Stats, Take], Stats]
# Whether the student's hidden states, weight and bias, and the probability targets, want one.
NO_GRADIENTS = (False,) * 4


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
    faults.record, *results = _op(job, record, known, upstream, list(wanted))
    stats, kept = len(Stats._fields), len(Stats._fields) + len(Kept._fields)
    return Found(Stats(*results[:stats]), Kept(*results[stats:kept])), results[kept:]


def _loop(
    job: Job,
    faults: Faults,
    known: Found,
    upstream: Upstream,
    wanted: Sequence[bool],
    overwrite: bool,
) -> _Results:
    student, teacher, request, plan = job
    schedule, tokens = (
        Schedule(sizes_of(student, teacher, request), request, plan),
        student.hidden.shape[:-1],
    )
    *layer_wants, probs_want = wanted
    masks = layer_wants[1] and plan.mode != KEPT  # which gets its hidden states masked
    head = _source(student, schedule, request, known.kept, masks)
    other = None if teacher.hidden is None else _source(teacher, schedule, request, Kept(), False)
    sums: Any = None
    if any(wanted):
        stored = student.weight is None
        sums = (
            StoredGradient(student.hidden)
            if stored
            else LayerGradients(student, schedule, request, layer_wants)
        )
    probs: Any = request.soft.probs
    for_probs = probs.new_zeros(probs.shape) if probs_want else None
    found, forward = Stats(), not _holds_any(known.stats)

    def run_chunk(chunk: Chunk) -> None:
        nonlocal found
        part, beside = chunk.of(request), None
        head.load(chunk, part)
        if other is not None:
            other.load(chunk, part)
            beside = other.whole()
        if not forward:
            stats = known.stats.map(chunk.take)
        elif other is None:
            stats = statistics.from_sums(head.sums(), part, faults, schedule.capacity)
        else:
            stats = statistics.read(head.whole(), beside, part, faults, schedule.capacity)
        if forward:
            found = _collect(found, chunk, stats, tokens, schedule)
        if sums is None:
            return
        arrived = upstream(stats, chunk.take) if callable(upstream) else upstream.map(chunk.take)
        scale = sums.fp16_scale(functools.partial(gradient.largest_of_logits, part, stats, arrived))
        scaled = arrived if scale is None else arrived.map(scale.mul)
        coefficients = None if other else gradient.coefficients(part, stats, scaled)
        for first, logits, out, bias in head.blocks(overwrite):
            if for_probs is not None:  # then there is one block
                rows = gradient.of_probs(logits.values, part, stats, arrived)
                chunk.put(for_probs[..., : rows.shape[1]], rows.to(for_probs.dtype))
            if coefficients is None:
                terms = gradient.of_logits(logits, beside, part, stats, scaled, out)
            else:
                row = (part.soft_from(first), part.targets, coefficients)
                terms = layer_grad(out, logits, bias, *row, layer_wants[2], part.backend)
            sums.add_to_bias(first, terms)
            del terms  # before the weight's gradient takes its memory
            sums.add(chunk, head, first, out)

    for chunk in schedule:
        run_chunk(chunk)
    kept = head.kept() if forward and plan.mode == KEPT else Kept()
    head = other = None  # frees the workspace before the gradients are rounded
    return Found(found, kept), [*([None] * 3 if sums is None else sums.finish()), for_probs]


def _source(layer: Layer, schedule: Schedule, request: Request, kept: Kept, masks: bool) -> Any:
    if layer.weight is None:
        return StoredRows(layer.hidden)
    return Projection(layer, schedule, request, kept, masks)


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
    job: Job, record: Tensor, known: Found, upstream: Stats, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    faults = Faults(record.clone())
    overwrite = known.kept.values is None  # an op may not write to its arguments
    (stats, kept), gradients = _loop(job, faults, known, upstream, wanted, overwrite)
    return (faults.record, *stats, *kept, *gradients)


def _op_shapes(
    job: Job, record: Tensor, known: Found, upstream: Stats, wanted: Sequence[bool]
) -> tuple[Any, ...]:
    student, teacher, request, plan = job
    wide, stats, kept = compute_dtype(student.hidden.dtype), Stats(), Kept()
    if not _holds_any(known.stats):  # one class of one shard has statistics of the same shapes
        logits = student.hidden.new_empty((*student.hidden.shape[:-1], 1), dtype=wide)
        alone = request._replace(classes=request.classes._replace(axes=()))
        stats = statistics.read(logits, None if teacher.hidden is None else logits, alone, Faults())
        if plan.mode == KEPT:
            sizes = sizes_of(student, teacher, request)
            shape = (sizes.tokens, row_length(columns(sizes, request), sizes.operands[0]))
            kept = Kept(logits.new_empty(shape))
            if sizes.packs(KEPT):
                peaks = logits.new_empty((sizes.tokens, divide_up(request.classes.width, TILE)))
                kept = Kept(logits.new_empty(shape, dtype=torch.float16), peaks)
    dtype = wide if plan.mode == AT_ONCE else None
    inputs = zip((*student.tensors, request.soft.probs), wanted, strict=True)
    gradients = [x.new_empty(x.shape, dtype=dtype) if want else None for x, want in inputs]  # type: ignore[union-attr]
    return (record.clone(), *stats.map(lambda x: x.new_empty(x.shape)), *kept, *gradients)


_op = define(
    "linear_loop",
    _op_body,
    _op_shapes,
    results=1 + len(Stats._fields) + len(Kept._fields) + len(NO_GRADIENTS),
    spellings={
        Axes: (axes_to_text, axes_from_text),
        # torch 2.11's Dynamo cannot trace the bound method itself.
        tuple[str, ...]: (lambda words: " ".join(words), str.split),
    },
)
