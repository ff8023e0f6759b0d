"""The statistics of a few whole, finite rows on the CPU, as one autograd node.

This is the arithmetic of the torch backend and `statistics`, less the steps that only shards and
infinities need, so it gives the same bits in a third of the ops.
"""

import math
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss.kernels.backends import is_small
from shardloss.kernels.contract import compute_dtype
from shardloss.kernels.torch_backend import row_peaks, row_sums
from shardloss.sharding.classes import ClassShard
from shardloss.softmax.source import only_scored, refuse_double_backward
from shardloss.softmax.statistics import Query, Stats, Summary


def summary(values: Tensor, query: Query, classes: ClassShard) -> Summary | None:
    """Differentiable statistics, or None if these logits or this query need the kernels."""
    if not (
        is_small(values)
        and (not classes.axes and classes.size == values.shape[-1])
        and (query.softcap is None and query.dense.probs is None and query.targets.shape[-1] <= 1)
    ):
        return None
    logits = values.detach().to(compute_dtype(values.dtype))
    peak, top = row_peaks(logits)
    scale = None if query.scale is None else query.scale.detach().unsqueeze(-1)
    centred = logits - peak
    centred = centred if scale is None else centred.mul_(scale)
    if not math.isfinite(centred.sum().item()):
        return None
    exps = centred.exp().scatter_(-1, top, 0)
    rest = row_sums(exps)
    peak, log_sum = peak.squeeze(-1), rest.log1p()
    logsumexp = entropy = dense = weights = mass = None
    if query.logsumexp:
        # An ignored row's may be so large that its square would give a NaN gradient.
        scaled = peak if scale is None else peak * scale.squeeze(-1)
        logsumexp = only_scored(scaled + log_sum, query.scored)
    if query.entropy:
        entropy = log_sum - row_sums(exps.mul_(centred)).div_(rest.add_(1))
    if query.dense.used:
        weights = logits.new_full(logits.shape[-1:], query.dense.spread)
        if query.dense.class_weight is not None:
            weights.mul_(query.dense.class_weight)
        mass = row_sums(weights.expand_as(logits))
        dense = row_sums(weights * centred).sub_(mass * log_sum)
    logp, columns = centred.sub_(log_sum.unsqueeze(-1)), query.targets.clamp(min=0)
    stats = _attach(values, (logsumexp, entropy, dense), (logp, columns, scale, weights, mass))
    return Summary(Stats(*stats), peak, log_sum, mass, top.squeeze(-1) if query.argmax else None)


class _SmallRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, stats: tuple[Any, ...], saved: tuple[Any, ...]) -> Any:
        (logp, columns, *_), entropy = saved, stats[1]
        ctx.set_materialize_grads(False)
        # A copy of the entropy, which the caller may write to.
        ctx.save_for_backward(*saved, None if entropy is None else entropy.clone())
        return logp.gather(-1, columns), *stats

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        refuse_double_backward()
        sparse, a, for_entropy, c = gradients  # named as in `kernels.contract`
        logp, columns, scale, weights, mass, entropy = ctx.saved_tensors
        p = logp.exp()
        if sparse is None or not columns.shape[-1]:
            gradient = torch.zeros_like(p)
        else:
            sparse = -sparse
            at_targets = logp.gather(-1, columns).expm1_() * sparse
            gradient = (p * sparse).scatter_(-1, columns, at_targets)
        for upstream, value in ((for_entropy, entropy), (c, mass)):
            if upstream is not None:
                a = -(upstream * value) if a is None else a - upstream * value
        if a is not None:  # out of place, since the gradients may be batched
            gradient = gradient.addcmul(p, a.unsqueeze(-1))
        if for_entropy is not None:
            gradient = gradient.addcmul(p.mul_(logp), for_entropy.unsqueeze(-1), value=-1)
        if c is not None:
            gradient = gradient.addcmul(weights, c.unsqueeze(-1))
        return gradient if scale is None else gradient.mul_(scale), None, None


_attach = _torch_private.direct_apply(_SmallRows)
