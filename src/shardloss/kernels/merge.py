"""From the sums of class shards, or of blocks of classes, to statistics, in plain torch."""

import math

import torch
from torch import Tensor

from shardloss._records import map_tensors, present
from shardloss.kernels.statistics import Needs, RowStats, Softmax, SoftmaxState, Stats

_NO_CLASS = 2**62


def merge_shards(shards: RowStats, scale: Tensor | None) -> RowStats:
    """The fields of `shards` are ``[shards, ...]``."""
    peaks, rests = shards.peak, shards.rest
    peak = peaks.amax(0)
    at_peak = peaks == peak
    holds_top = at_peak & (at_peak.cumsum(0) == 1)

    centre = peak.masked_fill(peak == -math.inf, 0)  # these may be one shard's blocks

    def below_peak(values: Tensor) -> Tensor:
        return values - centre if scale is None else (values - centre) * scale

    shift = below_peak(peaks)
    factor = shift.exp()
    exps = (rests + 1) * factor
    rest = add_shards(torch.where(holds_top, rests, exps))
    found = {}
    if shards.moment is not None:
        found["moment"] = add_shards(shards.moment * factor + product(exps, shift))
    if shards.soft_sum is not None and shards.soft_mass is not None:
        offset = below_peak(peaks.masked_fill(peaks == -math.inf, 0))
        found["soft_sum"] = add_shards(shards.soft_sum + shards.soft_mass * offset)
        found["soft_mass"] = add_shards(shards.soft_mass)
    if shards.squares is not None:
        moved = (shards.squares + 1) * factor.square()
        found["squares"] = add_shards(torch.where(holds_top, shards.squares, moved))
    if shards.argmax is not None:
        argmax = shards.argmax.masked_fill(~at_peak, _NO_CLASS).amin(0)
        found["argmax"] = argmax.masked_fill(argmax == _NO_CLASS, 0)  # a row with a NaN
    return RowStats(peak=peak, rest=rest, picked=shards.picked.sum(0), **found)


def merge_message(shards: RowStats, scale: Tensor | None, dtype: torch.dtype) -> RowStats:
    """`merge_shards`, for sums that have travelled as float64."""
    argmax = None if shards.argmax is None else shards.argmax.long()
    sums = map_tensors(shards._replace(argmax=None), lambda x: x.to(dtype))
    return merge_shards(sums._replace(argmax=argmax), scale)


def normalize(
    sums: RowStats, stacked: bool, scale: Tensor | None, needs: Needs, dtype: torch.dtype
) -> Softmax:
    sums = merge_message(sums, scale, dtype) if stacked else sums
    # The peak and the sum stay apart: their total would round away a small loss at large logits.
    peak, log_sum = sums.peak.clone(), sums.rest.log1p()
    each = (..., None) if sums.picked.dim() > peak.dim() else ...
    centred = sums.picked - peak[each]
    centred = centred if scale is None else centred.mul_(scale[each])
    found = _slopes(sums, centred, scale, needs) if "logprob_slope" in needs else {}
    found["logprob"], soft_mass = centred.sub_(log_sum[each]), None
    if "logsumexp" in needs:
        found["logsumexp"] = (peak if scale is None else peak * scale) + log_sum
    if "squared_logsumexp" in needs:
        found["squared_logsumexp"] = found["logsumexp"].square()
    if "entropy" in needs:
        # The last term is NaN for a row with no finite peak, which has no softmax.
        found["entropy"] = log_sum - present(sums.moment) / (sums.rest + 1) + (peak - peak)
    if "soft_logprob" in needs:
        soft_mass = present(sums.soft_mass).clone()
        found["soft_logprob"] = present(sums.soft_sum) - soft_mass * log_sum
    if "mean_logit" in needs:
        found["mean_logit"] = (peak if scale is None else peak * scale) + present(sums.soft_sum)
    if "log_sum_squares" in needs:
        found["log_sum_squares"] = present(sums.squares).log1p() - 2 * log_sum + (peak - peak)
    if "argmax" in needs:
        found["argmax"] = present(sums.argmax).clone()
    return Softmax(Stats(**found), SoftmaxState(peak=peak, log_sum=log_sum, soft_mass=soft_mass))


def _slopes(
    sums: RowStats, centred: Tensor, scale: Tensor | None, needs: Needs
) -> dict[str, Tensor]:
    """From the expected ``d``. In ``log p + entropy``, two `log_sum`s would cancel among ties."""
    mean = present(sums.moment) / (sums.rest + 1)
    found = {"logprob_slope": centred - (mean[..., None] if centred.dim() > mean.dim() else mean)}
    if "logsumexp" in needs:
        found["logsumexp_slope"] = (sums.peak if scale is None else sums.peak * scale) + mean
    if "soft_logprob" in needs:
        found["soft_logprob_slope"] = present(sums.soft_sum) - present(sums.soft_mass) * mean
    return found


def add_shards(parts: Tensor) -> Tensor:
    # sum(0) picks its order by the number of tokens, so a token's bits would depend on the others.
    while parts.shape[0] > 1:
        half = parts.shape[0] // 2
        pairs = parts.narrow(0, 0, half) + parts.narrow(0, half, half)
        parts = torch.cat([pairs, parts.narrow(0, -1, 1)]) if parts.shape[0] % 2 else pairs
    return parts.squeeze(0)


def product(weight: Tensor, value: Tensor) -> Tensor:
    """``weight * value``, but zero wherever `weight` is, even against NaN or infinity."""
    return weight * torch.where(weight == 0, 0, value)
