"""From a tile of logits to the per-token statistics of the whole softmax."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from shardloss.kernels import ops, top
from shardloss.kernels.contract import Asked, Logits, RowStats, SoftTargets, compute_dtype
from shardloss.kernels.token_contract import Normalized
from shardloss.sharding.classes import ClassShard
from shardloss.sharding.faults import Faults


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
    top: int = 0  # the k of `Stats.top_classes`

    def logits(self, values: Tensor, peaks: Tensor | None = None) -> Logits:
        start, _, size, _ = self.classes
        return Logits(values.detach(), start, size, self.softcap, self.scale, peaks)

    def soft_from(self, first: int) -> SoftTargets:
        """For a block of a matrix's classes, from this column on."""
        soft = self.soft
        return soft if soft.probs is None else soft._replace(probs=soft.probs.detach()[:, first:])

    def asked(self) -> tuple[SoftTargets, Tensor, Tensor | None, Asked, str]:
        """The arguments of `row_stats` after the logits."""
        soft, needs = self.soft, self.needs
        soft = soft if soft.probs is None else soft._replace(probs=soft.probs.detach())
        if "mean_logit" in needs:  # label smoothing takes the same sum
            soft = SoftTargets(uniform=1 / self.classes.size)
        asked = Asked("entropy" in needs, "argmax" in needs, "log_sum_squares" in needs)
        return soft, self.targets, self.scored, asked, self.backend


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
    log_sum_squares: Tensor | None = None
    mean_logit: Tensor | None = None  # rules out `soft_logprob`
    top_classes: Tensor | None = None  # [..., k], like the next; they rule out all of the above
    top_logprobs: Tensor | None = None
    # The rest are for the gradient alone.
    peak: Tensor | None = None  # log p = (y - peak) * scale - log_sum
    log_sum: Tensor | None = None
    soft_mass: Tensor | None = None  # the sum of r
    comparison: Tensor | None = None  # [..., 6]: each side's peak and log_sum, and the two KLs

    def map(self, function: Callable[[Tensor], Tensor]) -> "Stats":
        return Stats(*[None if field is None else function(field) for field in self])


DIFFERENTIABLE = Stats._fields[: Stats._fields.index("argmax")]
VISIBLE = Stats._fields[: Stats._fields.index("peak")]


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
    student = request.logits(logits)
    sums = RowStats(*ops.row_stats(student, *request.asked()))
    if request.top:
        return _top(student, sums, request, faults, capacity)
    if teacher is None:
        return from_sums(sums, request, faults, capacity)

    # Two softmaxes can be compared only once both are normalised: a second pass and exchange.
    classes, backend, stacked = request.classes, request.backend, bool(request.classes.axes)
    teacher, softcap = as_precise_as(logits, teacher), request.teacher_softcap
    other = request._replace(softcap=softcap).logits(teacher)
    sides = [sums, RowStats(*ops.row_stats(other, *request.asked()))]
    sides = _of_all_shards(sides, request, faults, capacity) if stacked else sides
    norms = ops.pair_norms(*sides, stacked, request.scale, sums.peak.dtype, backend)
    pair = (student, teacher, softcap)
    terms = ops.divergence_terms(*pair, norms, request.scored, request.beta, backend)
    if stacked:
        (terms,) = classes.exchange([terms], faults, backend, capacity)
    divergence, comparison = ops.compare(norms, terms, stacked, request.beta, backend)
    return Stats(divergence=divergence, comparison=comparison)


def from_sums(sums: RowStats, request: Request, faults: Faults, capacity: int | None) -> Stats:
    """The rest of `read`, for logits with no teacher, once this shard's have been added up."""
    stacked, dtype = bool(request.classes.axes), sums.peak.dtype
    if stacked:
        (sums,) = _of_all_shards([sums], request, faults, capacity)
    squared = "squared_logsumexp" in request.needs
    asked = (squared or "logsumexp" in request.needs, squared, "mean_logit" in request.needs)
    found = ops.normalize(sums, stacked, request.scale, *asked, dtype, request.backend)
    return Stats(**dict(zip(Normalized._fields, found, strict=True)))


def _top(
    logits: Logits, sums: RowStats, request: Request, faults: Faults, capacity: int | None
) -> Stats:
    stacked, dtype, backend = bool(request.classes.axes), sums.peak.dtype, request.backend
    best = top.Top(*top.of_shard(logits, request.top, backend))
    if stacked:
        sums, best = _of_all_shards([sums, best], request, faults, capacity)
    asked = (False, False, False)
    norms = Normalized(*ops.normalize(sums, stacked, request.scale, *asked, dtype, backend))
    classes, logprobs = top.ranked(best, stacked, logits, norms.log_sum)
    return Stats(top_classes=classes, top_logprobs=logprobs)


def _of_all_shards(
    records: list[Any], request: Request, faults: Faults, capacity: int | None
) -> list[Any]:
    sent = [x for record in records for x in record if x is not None]
    received = request.classes.exchange(sent, faults, request.backend, capacity)
    return [type(each)(*[x if x is None else received.pop(0) for x in each]) for each in records]


def as_precise_as(student: Tensor, teacher: Tensor) -> Tensor:
    """A teacher normalised in one precision and compared in another would not sum to one."""
    dtype = compute_dtype(student.dtype)
    return teacher if compute_dtype(teacher.dtype) == dtype else teacher.to(dtype)


def like_targets(per_token: Tensor, targets: Any) -> Tensor:
    """`per_token`, so that it broadcasts against one target a token or against K."""
    return per_token.unsqueeze(-1) if targets.dim() > per_token.dim() else per_token
