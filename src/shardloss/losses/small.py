"""`cross_entropy` and `nll_loss` with only torch's basic arguments, for small CPU inputs.

There an op costs more than its arithmetic, and an autograd node costs several ops, so the whole
loss is one node. It gives the general path's bits and sends the same messages, so each rank
chooses by what it holds itself.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._checks import FLOATS, is_dtensor
from shardloss.kernels.backends import is_small
from shardloss.kernels.columns import locate
from shardloss.kernels.contract import compute_dtype
from shardloss.losses.arguments import checked_indices
from shardloss.sharding.classes import ClassShard
from shardloss.sharding.faults import Faults
from shardloss.sharding.layout import Layout
from shardloss.softmax import one_target
from shardloss.softmax.inputs import open_stored
from shardloss.softmax.source import refuse_double_backward, wants_gradient


def serves(input: Any, target: Any, weight: Any, ignore_index: Any, class_dim: Any) -> bool:
    """Whether `loss` can take this call. Bad arguments are left to the general path."""
    if torch.compiler.is_compiling():
        return False
    local, tensors = input, [target] if weight is None else [target, weight]
    if is_dtensor(input):
        local = _torch_private.local_tensor(input)
        # Any other placement is redistributed, which needs autograd.
        if not (input.is_contiguous() and all(map(_is_usual, input.placements))):
            return False
        tensors = [_torch_private.local_tensor(x) if is_dtensor(x) else x for x in tensors]
    if not is_small(local):
        return False
    for tensor in tensors:
        if type(tensor) is not Tensor or not tensor.is_cpu:
            return False
    shape, class_dim = input.shape, 1 if class_dim is None else class_dim
    return (
        type(class_dim) is type(ignore_index) is int
        and class_dim in (-1, len(shape) - 1)
        and target.dtype == torch.int64
        and target.shape == shape[:-1]
        and (weight is None or _is_class_weight(weight, shape[-1]))
    )


def is_neutral(option: Any, neutral: int) -> bool:
    return type(option) in (float, int) and option == neutral


def _is_usual(placement: Any) -> bool:
    return bool(placement.is_replicate() or placement.is_shard())


def _is_class_weight(weight: Tensor, size: int) -> bool:
    return weight.shape == (size,) and weight.dtype in FLOATS and not weight.requires_grad


def loss(
    input: Any,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    *,
    softmax: bool,
) -> Tensor:
    """`cross_entropy`, or without `softmax`, `nll_loss`."""
    call = (target, weight, ignore_index, reduction, softmax, wants_gradient(input))
    result: Tensor = _apply(input, call)
    return result


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, call: tuple[Any, ...]) -> Tensor:
        target, weight, ignore_index, reduction, softmax, wanted = call
        if is_dtensor(input):
            source = open_stored(input, -1, None)
            values, layout, classes = source.values, source.layout, source.layout.classes
            target = layout.per_token("target", target)
            weight = None if weight is None else layout.per_class("weight", weight)
        else:
            values, layout, size = input, None, input.shape[-1]
            classes = ClassShard(0, size, size, (), Faults())
        dtype = compute_dtype(values.dtype)
        values = values if values.dtype == dtype else values.to(dtype)
        targets, columns, idle = _read_targets(target, ignore_index, classes)
        shares = None
        if weight is not None:
            shares = (weight if weight.dtype == dtype else weight.to(dtype)).take(columns)
            shares = shares if idle is None else shares.masked_fill_(idle, 0)

        slopes, unheld = None, idle
        if classes.axes:
            columns, held = locate(targets, classes.start, classes.columns)
            unheld = ~held
            logprob = values.gather(-1, columns).masked_fill_(unheld, 0)
            if softmax:
                picks = (targets, columns, unheld, logprob)
                logprob, slopes = one_target.of_shard(values, *picks, classes, wanted)
            else:
                logprob = classes.exchange([logprob], targets.squeeze(-1))[0].sum(0)
        elif softmax:
            logprob, slopes = one_target.of_whole_rows(values, columns, wanted)
        else:
            logprob = values.gather(-1, columns)
        losses = logprob.neg_() if shares is None else logprob.neg_().mul_(shares)
        total = losses.sum()
        # Only a row that is not finite needs more than a product to get a gradient of zero.
        mask = not math.isfinite(total.item())
        if idle is not None and (mask or shares is None):
            total = losses.masked_fill_(idle, 0).sum()

        result, count = losses.squeeze(-1).clone() if reduction == "none" else total, 1.0
        if reduction == "mean":
            result, count = _mean(total, losses.numel(), shares, idle, layout)
        if wanted:
            ctx.call = (layout, reduction, values.shape, input.dtype, count, mask)
            if softmax:
                ctx.save_for_backward(slopes, None, shares, idle)
            else:  # a copy, since the caller may refill `target` before backward
                ctx.save_for_backward(None, columns.clone(), shares, unheld)
        if layout is None:
            return classes.faults.settle(result)
        if reduction == "none":
            return layout.token_result(result)
        return (layout.partial_result if reduction == "sum" else layout.replicated_result)(result)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        refuse_double_backward()
        layout, reduction, shape, dtype, count, mask = ctx.call
        slopes, columns, shares, idle = ctx.saved_tensors
        if layout is not None:
            read = layout.per_token if reduction == "none" else layout.whole
            upstream = read("the gradient", upstream)
        factor: Any  # a Python number for as long as it is one number
        if reduction == "none":
            factor = upstream.unsqueeze(-1)
        elif _torch_private.is_batched(upstream):
            factor = upstream / count if count else torch.zeros_like(upstream)
            factor = factor.expand(*shape[:-1], 1)
        else:
            factor = upstream.item() / count if count else 0.0
        if shares is not None:
            if slopes is not None and type(factor) is float and math.isfinite(factor):
                idle = None  # their shares are zero
            factor = shares * factor
        if idle is not None:
            factor = torch.where(idle, upstream.new_zeros(()), factor)
        if slopes is not None:
            gradient = slopes * factor
            if mask:
                gradient.masked_fill_(torch.as_tensor(factor, dtype=slopes.dtype) == 0, 0)
        else:
            gradient = upstream.new_zeros(shape).scatter_(-1, columns, -factor)
        gradient = gradient if gradient.dtype == dtype else gradient.to(dtype)
        return gradient if layout is None else layout.like_logits(gradient), None


_apply = _torch_private.direct_apply(_Loss)


def _read_targets(
    target: Tensor, ignore_index: int, classes: ClassShard
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As ``[..., 1]``: the targets to send, their classes or 0, and which of them are ignored."""
    targets = target.unsqueeze(-1)
    some_idle, in_range = _survey(target, ignore_index, classes.size)
    if in_range and not some_idle:
        return targets, targets, None
    idle = targets == ignore_index
    if in_range and not classes.axes:
        return targets, targets.masked_fill(idle, 0), idle
    targets = checked_indices(classes, targets, ~idle)
    return targets, targets.clamp(min=0), idle


