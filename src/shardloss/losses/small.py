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
from shardloss.kernels.backends import NUMBA_MIN_ELEMENTS, requested_backend
from shardloss.kernels.columns import locate
from shardloss.kernels.contract import compute_dtype
from shardloss.losses.arguments import checked_indices
from shardloss.sharding.classes import ClassShard
from shardloss.sharding.faults import Faults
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
    if not (_torch_private.is_on_host(local) and 0 < local.numel() < NUMBA_MIN_ELEMENTS):
        return False
    for tensor in tensors:
        if type(tensor) is not Tensor or not tensor.is_cpu:
            return False
    shape, class_dim = input.shape, 1 if class_dim is None else class_dim
    return (
        type(class_dim) is type(ignore_index) is int
        and class_dim in (-1, len(shape) - 1)
        and len(shape) > 1
        and local.dtype in FLOATS
        and local.is_contiguous()
        and target.dtype == torch.int64
        and target.shape == shape[:-1]
        and (weight is None or _is_class_weight(weight, shape[-1]))
        and requested_backend() == "auto"
    )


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
        shape, dtype = values.shape, compute_dtype(values.dtype)
        values = values if values.dtype == dtype else values.to(dtype)

        targets = columns = target.unsqueeze(-1)
        idle = slopes = None
        if not _all_are_scored(target, ignore_index, classes.size):
            idle = targets == ignore_index
            targets = checked_indices(classes, targets, ~idle)
            columns = targets.clamp(min=0)
        shares = None if weight is None else weight.to(dtype).take(columns)
        if shares is not None and idle is not None:
            shares.masked_fill_(idle, 0)
        if classes.axes:
            columns, held = locate(targets, classes.start, classes.columns)

        if softmax and classes.axes:
            logprob, slopes = one_target.of_shard(values, targets, columns, held, classes, wanted)
        elif softmax:
            logprob, slopes = one_target.of_whole_rows(values, columns, wanted)
        else:
            logprob = values.gather(-1, columns)
            if classes.axes:
                sent = [logprob.masked_fill_(~held, 0)]
                logprob = classes.exchange(sent, targets.squeeze(-1))[0].sum(0)
        losses = logprob.neg_() if shares is None else logprob.neg_().mul_(shares)
        total = losses.sum()
        # Only a row that is not finite needs more than a product to get a gradient of zero.
        mask = not math.isfinite(total.item())
        if idle is not None:
            total = losses.masked_fill_(idle, 0).sum()

        result, count = losses.squeeze(-1).clone() if reduction == "none" else total, None
        if reduction == "mean":
            scored = losses.numel() - (0 if idle is None else idle.count_nonzero().item())
            count = scored if shares is None else shares.sum().item()
            if layout is not None and layout.token_axes:
                number, count = layout.sum_numbers(layout.token_axes, [total.item(), count])
                total = torch.tensor(number, dtype=dtype)
            divisor = _constant(count, dtype)
            result = total.div_(divisor)
        if wanted:
            ctx.call = (layout, reduction, shape, input.dtype, divisor if count else None, mask)
            if softmax:
                ctx.save_for_backward(slopes, None, shares, idle)
            else:  # a copy, since the caller may refill `target` before backward
                unheld = ~held if classes.axes else idle
                ctx.save_for_backward(None, columns.clone(), shares, unheld)
        if layout is None:
            return classes.faults.settle(result)
        if reduction == "none":
            return layout.token_result(result)
        return (layout.partial_result if reduction == "sum" else layout.replicated_result)(result)

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor, None]:
        refuse_double_backward()
        layout, reduction, shape, dtype, divisor, mask = ctx.call
        slopes, columns, shares, idle = ctx.saved_tensors
        if layout is not None:
            read = layout.per_token if reduction == "none" else layout.whole
            factor = read("the gradient", factor)
        if reduction == "none":
            factor = factor.unsqueeze(-1)
        elif reduction == "mean":
            factor = torch.zeros_like(factor) if divisor is None else factor / divisor
        if shares is not None:
            factor = factor * shares
        if idle is not None:
            factor = factor.masked_fill(idle, 0)
        if slopes is not None:
            gradient = slopes * factor
            if mask:
                gradient.masked_fill_(factor == 0, 0)
        else:
            gradient = factor.new_zeros(shape).scatter_(-1, columns, (-factor).expand_as(columns))
        gradient = gradient if gradient.dtype == dtype else gradient.to(dtype)
        return gradient if layout is None else layout.like_logits(gradient), None


_apply = _torch_private.direct_apply(_Loss)


@functools.lru_cache(64)
def _constant(value: float, dtype: torch.dtype) -> Tensor:
    """An op converts a Python number on every call, which takes longer than the op."""
    return torch.tensor(value, dtype=dtype)


def _all_are_scored(target: Tensor, ignore_index: int, size: int) -> bool:
    few = target.dim() == 1 and target.numel() <= 64  # then a list is quicker than an op
    values = target.tolist() if few else [bound.item() for bound in target.aminmax()]
    low, high = min(values), max(values)
    return low >= 0 and high < size and not low <= ignore_index <= high
