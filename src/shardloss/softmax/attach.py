"""Makes finished statistics differentiable.

The forward pass runs outside autograd, so this function holds no collective and no side effect,
and torch.compile can trace it. It saves the inputs and a few numbers a token.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss.kernels.contract import Dense
from shardloss.softmax.source import refuse_double_backward, wants_gradient
from shardloss.softmax.statistics import Query, Stats, Summary, coefficients

# (inputs, wanted, query, sparse, coefficients, settings) -> a gradient for each input and then for
# the probability targets. `wanted` says which of those are needed.
Gradients = Callable[..., Sequence[Tensor | None]]


def attach(
    summary: Summary,
    query: Query,
    inputs: tuple[Tensor | None, ...],
    gradients: Gradients,
    settings: Any,
) -> Summary:
    """`summary`, with a backward that calls `gradients`. `settings` must hold no tensor."""
    dense = query.dense
    wanted = tuple(wants_gradient(tensor) for tensor in (*inputs, dense.probs))
    if not any(wanted):
        return summary
    constants = (query.softcap, dense.keep, dense.spread, query.entropy, wanted, settings)
    scale = None if query.scale is None else query.scale.detach()
    stats = _Attach.apply(
        gradients,
        constants,
        *summary.stats,
        summary.peak,
        summary.log_sum,
        summary.mass,
        query.targets,
        query.scored,
        scale,
        dense.class_weight,
        *inputs,
        dense.probs,
    )
    return summary._replace(stats=Stats(*stats))


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: Gradients, constants: Any, *tensors: Tensor | None) -> Any:
        ctx.gradients, ctx.constants = gradients, constants
        stats = Stats(*tensors[:4])  # type: ignore[arg-type]
        ctx.save_for_backward(stats.entropy, *tensors[4:])
        return tuple(None if value is None else value.clone() for value in stats)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        refuse_double_backward()
        softcap, keep, spread, with_entropy, wanted, settings = ctx.constants
        entropy, peak, log_sum, mass, targets, scored, scale, class_weight, *inputs, probs = (
            ctx.saved_tensors
        )
        dense = Dense(class_weight, None if probs is None else probs.detach(), keep, spread)
        query = Query(targets, scored, softcap, scale, dense, with_entropy)
        upstream = Stats(*grads)
        numbers = coefficients(peak, log_sum, mass, entropy, upstream)
        results = ctx.gradients(tuple(inputs), wanted, query, upstream.logprob, numbers, settings)
        return (None,) * 13 + tuple(results)
