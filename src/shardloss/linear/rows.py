"""A few of each token's logits, made from those rows of the weight with no dense matmul."""

from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._autograd import Context, restore, save
from shardloss._derivatives import refuse_double_backward
from shardloss._records import present
from shardloss.kernels import rows
from shardloss.linear.layer import Linear
from shardloss.sharding import collectives


def pick(source: Linear, columns: Tensor, backend: str) -> Tensor:
    """The logits at this shard's ``[..., K]`` `columns`, and zero at a negative one."""
    picked: list[Tensor] = []
    for term in source.layer.terms():
        saved = _Saved(source._replace(layer=term), columns, backend)
        picked.append(_Pick.apply(saved, term.hidden, term.weight, term.bias))
    return sum(picked[1:], picked[0])


class _Saved(NamedTuple):
    source: Linear
    columns: Tensor
    backend: str


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context[_Saved], saved: _Saved, hidden: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        if any(ctx.needs_input_grad):
            save(ctx, saved)
        source, columns, backend = saved
        return rows.logits(hidden, weight, bias, columns, source.precision, backend)

    @staticmethod
    def backward(ctx: Context[_Saved], grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward(grad)
        source, columns, backend = restore(ctx)
        _, wants_hidden, wants_weight, wants_bias = ctx.needs_input_grad
        hidden, weight = source.layer.hidden, source.layer.weight
        for_hidden = for_weight = for_bias = None
        if wants_hidden:
            part = rows.for_hidden(grad, weight, columns, source.precision, backend)
            for_hidden = collectives.all_reduce(part, source.reduce_axes).to(hidden.dtype)
        if wants_weight:
            rounded = hidden.to(source.precision)
            for_weight = rows.for_weight(grad, rounded, weight, columns, backend)
        if wants_bias:  # a bias is a weight, on a feature that is always one
            bias = present(source.layer.bias)
            ones = bias.new_ones((*hidden.shape[:-1], 1))
            for_bias = rows.for_weight(grad, ones, bias.unsqueeze(1), columns, backend).squeeze(1)
        return None, for_hidden, for_weight, for_bias
