"""The log-probability of one target a token, with its gradient, in as few ops as possible.

This is the arithmetic of the torch backend and `statistics`, less the terms that would be zero, so
it gives the same bits. Per-token values are ``[..., 1]``, and `columns` are the targets' own.
"""

import torch
from torch import Tensor

from shardloss.kernels.torch_backend import row_peaks, row_sums
from shardloss.sharding.classes import ClassShard
from shardloss.softmax.statistics import add_shards


def log_softmax(logits: Tensor) -> Tensor:
    """torch's own would round away a confident token's tiny log-probability."""
    peak, top = row_peaks(logits)
    logp = logits - peak
    return logp.sub_(row_sums(logp.exp().scatter_(-1, top, 0), keepdim=True).log1p_())


def of_whole_rows(logits: Tensor, columns: Tensor, slopes: bool) -> tuple[Tensor, Tensor | None]:
    """The log-probabilities and, if `slopes`, the gradient of their negatives for `logits`."""
    logp = log_softmax(logits)
    logprob = logp.gather(-1, columns)
    return logprob, logp.exp_().scatter_(-1, columns, logprob.expm1()) if slopes else None


def of_shard(
    logits: Tensor,
    targets: Tensor,
    columns: Tensor,
    unheld: Tensor,
    picked: Tensor,
    classes: ClassShard,
    slopes: bool,
) -> tuple[Tensor, Tensor | None]:
    """`of_whole_rows`, for a class shard. `picked` is its target logit, or 0 if `unheld`."""
    peak, top = row_peaks(logits)
    exps = (logits - peak.clamp(min=torch.finfo(peak.dtype).min)).exp_()  # it may be all -inf
    rest = row_sums(exps.scatter_(-1, top, 0), keepdim=True)
    (shards,) = classes.exchange([torch.stack([peak, rest, picked])], targets)
    peaks, rests, picked = shards.unbind(1)
    peak, top = peaks.max(0, True)
    parts = (rests + 1).mul_((peaks - peak).exp_()).scatter_(0, top, rests.gather(0, top))
    peak, log_sum = peak.squeeze(0), add_shards(parts).log1p_()
    logprob = picked.sum(0).sub_(peak).sub_(log_sum)
    if not slopes:
        return logprob, None
    p = torch.sub(logits, peak, out=exps).sub_(log_sum).exp_()
    return logprob, p.scatter_(-1, columns, p.gather(-1, columns).where(unheld, logprob.expm1()))
