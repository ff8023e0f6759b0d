"""A few of each token's logits, made from those rows of the weight with no dense matmul."""

from typing import Any

import torch
from torch import Tensor

from shardloss._derivatives import refuse_double_backward, savable
from shardloss.kernels import rows
from shardloss.linear.layer import Layer
from shardloss.sharding import collectives


def pick(layer: Layer, columns: Tensor, backend: str) -> Tensor:
    """The logits at this shard's ``[..., K]`` `columns`, and zero at a negative one."""
    picked = []
    for term in layer.terms():
        hidden, weight, bias, _ = term.tensors
        settings = (layer.precision, layer.reduce_axes, backend)
        picked.append(_Pick.apply(hidden, weight, bias, columns, *settings))
    return sum(picked[1:], picked[0])  # type: ignore[no-any-return]


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        columns: Tensor,
        precision: torch.dtype,
        axes: collectives.Axes,
        backend: str,
    ) -> Any:
        if any(ctx.needs_input_grad):
            operands = [None if x is None else savable(x) for x in (hidden, weight, bias)]
            ctx.save_for_backward(*operands, columns)
        ctx.precision, ctx.axes, ctx.backend = precision, axes, backend
        return rows.logits(hidden, weight, bias, columns, precision, backend)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        refuse_double_backward(grad)
        hidden, weight, bias, columns = ctx.saved_tensors
        for_hidden = for_weight = for_bias = None
        if ctx.needs_input_grad[0]:
            part = rows.for_hidden(grad, weight, columns, ctx.precision, ctx.backend)
            for_hidden = collectives.all_reduce(part, ctx.axes).to(hidden.dtype)
        if ctx.needs_input_grad[1]:
            rounded = hidden.to(ctx.precision)
            for_weight = rows.for_weight(grad, rounded, weight, columns, ctx.backend)
        if ctx.needs_input_grad[2]:  # a bias is a weight, on a feature that is always one
            ones, column = bias.new_ones((*hidden.shape[:-1], 1)), bias.unsqueeze(1)
            for_bias = rows.for_weight(grad, ones, column, columns, ctx.backend).squeeze(1)
        return for_hidden, for_weight, for_bias, None, None, None, None
