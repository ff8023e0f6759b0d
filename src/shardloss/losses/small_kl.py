"""The forward KL between two small, plain CPU tensors, as one autograd node. See `small`."""

import math
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss.kernels.backends import is_small
from shardloss.softmax.source import refuse_double_backward

# The error of torch's own log-softmax grows with the row.
_MOST_CLASSES = 2048


def loss(student: Any, teacher: Any, reduction: str) -> Tensor | None:
    """None if the call needs the general path, which also judges bad arguments."""
    if not (
        (is_small(student) and is_small(teacher))
        and (student.shape == teacher.shape and student.shape[-1] <= _MOST_CLASSES)
        and (student.dtype == teacher.dtype and student.dtype.itemsize >= 4)
    ):
        return None
    logp, logq = student.detach().log_softmax(-1), teacher.detach().log_softmax(-1)
    q = logq.exp()
    terms = logq.sub_(logp).mul_(q)
    total = terms.sum()
    if not math.isfinite(total.item()):
        return None
    tokens = terms.numel() // terms.shape[-1] if reduction == "mean" else 1
    value = terms.sum(-1) if reduction == "none" else total.div_(tokens)
    result: Tensor = _attach(student, (value, logp, q, tokens))
    return result


class _SmallKL(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, student: Tensor, known: tuple[Tensor, Tensor, Tensor, int]) -> Tensor:
        value, logp, q, ctx.tokens = known
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(logp.exp_().sub_(q))
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        refuse_double_backward()
        factor = upstream.unsqueeze(-1) if upstream.dim() else upstream.item() / ctx.tokens
        return ctx.saved_tensors[0] * factor, None


_attach = _torch_private.direct_apply(_SmallKL)
