"""Log-probabilities from a frozen layer in two matmuls, whatever is done with them afterwards.

Forward finds each one's *slope*, its gradient for that token's hidden state. Backward scales it.
If another statistic gets a gradient too, backward makes the logits again as usual.

One class shard may be frozen, or under `no_grad`, and another not. So all cut their tokens alike in
forward, and `backward` makes the collectives that the loop would.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from shardloss import _private
from shardloss.kernels.contract import compute_dtype
from shardloss.kernels.merge import product
from shardloss.kernels.token_contract import NO_TARGET
from shardloss.linear import loop, plan
from shardloss.linear.gradients import start_hidden_sum
from shardloss.linear.schedule import Schedule, ScoredRows
from shardloss.sharding import collectives
from shardloss.sharding.faults import Faults
from shardloss.softmax.statistics import Stats


def may_serve(job: loop.Job, wanted: Sequence[bool]) -> bool:
    """A compiler gives every statistic a gradient, so there the slopes would go unused."""
    student, teacher, request, _ = job
    if _private.is_traced(student.hidden) or teacher.hidden is not None:
        return False
    one_target = request.targets.dim() < student.hidden.dim()
    other_terms = request.soft.used or "squared_logsumexp" in request.needs
    only_hidden = wanted[0] and not any(wanted[1:])
    return one_target and not other_terms and (only_hidden or bool(request.classes.axes))


def forward(job: loop.Job, faults: Faults, wanted: Sequence[bool]) -> tuple[loop.Found, Any]:
    """Also this shard's part of the slopes, or None if it trains or its hidden states do not."""
    student, teacher, request, _ = job
    at_once = plan.choose(loop.sizes_of(*job[:3]), summed=True, trains=False, can_finish=True)
    alone = loop.Job(student._replace(reduce_axes=()), teacher, request, at_once)
    ones = Stats((request.targets != NO_TARGET).to(compute_dtype(student.precision)))
    wanted = [wanted[0] and not any(wanted[1:]), *loop.NO_GRADIENTS[1:]]
    found, gradients = loop.run(alone, faults, loop.Found(), ones, wanted)
    return found, gradients[0]


def suffices(upstream: Stats) -> bool:
    return all(x is None for x in upstream[1:]) and not _private.is_batched(upstream.logprob)


def backward(job: loop.Job, scored: ScoredRows, slopes: Tensor, upstream: Any) -> Tensor:
    gradient, axes = product(upstream.contiguous().unsqueeze(-1), slopes), job.student.reduce_axes
    if axes:
        schedule = Schedule(loop.sizes_of(*job[:3]), job.request, job.plan, scored)
        for chunk in schedule:
            start_hidden_sum(gradient, chunk, schedule, axes)
        collectives.finish_sum_(gradient, axes)
    return gradient.to(job.student.hidden.dtype)
