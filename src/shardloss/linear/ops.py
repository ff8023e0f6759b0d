"""The passes as ops, for a tracer, which would unroll their loops for one token count.

Otherwise they run as they are, so that profilers and dispatch modes see their matmuls and
collectives.
"""

import torch
from torch import Tensor

from shardloss import _private
from shardloss._ops import define
from shardloss._records import map_tensors
from shardloss.kernels.contract import TILE, compute_dtype
from shardloss.kernels.statistics import StatGrads
from shardloss.kernels.token_contract import Consistency
from shardloss.linear import passes
from shardloss.linear.buffer import GradBuffer
from shardloss.linear.gradients import Grads, inputs_of
from shardloss.linear.layer import rows_of
from shardloss.linear.passes import ForwardState, SumGrads
from shardloss.linear.plan import SAVE_LOGITS, Job, Sizes, divide_up
from shardloss.linear.projection import SavedLogits, row_length
from shardloss.linear.schedule import ScoredRows, matmul_columns
from shardloss.sharding.classes import Exchange
from shardloss.sharding.faults import Faults
from shardloss.softmax import statistics


@torch.no_grad()
def forward(job: Job, faults: Faults) -> ForwardState:
    rows = rows_of(job.student)
    if not _private.compiler.is_traced(rows):
        return passes.forward(job, faults)
    record = faults.to_send(rows.device)
    faults.record, state = _forward_op(job, record, faults.take_consistency())
    return state


@torch.no_grad()
def forward_and_grad(job: Job, faults: Faults, grads: SumGrads) -> tuple[ForwardState, Grads]:
    rows = rows_of(job.student)
    if not (_private.compiler.is_traced(rows) and isinstance(grads, StatGrads)):
        return passes.forward_and_grad(job, faults, grads)
    record, consistency = faults.to_send(rows.device), faults.take_consistency()
    faults.record, state, gradients = _forward_and_grad_op(job, record, consistency, grads)
    return state, gradients


@torch.no_grad()
def backward(job: Job, state: ForwardState, grads: StatGrads, buffer: GradBuffer | None) -> Grads:
    """A batch of gradients takes the op too, which then runs once for each."""
    traced = _private.compiler.is_traced(rows_of(job.student))
    if traced or any(map(_private.functorch.is_batched, grads)):
        return _backward_op(job, state, grads)
    return passes.backward(job, state, grads, not _private.autograd.backward_keeps_graph(), buffer)


def _forward(
    job: Job, record: Tensor, consistency: Consistency | None
) -> tuple[Tensor, ForwardState]:
    faults = Faults(record.clone(), consistency)
    state = passes.forward(job, faults)
    return faults.to_send(record.device), state


def _forward_and_grad(
    job: Job, record: Tensor, consistency: Consistency | None, grads: StatGrads
) -> tuple[Tensor, ForwardState, Grads]:
    faults = Faults(record.clone(), consistency)
    state, gradients = passes.forward_and_grad(job, faults, grads)
    return faults.to_send(record.device), state, gradients


def _backward(job: Job, state: ForwardState, grads: StatGrads) -> Grads:
    return passes.backward(job, state, grads, overwrite=False)  # an op writes to no argument


def _empty_state(job: Job) -> ForwardState:
    sizes, rows = Sizes(job.student, job.teacher, job.request), rows_of(job.student)
    # One class of one shard has statistics of the same shapes.
    logits = rows.new_empty((*sizes.token_shape, 1), dtype=compute_dtype(rows.dtype))
    alone = Exchange(job.request.classes._replace(axes=()), Faults(), job.request.backend)
    softmax = statistics.read(logits, None if job.teacher is None else logits, job.request, alone)
    saved, scored = SavedLogits(), ScoredRows()
    if job.plan.strategy == SAVE_LOGITS:
        length = row_length(matmul_columns(sizes), sizes.operand)
        saved = SavedLogits(
            values=logits.new_empty((sizes.tokens, length), dtype=torch.float16),
            peaks=logits.new_empty((sizes.tokens, divide_up(job.request.classes.width, TILE))),
        )
    if sizes.may_skip:
        indices = logits.new_empty(sizes.tokens, dtype=torch.int64)
        scored = ScoredRows(indices, indices.new_empty((), device="cpu"))
    return ForwardState(map_tensors(softmax, lambda x: x.new_empty(x.shape)), saved, scored)


def _empty_grads(job: Job, rounded: bool) -> Grads:
    dtype = None if rounded else compute_dtype(rows_of(job.student).dtype)
    inputs = inputs_of(job.student, job.request)
    return Grads._make(
        x.new_empty(x.shape, dtype=dtype) if x is not None and needed else None
        for x, needed in zip(inputs, job.needs_grad, strict=True)
    )


_forward_op = define(
    "linear_forward", _forward, lambda job, record, _: (record.clone(), _empty_state(job))
)
_forward_and_grad_op = define(
    "linear_forward_and_grad",
    _forward_and_grad,
    lambda job, record, *_: (record.clone(), _empty_state(job), _empty_grads(job, rounded=False)),
)
_backward_op = define("linear_backward", _backward, lambda job, *_: _empty_grads(job, rounded=True))
