"""The one loop over an output layer. Each chunk takes the same steps as stored logits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _private
from shardloss._ops import define
from shardloss.kernels.contract import compute_dtype
from shardloss.linear.layer import Layer
from shardloss.linear.matmuls import Matmuls, StoredRows
from shardloss.linear.schedule import Schedule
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
_Results = tuple[Stats, list[Tensor | None]]


@torch.no_grad()
def run(
    student: Layer,
    teacher: Layer,
    request: Request,
    faults: Faults,
    known: Stats,
    upstream: Any,
    wanted: Sequence[bool],
) -> _Results:
    """The statistics, unless they are `known`; and from an `Upstream`, the `wanted` gradients."""
    # A traced loop would be unrolled for one token count, so it runs as an op. Otherwise it does
    # not, so that profilers and dispatch modes see its matmuls and collectives.
    batched = isinstance(upstream, Stats) and any(map(_private.is_batched, upstream))
    if not (batched or _private.is_traced(student.hidden)):
        return _loop(student, teacher, request, faults, known, upstream, wanted)
    record = faults.to_send(student.hidden.device)
    faults.record, *results = _op(student, teacher, request, record, known, upstream, list(wanted))
    return Stats(*results[: len(known)]), results[len(known) :]


def _loop(
    student: Layer,
    teacher: Layer,
    request: Request,
    faults: Faults,
    known: Stats,
    upstream: Upstream,
    wanted: Sequence[bool],
) -> _Results:
    layers = [student] if teacher.hidden is None else [student, teacher]
    schedule, tokens = Schedule(layers, request), student.hidden.shape[:-1]
    *layer_wants, probs_want = wanted
    head, *other = [
        StoredRows(x.hidden, wants[0]) if x.weight is None else Matmuls(x, schedule, request, wants)
        for x, wants in zip(layers, (layer_wants, [False] * 3), strict=False)
    ]
    probs: Any = request.soft.probs
    for_probs = probs.new_zeros(probs.shape) if probs_want else None
    found: Any = Stats()
    for index, chunk in enumerate(schedule):
        part, logits = chunk.of(request), head.project(chunk)
        beside = other[0].project(chunk) if other else None
        if _holds_any(known):
            stats = known.map(chunk.take)
        else:
            stats = statistics.read(logits, beside, part, faults, schedule.capacity)
            found = found if index else stats.map(lambda x: x.new_zeros((*tokens, *x.shape[1:])))
            for whole, field in zip(found, stats, strict=True):
                if field is not None:
                    chunk.put(whole, field)
        if not any(wanted):
            continue
        arrived = upstream(stats, chunk.take) if callable(upstream) else upstream.map(chunk.take)
        if for_probs is not None:
            rows = gradient.of_probs(logits, part, stats, arrived)
            chunk.put(for_probs[..., : request.classes.width], rows.to(for_probs.dtype))
        scale = head.fp16_scale(functools.partial(gradient.largest_of_logits, part, stats, arrived))
        arrived = arrived if scale is None else arrived.map(scale.mul)
        out = head.gradient_buffer(logits)
        head.backpropagate(chunk, gradient.of_logits(logits, beside, part, stats, arrived, out))
    return found, [*head.gradients(), for_probs]


def _holds_any(stats: Stats) -> bool:
    return any(field is not None for field in stats)


def _op_body(
    student: Layer,
    teacher: Layer,
    request: Request,
    record: Tensor,
    known: Stats,
    upstream: Stats,
    wanted: Sequence[bool],
) -> tuple[Any, ...]:
    faults = Faults(record.clone())
    stats, gradients = _loop(student, teacher, request, faults, known, upstream, wanted)
    return (faults.record, *stats, *gradients)


def _op_shapes(
    student: Layer, teacher: Layer, request: Request, record: Tensor, known: Stats, *rest: Any
) -> tuple[Any, ...]:
    _, wanted = rest
    dtype, stats = compute_dtype(student.hidden.dtype), Stats()
    if not _holds_any(known):  # one class of one shard has statistics of the same shapes
        logits = student.hidden.new_empty((*student.hidden.shape[:-1], 1), dtype=dtype)
        alone = request._replace(classes=request.classes._replace(axes=()))
        stats = statistics.read(logits, None if teacher.hidden is None else logits, alone, Faults())
    dtypes = [None if student.weight is None else dtype] * 3 + [None]
    inputs = zip((*student.tensors, request.soft.probs), dtypes, wanted, strict=True)
    gradients = [x.new_empty(x.shape, dtype=wide) if want else None for x, wide, want in inputs]  # type: ignore[union-attr]
    return (record.clone(), *stats.map(lambda x: x.new_empty(x.shape)), *gradients)


_op = define(
    "linear_loop",
    _op_body,
    _op_shapes,
    results=1 + len(Stats._fields) + len(NO_GRADIENTS),
    spellings={Axes: (axes_to_text, axes_from_text)},
)
