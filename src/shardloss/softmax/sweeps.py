"""The passes of `LinearLogits` over its chunks. They use the same steps as stored logits."""

import torch
from torch import Tensor

from shardloss.kernels import ops
from shardloss.kernels.contract import compute_dtype
from shardloss.sharding.classes import ClassShard
from shardloss.softmax import statistics
from shardloss.softmax.chunks import Chunk, Schedule
from shardloss.softmax.head import Head, Linear
from shardloss.softmax.source import Objective
from shardloss.softmax.statistics import Query, Stats, Summary


@torch.no_grad()
def forward(
    linear: Linear,
    classes: ClassShard,
    query: Query,
    backend: str,
    objective: Objective | None,
    wanted: tuple[bool, ...],
) -> tuple[Summary, list[Tensor | None]]:
    """The statistics and, given an `objective`, the `wanted` gradients of its sum."""
    schedule = _schedule(linear, classes, query)
    head = Head(linear, schedule, query.scored, wanted)
    whole = zeroed_summary(linear, query)
    for chunk in schedule:
        logits, part = head.project(chunk), chunk.of(query)
        summary = statistics.summarize(logits, part, schedule.classes, backend)
        for into, field in zip(fields_of(whole), fields_of(summary), strict=True):
            chunk.put(into, field)
        if objective is not None:
            upstream = objective.upstream(summary, chunk.take)
            numbers = statistics.coefficients(*summary[1:4], summary.stats.entropy, upstream)
            part = part._replace(entropy=upstream.entropy is not None)
            _backpropagate(head, chunk, logits, classes, part, upstream.logprob, numbers, backend)
    return whole, head.gradients()


@torch.no_grad()
def backward(
    linear: Linear,
    classes: ClassShard,
    query: Query,
    backend: str,
    sparse: Tensor,
    numbers: Tensor,
    wanted: tuple[bool, ...],
) -> list[Tensor | None]:
    """The `wanted` gradients of hidden, weight, bias and probs, from logits made again."""
    schedule = _schedule(linear, classes, query)
    head = Head(linear, schedule, query.scored, wanted[:3])
    probs = query.dense.probs
    for_probs = probs.new_zeros(probs.shape) if probs is not None and wanted[3] else None
    sparse = sparse.contiguous()
    for chunk in schedule:
        logits, part = head.project(chunk), chunk.of(query)
        per_token = chunk.take(sparse), chunk.take(numbers)
        if for_probs is not None:
            shard = part.logits(logits, classes.start, classes.size)
            gradient = statistics.probs_gradient(shard, part.dense, per_token[1])
            chunk.put(for_probs[..., : classes.width], gradient.to(for_probs.dtype))
        _backpropagate(head, chunk, logits, classes, part, *per_token, backend)
    return [*head.gradients(), for_probs]


def _schedule(linear: Linear, classes: ClassShard, query: Query) -> Schedule:
    skip_unless = query.scored if linear.skip_ignored else None
    per_class = linear.bytes_per_class()
    if query.dense.probs is not None and skip_unless is not None:
        per_class += query.dense.probs.element_size()  # the kept rows are copied
    sizes = (linear.workspace_bytes, per_class, linear.bytes_per_token())
    return Schedule(linear.hidden.shape[:-1], classes, *sizes, skip_unless)


def _backpropagate(
    head: Head,
    chunk: Chunk,
    logits: Tensor,
    classes: ClassShard,
    query: Query,
    sparse: Tensor,
    numbers: Tensor,
    backend: str,
) -> None:
    def bound() -> Tensor:
        a, b, c = numbers[:, 2:].abs().unbind(1)
        if query.dense.class_weight is not None:
            c = c * query.dense.class_weight.abs().amax()
        return (a + b + c + sparse.abs().sum(1)) * (1 if query.scale is None else query.scale)

    if (factor := head.boost(bound)) is not None:
        sparse, numbers = sparse * factor, torch.cat([numbers[:, :2], numbers[:, 2:] * factor], 1)
    out = head.gradient_buffer(logits)
    shard = query.logits(None if out is logits else logits, classes.start, classes.size)
    ops.logit_grad_(
        out, *shard, *query.dense, query.targets, sparse, numbers, query.entropy, backend
    )
    head.backpropagate(chunk, out)


def zeroed_summary(linear: Linear, query: Query) -> Summary:
    tokens, dtype = linear.hidden.shape[:-1], compute_dtype(linear.precision)

    def zeros() -> Tensor:
        return linear.hidden.new_zeros(tokens, dtype=dtype)

    stats = Stats(
        logprob=linear.hidden.new_zeros(query.targets.shape, dtype=dtype),
        logsumexp=zeros() if query.logsumexp else None,
        entropy=zeros() if query.entropy else None,
        dense=zeros() if query.dense.used else None,
    )
    mass = zeros() if query.dense.used else None
    return Summary(stats, zeros(), zeros(), mass, zeros().long() if query.argmax else None)


def fields_of(summary: Summary) -> list[Tensor]:
    return [field for field in (*summary.stats, *summary[1:]) if field is not None]
