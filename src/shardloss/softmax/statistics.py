"""From a tile of logits to the per-token statistics of the whole softmax. Nothing has a graph."""

from typing import NamedTuple

from torch import Tensor

from shardloss._records import present
from shardloss.kernels import ops, top
from shardloss.kernels.contract import Logits, SoftTargets, Teacher, compute_dtype
from shardloss.kernels.statistics import Needs, RowStats, Softmax, SoftmaxState, Stats
from shardloss.sharding.classes import ClassShard, Exchange

# The first message of `top_k` has room for this k, so that a rank with a bad one can still join it.
_ROOM_FOR_K = 16


class Request(NamedTuple):
    """What to read from the logits. Its tensors are local, and only `soft.probs` has a graph."""

    classes: ClassShard
    backend: str
    targets: Tensor  # [...] or [..., K] classes, -1 for none
    scored: Tensor | None  # rows that are not scored are never read
    softcap: float | None
    scale: Tensor | None  # 1 / temperature
    soft: SoftTargets
    needs: Needs
    learns_scale: bool  # then it `needs` the slopes for that
    teacher_softcap: float | None
    beta: float
    top: int  # the k of `Stats.top_classes`, or 0

    def logits(self, values: Tensor, peaks: Tensor | None = None) -> Logits:
        classes = self.classes
        return Logits(values.detach(), classes.start, classes.size, self.softcap, self.scale, peaks)

    def teacher(self, values: Tensor, student: Tensor) -> Teacher:
        # A teacher normalised in one precision and compared in another would not sum to one.
        dtype = compute_dtype(student.dtype)
        values = values if compute_dtype(values.dtype) == dtype else values.to(dtype)
        return Teacher(values, self.teacher_softcap, self.beta)

    def soft_to_sum(self) -> SoftTargets:
        if "mean_logit" in self.needs:  # label smoothing takes the same sum
            return SoftTargets(uniform=1 / self.classes.size)
        soft = self.soft
        return soft if soft.probs is None else soft._replace(probs=soft.probs.detach())


def read(logits: Tensor, teacher: Tensor | None, request: Request, exchange: Exchange) -> Softmax:
    """One pass over this rank's ``[..., columns]``, and one message; with a teacher, two."""
    student = request.logits(logits)
    if request.top:
        return _top(student, request, exchange)
    sums = row_sums(student, request)
    if teacher is not None:
        return _divergence(student, sums, request.teacher(teacher, logits), request, exchange)
    return from_sums(sums, request, exchange)


def row_sums(logits: Logits, request: Request) -> RowStats:
    soft = request.soft_to_sum()
    return ops.row_stats(
        logits, soft, request.targets, request.scored, request.needs, request.backend
    )


def from_sums(sums: RowStats, request: Request, exchange: Exchange) -> Softmax:
    """Merges this shard's sums with the others'."""
    dtype = sums.peak.dtype
    # A rank that learns its temperature also sends the entropy's sum, and must be heard.
    sums = exchange.gather(sums, room=0 if request.learns_scale else 1)
    return ops.normalize(
        request.backend, sums, exchange.stacks, request.scale, request.needs, dtype
    )


def _divergence(
    student: Logits, sums: RowStats, teacher: Teacher, request: Request, exchange: Exchange
) -> Softmax:
    """Two softmaxes can be compared only once both are normalised."""
    backend, stacked, dtype = request.backend, exchange.stacks, sums.peak.dtype
    teacher_logits = student._replace(values=teacher.values, softcap=teacher.softcap)
    sums, teacher_sums = exchange.gather((sums, row_sums(teacher_logits, request)))
    norms = ops.pair_norms(backend, sums, teacher_sums, stacked, request.scale, dtype)
    terms = ops.divergence_terms(student, teacher, norms, request.scored, backend)
    (terms,) = exchange.gather((terms,), has_news=False)
    divergence, comparison = ops.compare(backend, norms, terms, stacked, teacher.beta)
    return Softmax(Stats(divergence=divergence), SoftmaxState(comparison=comparison))


def _top(logits: Logits, request: Request, exchange: Exchange) -> Softmax:
    sums, best = top.of_shard(logits, request.top, request.backend)
    backend, stacked, dtype = request.backend, exchange.stacks, sums.peak.dtype
    sums, best = exchange.gather((sums, best), room=len(best) * max(0, _ROOM_FOR_K - request.top))
    state = ops.normalize(backend, sums, stacked, request.scale, (), dtype).state
    classes, logprobs = top.ranked(best, stacked, logits, present(state.log_sum))
    return Softmax(Stats(top_classes=classes, top_logprobs=logprobs), SoftmaxState())


def like_targets(per_token: Tensor, targets: Tensor) -> Tensor:
    """`per_token`, so that it broadcasts against one target a token or against K."""
    return per_token.unsqueeze(-1) if targets.dim() > per_token.dim() else per_token
