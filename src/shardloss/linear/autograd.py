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
from shardloss.linear.buffer import GradBuffer
from shardloss.linear.gradients import Grads, inputs_of
from shardloss.linear.hidden_sum import HiddenSum
from shardloss.linear.layer import Source, rows_of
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
    buffer: GradBuffer | None,
) -> tuple[Softmax, Tensor | None]:
    """Differentiable statistics; or constant ones, and a zero to add to their losses' sum.

    `sum_grads` are the gradients of that sum, if there is one. What arrives for a sum is one
    number, so each chunk can then finish its gradients, and backward only scales them.
    """
    inputs = inputs_of(student, request)
    needs_grad = NeedsGrad(*[wants_gradient(x) for x in inputs])
    traced = _private.compiler.is_traced(rows_of(student))
    # A function cannot cross into an op. And a compiler gives every statistic a gradient, so
    # slopes would go unused.
    can_finish = isinstance(sum_grads, StatGrads) or not traced
    sizes = Sizes(student, teacher, request)
    chosen = plan.choose(sizes, needs_grad, summed=sum_grads is not None, can_finish=can_finish)
    job = Job(student, teacher, request, needs_grad, chosen)
    buffer = None if traced else buffer
    parameter = None if buffer is None else buffer.parameter

    if chosen.strategy == plan.NO_GRAD:
        return ops.forward(job, faults).softmax, None
    if chosen.strategy == plan.GRAD_IN_FORWARD:
        state, gradients = ops.forward_and_grad(job, faults, present(sum_grads))
        return state.softmax, _ZeroWithGradients.apply(gradients, buffer, parameter, *inputs)
    if chosen.strategy == plan.SAVE_SLOPES:
        ones = (request.targets != NO_TARGET).to(compute_dtype(sizes.operand))
        state, slopes = ops.forward_and_grad(job, faults, StatGrads(logprob=ones))
    else:
        state, slopes = ops.forward(job, faults), Grads()
    saved = _Saved(job, state._replace(softmax=for_backward(state.softmax)), slopes.hidden, buffer)
    return with_outputs(state.softmax, _LinearStats.apply(saved, parameter, *inputs)), None


class _Saved(NamedTuple):
    job: Job
    state: ForwardState
    slopes: Tensor | None
    buffer: GradBuffer | None


class _LinearStats(torch.autograd.Function):
    """Its inputs are the buffer's parameter, and those for which there are `Grads`."""

    @staticmethod
    def forward(ctx: Context[_Saved], saved: _Saved, *inputs: Tensor | None) -> Outputs:
        save(ctx, saved)
        return outputs(ctx, saved.state.softmax.stats)

    @staticmethod
    def backward(ctx: Context[_Saved], *arrived: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward(*arrived)
        if all([x is None for x in arrived]):  # noqa: C419
            return None, None, *Grads()
        grads, (job, state, slopes, buffer) = StatGrads(*arrived), restore(ctx)
        only_logprob = grads.logprob is not None and len(tensors_in(grads)) == 1
        if slopes is not None and only_logprob and not _private.functorch.is_batched(grads.logprob):
            hidden = _from_slopes(job, state, slopes, present(grads.logprob))
            return None, None, *Grads(hidden=hidden)
        if buffer is None or not buffer.is_open():
            return None, None, *ops.backward(job, state, grads, None)
        found = ops.backward(job, state, grads, buffer)
        return None, buffer.close(present(found.weight)), *found._replace(weight=None)


def _from_slopes(job: Job, state: ForwardState, slopes: Tensor, grad: Tensor) -> Tensor:
    """Another shard may train, so this makes the collectives that a backward pass would."""
    gradient = product(grad.contiguous().unsqueeze(-1), slopes)
    schedule = Schedule(job, job.plan.backward, state.scored)
    hidden_sum = HiddenSum(job, schedule, Faults())
    for chunk in schedule:
        hidden_sum.start(gradient, chunk)
    hidden_sum.finish(gradient)
    return gradient.to(rows_of(job.student).dtype)


class _Finished(NamedTuple):
    gradients: Grads
    dtypes: tuple[torch.dtype | None, ...]  # of their inputs
    buffer: GradBuffer | None


class _ZeroWithGradients(torch.autograd.Function):
    """Takes finished gradients, whose memory it takes over, and the inputs of `_LinearStats`."""

    @staticmethod
    def forward(
        ctx: Context[_Finished],
        gradients: Grads,
        buffer: GradBuffer | None,
        parameter: Tensor | None,
        *inputs: Tensor | None,
    ) -> Tensor:
        dtypes = tuple([None if x is None else x.dtype for x in inputs])
        save(ctx, _Finished(gradients, dtypes, buffer))
        return tensors_in(gradients)[0].new_zeros(())

    @staticmethod
    def backward(ctx: Context[_Finished], scale: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward(scale)
        gradients, dtypes, buffer = restore(ctx)
        for_parameter = None
        if buffer is not None and buffer.is_open():
            own, total = present(gradients.weight), buffer.tensor
            total = _scaled(own, scale, own.dtype) if total is None else total.addcmul_(own, scale)
            for_parameter, gradients = buffer.close(total), gradients._replace(weight=None)
        pairs = zip(gradients, dtypes, strict=True)
        scaled = [None if x is None else _scaled(x, scale, present(dtype)) for x, dtype in pairs]
        return None, None, for_parameter, *scaled


def _scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Only now is the loss scale known, so only now may a gradient be rounded to fp16."""
    if _private.compiler.is_traced(gradient) or _private.functorch.is_batched(scale):
        return (gradient * scale).to(dtype)
    out = gradient.detach()
    if dtype != gradient.dtype or _private.autograd.backward_keeps_graph():
        out = memory.empty(gradient.shape, dtype, gradient.device)
    return torch.mul(gradient, scale, out=out)
