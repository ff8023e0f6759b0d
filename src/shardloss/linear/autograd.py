"""Runs the passes that the plan calls for, and joins them to autograd."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardloss import _private
from shardloss._autograd import Context, restore, save
from shardloss._checks import wants_gradient
from shardloss._derivatives import refuse_double_backward
from shardloss._records import present, tensors_in
from shardloss.kernels import memory
from shardloss.kernels.contract import compute_dtype
from shardloss.kernels.merge import product
from shardloss.kernels.statistics import Softmax, StatGrads
from shardloss.kernels.token_contract import NO_TARGET
from shardloss.linear import ops, plan
from shardloss.linear.gradients import Grads, HiddenSum, inputs_of
from shardloss.linear.layer import Linear, Source, rows_of
from shardloss.linear.passes import ForwardState, SumGrads
from shardloss.linear.plan import Job, NeedsGrad, Sizes
from shardloss.linear.schedule import Schedule
from shardloss.sharding.faults import Faults
from shardloss.softmax.autograd import Outputs, for_backward, outputs, with_outputs
from shardloss.softmax.statistics import Request


def read(
    student: Source,
    teacher: Source | None,
    request: Request,
    faults: Faults,
    sum_grads: SumGrads | None,
) -> tuple[Softmax, Tensor | None]:
    """Differentiable statistics; or constant ones, and a zero to add to their losses' sum.

    `sum_grads` are the gradients of that sum, if there is one. What arrives for a sum is one
    number, so each chunk can then finish its gradients, and backward only scales them.
    """
    needs_grad = NeedsGrad(*[wants_gradient(x) for x in inputs_of(student, request)])
    # A function cannot cross into an op. And a compiler gives every statistic a gradient, so
    # slopes would go unused.
    can_finish = isinstance(sum_grads, StatGrads) or not _private.compiler.is_traced(
        rows_of(student)
    )
    sizes = Sizes(student, teacher, request)
    chosen = plan.choose(sizes, needs_grad, summed=sum_grads is not None, can_finish=can_finish)
    job = Job(student, teacher, request, needs_grad, chosen)

    if chosen.strategy == plan.NO_GRAD:
        return ops.forward(job, faults).softmax, None
    if chosen.strategy == plan.GRAD_IN_FORWARD:
        state, gradients = ops.forward_and_grad(job, faults, present(sum_grads))
        return state.softmax, _ZeroWithGradients.apply(gradients, *inputs_of(student, request))
    if chosen.strategy == plan.SAVE_SLOPES:
        ones = (request.targets != NO_TARGET).to(compute_dtype(sizes.operand))
        state, slopes = ops.forward_and_grad(job, faults, StatGrads(logprob=ones))
        return _attach(job, state, slopes.hidden), None
    if chosen.strategy == plan.SAVE_LOGITS:
        job = job._replace(student=_with_own_hidden(student, request.scored))
    return _attach(job, ops.forward(job, faults), None), None


def _with_own_hidden(student: Source, scored: Tensor | None) -> Linear:
    """Backward reads this copy. An ignored token's NaN would spoil the weight's gradient."""
    assert isinstance(student, Linear)
    hidden = student.layer.hidden
    hidden = hidden.clone() if scored is None else hidden.where(scored.unsqueeze(-1), 0)
    return student._replace(layer=student.layer._replace(hidden=hidden))


def _attach(job: Job, state: ForwardState, slopes: Tensor | None) -> Softmax:
    saved = _Saved(job, state._replace(softmax=for_backward(state.softmax)), slopes)
    found = _LinearStats.apply(saved, *inputs_of(job.student, job.request))
    return with_outputs(state.softmax, found)


class _Saved(NamedTuple):
    job: Job
    state: ForwardState
    slopes: Tensor | None


class _LinearStats(torch.autograd.Function):
    """Its inputs are those for which there are `Grads`."""

    @staticmethod
    def forward(ctx: Context[_Saved], saved: _Saved, *inputs: Tensor | None) -> Outputs:
        save(ctx, saved)
        return outputs(ctx, saved.state.softmax.stats)

    @staticmethod
    def backward(ctx: Context[_Saved], *arrived: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward(*arrived)
        if all([x is None for x in arrived]):  # noqa: C419
            return None, *Grads()
        grads, (job, state, slopes) = StatGrads(*arrived), restore(ctx)
        only_logprob = grads.logprob is not None and len(tensors_in(grads)) == 1
        if slopes is not None and only_logprob and not _private.functorch.is_batched(grads.logprob):
            return None, *Grads(hidden=_from_slopes(job, state, slopes, present(grads.logprob)))
        return None, *ops.backward(job, state, grads)


def _from_slopes(job: Job, state: ForwardState, slopes: Tensor, grad: Tensor) -> Tensor:
    """Another shard may train, so this makes the collectives that a backward pass would."""
    gradient = product(grad.contiguous().unsqueeze(-1), slopes)
    schedule = Schedule(job, job.plan.backward, state.scored)
    hidden_sum = HiddenSum(job, schedule, Faults())
    for chunk in schedule:
        hidden_sum.start(gradient, chunk)
    hidden_sum.finish(gradient)
    return gradient.to(rows_of(job.student).dtype)


_Dtypes = tuple[torch.dtype | None, ...]  # of the inputs that have a gradient


class _ZeroWithGradients(torch.autograd.Function):
    """Takes finished gradients, whose memory it takes over, and then their inputs."""

    @staticmethod
    def forward(ctx: Context[_Dtypes], gradients: Grads, *inputs: Tensor | None) -> Tensor:
        pairs = zip(inputs, gradients, strict=True)
        ctx.state = tuple([None if grad is None else present(x).dtype for x, grad in pairs])
        finished = tensors_in(gradients)
        ctx.save_for_backward(*finished)
        return finished[0].new_zeros(())

    @staticmethod
    def backward(ctx: Context[_Dtypes], scale: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward(scale)
        finished = iter(ctx.saved_tensors)
        return None, *[None if x is None else _scaled(next(finished), scale, x) for x in ctx.state]


def _scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Only now is the loss scale known, so only now may a gradient be rounded to fp16."""
    if _private.compiler.is_traced(gradient) or _private.functorch.is_batched(scale):
        return (gradient * scale).to(dtype)
    out = gradient.detach()
    if dtype != gradient.dtype or _private.autograd.backward_keeps_graph():
        out = memory.empty(gradient.shape, dtype, gradient.device)
    return torch.mul(gradient, scale, out=out)
