"""The last step: the reduction that every loss ends in."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardloss import _private
from shardloss._autograd import Context, restore, save
from shardloss._derivatives import allow_first_order_only
from shardloss.kernels import ops
from shardloss.losses.call import Call
from shardloss.losses.tokens import Tokens, Weights, only_scored
from shardloss.means import observed
from shardloss.means.step_mean import Counting, Scored, StepMean
from shardloss.sharding.layout import Layout


class Term(NamedTuple):
    """A token's loss is the sum of ``values * weights * factor`` over the terms.

    Values with no weights are weighted already, and zero where a token is not scored.
    """

    values: Tensor
    weights: Tensor | None = None
    factor: float = 1.0


def reduce(
    terms: list[Term],
    call: Call,
    layout: Layout,
    tokens: Tokens,
    weights: Weights,
    zero: Tensor | None = None,
) -> Tensor:
    """The placed result. It raises any fault, now that all ranks know of it.

    `zero` carries gradients of the sum.
    """
    reduction, normalizer = call.options.reduction, call.options.normalizer
    scored = None if terms[0].weights is None else tokens.scored
    if reduction == "none":
        return layout.token_result(only_scored(_token_losses(terms), scored))
    if (
        weights.token.requires_grad or _private.compiler.is_transforming()
    ):  # a compiler fuses this itself
        total, divided = _token_losses(terms).sum(), False
    else:
        alone = normalizer is None and not layout.token_axes and zero is None
        divided = alone and reduction == "mean"
        shares = weights.share if divided else None
        parts = [_WeightedSum.apply(x.values, x, scored, shares, layout.backend) for x in terms]
        total = sum(parts[1:], parts[0])
    if zero is not None:  # then the statistics are constants
        allow_first_order_only(total)
        total = total + zero
    if reduction == "sum":
        return layout.partial_result(observed.mean_of(total, None))
    if divided:
        return layout.replicated_result(observed.mean_of(total, weights.share))
    return _mean(call, layout, tokens, weights.share, total)


def _token_losses(terms: list[Term]) -> Tensor:
    parts = [x if weights is None else x * (weights * factor) for x, weights, factor in terms]
    return sum(parts[1:], parts[0])


_Saved = tuple[Tensor, Tensor | None]


class _WeightedSum(torch.autograd.Function):
    """`ops.weighted_sum`, with a gradient for its values alone."""

    @staticmethod
    def forward(
        ctx: Context[_Saved],
        values: Tensor,
        term: Term,
        scored: Tensor | None,
        shares: Tensor | None,
        backend: str,
    ) -> Tensor:
        result, slopes = ops.weighted_sum(backend, values, term.weights, term.factor, shares)
        save(ctx, (slopes, scored))
        return result

    @staticmethod
    def backward(ctx: Context[_Saved], grad: Tensor) -> tuple[Tensor, None, None, None, None]:
        slopes, scored = restore(ctx)
        gradient = slopes * grad
        # An ignored token's slope is zero, which an infinite loss scale must not turn into NaN.
        gradient = gradient if scored is None else gradient.where(scored, slopes)
        return gradient, None, None, None, None


def _mean(call: Call, layout: Layout, tokens: Tokens, share: Tensor, total: Tensor) -> Tensor:
    """Numerator and denominator are summed apart, and meet once."""
    normalizer = call.options.normalizer
    if normalizer is None or isinstance(normalizer, StepMean):
        total, count = layout.sum_over(layout.token_axes, [total, share.sum()])
        if normalizer is not None:
            return normalizer._finish(layout, _scored(call, tokens, share, total, count))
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


def _scored(call: Call, tokens: Tokens, share: Tensor, total: Tensor, count: Tensor) -> Scored:
    one_index = tokens.targets.dim() == share.dim()
    ignored = call.options.ignore_index if one_index else None
    counting = Counting(ignored, tokens.class_weight, call.options.token_weight is not None)
    targets = tokens.targets if one_index else share != 0
    given = call.options.token_weight if call.target is None else call.target
    return Scored(total, count.detach(), counting, call.kind, targets, given)