def _mean(
    total: Tensor, tokens: int, shares: Tensor | None, idle: Tensor | None, layout: Layout | None
) -> tuple[Tensor, float]:
    """The mean over all ranks, and its denominator."""
    dtype = total.dtype
    if shares is None:
        count = tokens - (0 if idle is None else idle.count_nonzero().item())
    else:
        divisor = shares.sum()
        count = divisor.item()
    if layout is not None and layout.token_axes:
        numbers = layout.sum_numbers(layout.token_axes, [total.item(), count])
        total, divisor = torch.tensor(numbers, dtype=dtype).unbind()
        return total / divisor, divisor.item()
    return total.div_(_constant(count, dtype) if shares is None else divisor), count


@functools.lru_cache(64)
def _constant(value: float, dtype: torch.dtype) -> Tensor:
    """An op converts a Python number on every call, which takes longer than the op."""
    return torch.tensor(value, dtype=dtype)


def _survey(target: Tensor, ignore_index: int, size: int) -> tuple[bool, bool]:
    """Whether some targets may be ignored, and whether the others are surely in range."""
    if target.dim() == 1 and target.numel() <= 64:  # then a set is quicker than an op
        classes = set(target.tolist())
        some_idle = ignore_index in classes
        classes.discard(ignore_index)
        return some_idle, not classes or (min(classes) >= 0 and max(classes) < size)
    low, high = (bound.item() for bound in target.aminmax())
    return low <= ignore_index <= high, low >= 0 and high < size
