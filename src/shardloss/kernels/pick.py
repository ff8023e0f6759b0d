"""A few of each token's logits, from a stored class shard. That costs too little for a backend."""

import torch
from torch import Tensor

from shardloss._autograd import Context
from shardloss._derivatives import refuse_double_backward
from shardloss._ops import define
from shardloss.kernels import memory
from shardloss.kernels.contract import compute_dtype, locate
from shardloss.kernels.token_contract import NO_TARGET


def _zeros(values: Tensor, classes: Tensor, start: int) -> Tensor:
    return values.new_zeros(classes.shape, dtype=compute_dtype(values.dtype))


def _pick(values: Tensor, classes: Tensor, start: int) -> Tensor:
    picked = _zeros(values, classes, start)
    if values.numel():
        columns, held = locate(classes, start, values.shape[-1])
        picked.copy_(values.gather(-1, columns).where(held, 0))
    return picked


def _place(values: Tensor, classes: Tensor, start: int, grad: Tensor) -> Tensor:
    out = memory.empty_like(values).zero_()
    if values.numel():
        columns, held = locate(classes, start, values.shape[-1])
        out.scatter_add_(-1, columns, grad.where(held, 0).to(out.dtype))
    return out


def _columns_of_support(support: Tensor, targets: Tensor, start: int, columns: int) -> Tensor:
    targets, ids = targets.unsqueeze(-1), support.sort(-1).values
    before = torch.cat([targets, ids], -1)[..., :-1]
    ids = ids.masked_fill_((ids == before) | (ids == targets), NO_TARGET)
    found = torch.cat([targets, ids], -1).contiguous() - start
    return found.masked_fill_((found < 0) | (found >= columns), NO_TARGET)


_pick_op = define("pick", _pick, _zeros)
_place_op = define("place", _place, lambda values, *_: torch.empty_like(values))
# ``[..., 1 + K]``: the column of each token's target, and those of the other classes in `support`,
# each once. `NO_TARGET` stands for padding, a repeat, or a class of another shard.
columns_of_support = define(
    "columns_of_support",
    _columns_of_support,
    lambda support, *_: support.new_empty((*support.shape[:-1], 1 + support.shape[-1])),
)


def pick(values: Tensor, classes: Tensor, start: int) -> Tensor:
    """The `values` at ``[..., K]`` `classes`, and zero at those that are not in this shard."""
    picked: Tensor = _Pick.apply(values, classes, start)
    return picked


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context[int], values: Tensor, classes: Tensor, start: int) -> Tensor:
        ctx.save_for_backward(values, classes)
        ctx.state = start
        return _pick_op(values, classes, start)

    @staticmethod
    def backward(ctx: Context[int], grad: Tensor) -> tuple[Tensor, None, None]:
        refuse_double_backward(grad)
        values, classes = ctx.saved_tensors
        return _place_op(values, classes, ctx.state, grad), None, None
