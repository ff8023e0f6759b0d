"""Joins the loop to autograd, in the way that the plan calls for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _private
from shardloss._checks import wants_gradient
from shardloss._derivatives import refuse_double_backward
from shardloss.kernels import memory
from shardloss.linear import frozen, loop, plan
from shardloss.linear.layer import Layer
from shardloss.linear.projection import Kept
from shardloss.linear.schedule import ScoredRows
from shardloss.sharding.faults import Faults
from shardloss.softmax.gradient import with_backward
from shardloss.softmax.statistics import Request, Stats


def read(
    student: Layer, teacher: Layer, request: Request, faults: Faults, upstream: loop.Upstream | None
) -> tuple[Stats, Tensor | None]:
    """Differentiable statistics; or constant ones, and a zero to add to their losses' sum.

    `upstream` is the gradient of that sum, if there is one. What arrives for a sum is one number,
    so each chunk can then finish its gradients, and backward only scales them.
    """
    wanted = [wants_gradient(tensor) for tensor in (*student.tensors, request.soft.probs)]
    # Class shards cut their tokens alike, whichever of them are frozen or under `no_grad`.
    trains = wanted[1] or bool(request.classes.axes)
    # A logit-sized gradient is not worth holding, and a function cannot cross into the loop's op.
    summed = upstream is not None and student.weight is not None and not wanted[-1]
    summed = summed and (trains or any(wanted))
    can_finish = isinstance(upstream, Stats) or not _private.is_traced(student.hidden)
    sizes = loop.sizes_of(student, teacher, request)
    chosen = plan.choose(sizes, summed, trains, can_finish)
    if chosen.mode == plan.KEPT and not any(wanted):
        blocks = plan.choose(sizes, False, False, False)  # one message too, and it keeps nothing
        chosen = blocks if sizes.tiles_by_classes(blocks.workspace_bytes) else chosen
    if chosen.mode == plan.KEPT:
        # Backward reads this copy. An ignored token's NaN would spoil the weight's gradient.
        hidden, scored = student.hidden, request.scored
        hidden = hidden.clone() if scored is None else hidden.where(scored.unsqueeze(-1), 0)
        student = Layer(hidden, *student[1:])
    job = loop.Job(student, teacher, request, chosen)
    if upstream is None and frozen.may_serve(job, wanted):
        found, slopes = frozen.forward(job, faults, wanted)
        return _attach(*found, slopes, *job) if any(wanted) else found.stats, None
    if chosen.mode != plan.AT_ONCE or not any(wanted):
        found, _ = loop.run(job, faults, loop.Found(), Stats(), loop.NO_GRADIENTS)
        return _attach(*found, None, *job) if any(wanted) else found.stats, None
    found, gradients = loop.run(job, faults, loop.Found(), upstream, wanted)
    pairs = [(x, g) for x, g in zip(student.tensors, gradients, strict=False) if g is not None]
    return found.stats, _ZeroWithGradients.apply(*[x for x, _ in pairs], *[g for _, g in pairs])


def _in_backward(
    upstream: Stats,
    wanted: Sequence[bool],
    stats: Stats,
    kept: Kept,
    scored: ScoredRows,
    slopes: Tensor | None,
    student: Layer,
    teacher: Layer,
    request: Request,
    chosen: plan.Plan,
) -> list[Tensor | None]:
    job = loop.Job(student, teacher, request, chosen)
    if slopes is not None and frozen.suffices(upstream):
        return [frozen.backward(job, scored, slopes, upstream.logprob), *[None] * 4]
    return loop.run(job, Faults(), loop.Found(stats, kept, scored), upstream, wanted)[1]


_attach = with_backward(
    _in_backward, *[f"student_{name}" for name in Layer._fields[:4]], "request_soft_probs"
)


class _ZeroWithGradients(torch.autograd.Function):
    """Takes some inputs and then their finished gradients, whose memory it takes over."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        inputs, gradients = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
        ctx.dtypes = tuple(tensor.dtype for tensor in inputs)
        ctx.traced = _private.is_traced(inputs[0])
        ctx.save_for_backward(*gradients)
        return gradients[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        refuse_double_backward(upstream)
        results = []
        # Only now is the loss scale known, so only now may a gradient be rounded to fp16.
        for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True):
            if ctx.traced or _private.is_batched(upstream):
                results.append((gradient * upstream).to(dtype))
                continue
            out = gradient.detach()
            if dtype != gradient.dtype or _private.backward_keeps_graph():
                out = memory.empty(gradient.shape, dtype, gradient.device)
            results.append(torch.mul(gradient, upstream, out=out))
        return (*results, *[None for _ in results])
