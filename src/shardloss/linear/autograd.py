"""Joins the loop to autograd: with three matmuls where it can, and otherwise with four."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _private
from shardloss._checks import refuse_double_backward, wants_gradient
from shardloss.kernels import memory
from shardloss.linear import loop
from shardloss.linear.layer import Layer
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
    # A function cannot cross into the loop's op, and a logit-sized gradient is not worth holding.
    traced_function = not isinstance(upstream, Stats) and _private.is_traced(student.hidden)
    logit_sized = student.weight is None or wants_gradient(request.soft.probs)
    if upstream is None or traced_function or logit_sized or not any(wanted):
        stats, _ = loop.run(student, teacher, request, faults, Stats(), Stats(), loop.NO_GRADIENTS)
        return _attach(stats, student, teacher, request) if any(wanted) else stats, None
    stats, gradients = loop.run(student, teacher, request, faults, Stats(), upstream, wanted)
    pairs = [(x, g) for x, g in zip(student.tensors, gradients, strict=False) if g is not None]
    return stats, _ZeroWithGradients.apply(*[x for x, _ in pairs], *[g for _, g in pairs])


def _from_logits_made_again(
    upstream: Stats,
    wanted: Sequence[bool],
    stats: Stats,
    student: Layer,
    teacher: Layer,
    request: Request,
) -> list[Tensor | None]:
    return loop.run(student, teacher, request, Faults(), stats, upstream, wanted)[1]


_attach = with_backward(
    _from_logits_made_again,
    *("student_hidden", "student_weight", "student_bias", "request_soft_probs"),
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
        refuse_double_backward()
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
