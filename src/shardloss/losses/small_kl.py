"""The forward KL between two small, plain CPU tensors, as one autograd node. See `small`."""

import math
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss.kernels.backends import is_small
from shardloss.softmax.one_target import log_softmax
from shardloss.softmax.source import refuse_double_backward


def loss(student: Any, teacher: Any, reduction: str) -> Tensor | None:
    """None if the call needs the general path, which also judges bad arguments."""
    if not (
        (is_small(student) and is_small(teacher) and student.shape == teacher.shape)
        and (student.dtype == teacher.dtype and student.dtype.itemsize >= 4)
    ):
        return None
    logs = log_softmax(torch.stack([student.detach(), teacher.detach()]))
    (logp, logq), (p, q) = logs.unbind(), logs.exp().unbind()
    losses = logq.sub_(logp).mul_(q).sum(-1)
    total = losses.sum()
    if not math.isfinite(total.item()):
        return None
    count = losses.numel() if reduction == "mean" else 1
    value = losses if reduction == "none" else total / count
    result: Tensor = _attach(student, (value, p, q, count))
    return result


class _SmallKL(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, student: Tensor, known: tuple[Tensor, Tensor, Tensor, int]) -> Tensor:
        value, p, q, ctx.count = known
        if ctx.needs_input_grad[0]:
            ctx.save_for_backward(p - q)
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        refuse_double_backward()
        factor = upstream.unsqueeze(-1) if upstream.dim() else upstream / ctx.count
        return ctx.saved_tensors[0] * factor, None


_attach = _torch_private.direct_apply(_SmallKL)
