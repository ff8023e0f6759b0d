"""From a tile of logits to the per-token statistics of the whole softmax."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss.kernels import ops
from shardloss.kernels.contract import Logits, RowStats, SoftTargets, compute_dtype
from shardloss.sharding.classes import ClassShard
from shardloss.sharding.faults import Faults
from shardloss.softmax.merge import add_shards, merge_shards


class Request(NamedTuple):
    """What to read from the logits. Its tensors are local, and only `soft.probs` has a graph."""

    classes: ClassShard
    backend: str
    targets: Tensor  # [...] or [..., K] classes, -1 for none
    scored: Tensor | None  # rows that are not scored are never read
    softcap: float | None
    scale: Tensor | None  # 1 / temperature
    soft: SoftTargets
    teacher_softcap: float | None
    beta: float  # picks the divergence, as in `shardloss.kernels.contract`
    needs: tuple[str, ...]  # of the `Stats` to make, beside `logprob`

    def logits(self, values: Tensor) -> Logits:
        start, _, size, _ = self.classes
        return Logits(values.detach(), start, size, self.softcap, self.scale)


class Stats(NamedTuple):
    """A value for each token, or the gradient that arrives for it. None if it was not asked for.

    Every class shard holds the same bits.
    """

    logprob: Tensor | None = None  # like the targets; meaningless at a target of -1
    logsumexp: Tensor | None = None
    squared_logsumexp: Tensor | None = None  # a statistic, so that a z-loss is linear in one
    entropy: Tensor | None = None
    soft_logprob: Tensor | None = None  # the sum of r * log p, with the r of `SoftTargets`
    divergence: Tensor | None = None  # from a teacher, which rules out all of the above
    argmax: Tensor | None = None
    # The rest are for the gradient alone.
    peak: Tensor | None = None  # log p = (y - peak) * scale - log_sum
    log_sum: Tensor | None = None
    soft_mass: Tensor | None = None  # the sum of r
    comparison: Tensor | None = None  # [..., 6]: each side's peak and log_sum, and the two KLs

    def map(self, function: Callable[[Tensor], Tensor]) -> "Stats":
        return Stats(*[None if field is None else function(field) for field in self])


DIFFERENTIABLE = Stats._fields[: Stats._fields.index("argmax")]


def read(
    logits: Tensor,
    teacher: Tensor | None,
    request: Request,
    faults: Faults,
    capacity: int | None = None,
) -> Stats:
    """One pass over this rank's ``[..., columns]``, and one exchange. Nothing here has a graph.

    `capacity` is as in `ClassShard.exchange`.
    """
    classes, scale = request.classes, request.scale
    sides = [_shard_sums(logits, request)]
    if teacher is not None:
        teacher = as_precise_as(logits, teacher)
        sides.append(_shard_sums(teacher, request._replace(softcap=request.teacher_softcap)))
    if classes.axes:
        sent = [x for sums in sides for x in sums if x is not None]
        received = classes.exchange(sent, request.targets, faults, capacity)
        gathered: Any = [[x if x is None else received.pop(0) for x in sums] for sums in sides]
        sides = [merge_shards(RowStats(*fields), scale) for fields in gathered]
    if teacher is None:
        return _normalize(sides[0], request)

    # Two softmaxes can be compared only once both are normalised: a second pass and exchange.
    norms = torch.stack([x for sums in sides for x in (sums.peak, sums.rest.log1p())], -1)
    pair, beta = (request.logits(logits), teacher, request.teacher_softcap), request.beta
    terms = ops.divergence_terms(*pair, norms, request.scored, beta, request.backend)
    if classes.axes:
        terms = add_shards(classes.exchange([terms], request.targets, faults, capacity)[0])
    forward, reverse = terms.unbind(-1)
    mixed = beta * forward + (1 - beta) * reverse if 0 < beta < 1 else reverse if beta else forward
    return Stats(divergence=mixed, comparison=torch.cat([norms, terms], -1))


def as_precise_as(student: Tensor, teacher: Tensor) -> Tensor:
    """A teacher normalised in one precision and compared in another would not sum to one."""
    dtype = compute_dtype(student.dtype)
    return teacher if compute_dtype(teacher.dtype) == dtype else teacher.to(dtype)


def _shard_sums(logits: Tensor, request: Request) -> RowStats:
    soft = request.soft
    soft = soft if soft.probs is None else soft._replace(probs=soft.probs.detach())
    asked = (request.targets, request.scored, "entropy" in request.needs, "argmax" in request.needs)
    return RowStats(*ops.row_stats(request.logits(logits), soft, *asked, request.backend))


def _normalize(sums: RowStats, request: Request) -> Stats:
    # The peak and the sum stay apart: their total would round away a small loss at large logits.
    peak, log_sum, picked, scale = sums.peak, sums.rest.log1p(), sums.picked, request.scale
    centred = picked - like_targets(peak, picked)
    centred = centred if scale is None else centred * like_targets(scale, picked)
    found = {"logprob": centred - like_targets(log_sum, picked), "peak": peak, "log_sum": log_sum}
    if "logsumexp" in request.needs or "squared_logsumexp" in request.needs:
        found["logsumexp"] = (peak if scale is None else peak * scale) + log_sum
    if "squared_logsumexp" in request.needs:
        found["squared_logsumexp"] = found["logsumexp"].square()
    if sums.moment is not None:
        found["entropy"] = log_sum - sums.moment / (sums.rest + 1)
    if sums.soft_sum is not None and sums.soft_mass is not None:
        found["soft_logprob"] = sums.soft_sum - sums.soft_mass * log_sum
    return Stats(**found, argmax=sums.argmax, soft_mass=sums.soft_mass)


def like_targets(per_token: Tensor, targets: Any) -> Tensor:
    """`per_token`, so that it broadcasts against one target a token or against K."""
    return per_token.unsqueeze(-1) if targets.dim() > per_token.dim() else per_token
