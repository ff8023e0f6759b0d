"""From local per-token losses to the result. Numerator and denominator meet once, at the end."""

from collections.abc import Callable

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._checks import check_choice, check_number
from shardloss.losses.step_mean import Counting, StepMean
from shardloss.sharding.layout import Layout

Normalizer = float | Tensor | StepMean | None


def check_reduction(reduction: str, normalizer: Normalizer) -> None:
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    if normalizer is None:
        return
    if reduction != "mean":
        raise ValueError(
            f"normalizer replaces the denominator of a mean, but reduction is {reduction!r}; "
            "use reduction='mean' or drop normalizer"
        )
    if not isinstance(normalizer, (Tensor, StepMean)):
        check_number("normalizer", normalizer)
    elif isinstance(normalizer, Tensor) and normalizer.numel() != 1:
        raise ValueError(f"normalizer must have one element, got shape {tuple(normalizer.shape)}")


def reduce(
    layout: Layout,
    reduction: str,
    normalizer: Normalizer,
    shares: Tensor,
    counting: Counting,
    losses: Callable[[], Tensor],
    summed_losses: Callable[[], Tensor],
) -> Tensor:
    """Call `losses` or `summed_losses`, and finish the reduction.

    `shares` holds each local token's part of the mean's denominator, and `counting` says why.
    """
    if reduction == "none":
        return layout.token_result(losses())
    total = summed_losses()
    if reduction == "sum":
        return layout.partial_result(total)
    if normalizer is None or isinstance(normalizer, StepMean):
        total, count = layout.sum_over_tokens([total, shares.sum()])
        if normalizer is not None:
            return normalizer._finish(layout, counting, total, count)
        return layout.replicated_result(_divide(total, count))
    (total,) = layout.sum_over_tokens([total])
    if not isinstance(normalizer, Tensor):
        return layout.replicated_result(total / normalizer)
    count = layout.whole("normalizer", normalizer).reshape(()).to(total)
    return layout.replicated_result(_divide(total, count))


def _divide(total: Tensor, count: Tensor) -> Tensor:
    """As in torch, a mean over nothing is NaN and its gradient is zero."""
    if _torch_private.is_on_host(count) and count.item():
        return total / count
    empty = count == 0
    return torch.where(empty, total.detach() / count.detach(), total / (count + empty))
