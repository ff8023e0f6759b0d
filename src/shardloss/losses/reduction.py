"""The reduction that every loss ends in."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss import _private
from shardloss._derivatives import allow_first_order_only
from shardloss.kernels import ops
from shardloss.losses.arguments import Call, Tokens
from shardloss.means import observed
from shardloss.means.step_mean import Counting, Scored, StepMean
from shardloss.sharding.layout import Layout


class Term(NamedTuple):
    """A token's loss is the sum of ``values * weights * factor`` over the terms."""

    values: Tensor
    weights: Tensor | None = None
    factor: float = 1.0


def token_losses(terms: list[Term]) -> Tensor:
    parts = [x if weights is None else x * (weights * factor) for x, weights, factor in terms]
    return sum(parts[1:], parts[0])


def reduce(
    call: Call,
    layout: Layout,
    tokens: Tokens,
    terms: list[Term],
    zero: Tensor | None = None,
) -> Tensor:
    """Their mean or sum. `zero` carries gradients of the sum."""
    if tokens.weight.requires_grad or _private.is_transforming():  # a compiler fuses this itself
        total, divided = token_losses(terms).sum(), False
    else:
        alone = call.normalizer is None and not layout.token_axes and zero is None
        divided, parts = alone and call.reduction == "mean", []
        settings = (tokens.share if divided else None, layout.backend)
        for values, weights, factor in terms:
            scored = None if weights is None else tokens.scored  # a function has selected already
            parts.append(_WeightedSum.apply(values, scored, weights, factor, *settings))
        total = sum(parts[1:], parts[0])
    if zero is not None:  # then the statistics are constants
        allow_first_order_only(total)
        total = total + zero
    if call.reduction == "sum":
        return layout.partial_result(observed.mean_of(total, None))
    if divided:
        return layout.replicated_result(observed.mean_of(total, tokens.share))
    return _mean(call, layout, tokens, total)


class _WeightedSum(torch.autograd.Function):
    """`ops.weighted_sum`, with a gradient for its values alone."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, scored: Tensor | None, *rest: Any) -> Any:
        result, slopes = ops.weighted_sum(values, *rest)
        ctx.save_for_backward(slopes, scored)
        return result

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        slopes, scored = ctx.saved_tensors
        gradient = slopes * upstream
        # An ignored token's slope is zero, which an infinite loss scale must not turn into NaN.
        return gradient if scored is None else gradient.where(scored, slopes), *[None] * 5


def _mean(call: Call, layout: Layout, tokens: Tokens, total: Tensor) -> Tensor:
    """Numerator and denominator are summed apart, and meet once."""
    normalizer = call.normalizer
    if normalizer is None or isinstance(normalizer, StepMean):
        total, count = layout.sum_over(layout.token_axes, [total, tokens.share.sum()])
        if normalizer is not None:
            return normalizer._finish(layout, _scored(call, layout, tokens, total, count))
    else:
        (total,) = layout.sum_over(layout.token_axes, [total])
        if not isinstance(normalizer, Tensor):
            return layout.replicated_result(observed.mean_of(total / normalizer, normalizer))
        count = layout.whole("normalizer", normalizer).reshape(())
        # A blocking copy would wait for the device. With none, the caller could change it.
        count = count.to(total, non_blocking=count.is_cpu, copy=True)
    # As in torch, a mean over nothing is NaN and its gradient is zero.
    some = count.bool()
    count = count.where(some, count.detach()) if count.requires_grad else count
    mean = total.where(some, total.detach()) / count
    return layout.replicated_result(observed.mean_of(mean, count))


def _scored(call: Call, layout: Layout, tokens: Tokens, total: Tensor, count: Tensor) -> Scored:
    one_index = tokens.targets.dim() == len(layout.token_shape)
    ignored = call.ignore_index if one_index else None
    counting = Counting(ignored, tokens.class_weight, call.token_weight is not None)
    targets = tokens.targets if one_index else tokens.share != 0
    given = call.token_weight if call.target is None else call.target
    return Scored(total, count.detach(), counting, call.kind, targets, given)
