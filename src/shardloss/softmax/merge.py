"""Merges the sums of class shards into those of whole rows."""

import math

import torch
from torch import Tensor

# By name, those fields of `shardloss.kernels.contract.RowStats` that were asked for.
Sums = dict[str, Tensor]
_NO_CLASS = 2**62


def merge_shards(shards: Sums, scale: Tensor | None) -> Sums:
    """Each of `shards` is ``[shards, ...]``."""
    peaks, rests = shards["peak"], shards["rest"]
    peak = peaks.amax(0)
    at_peak = peaks == peak
    holds_top = at_peak & (at_peak.cumsum(0) == 1)

    def below_peak(values: Tensor) -> Tensor:
        return values - peak if scale is None else (values - peak) * scale

    shift = below_peak(peaks)
    factor = shift.exp()
    exps = (rests + 1) * factor
    rest = add_shards(torch.where(holds_top, rests, exps))
    merged = {"peak": peak, "rest": rest, "picked": shards["picked"].sum(0)}
    if "moment" in shards:
        merged["moment"] = add_shards(shards["moment"] * factor + product(exps, shift))
    if "soft_sum" in shards:
        offset = below_peak(peaks.masked_fill(peaks == -math.inf, 0))
        merged["soft_sum"] = add_shards(shards["soft_sum"] + shards["soft_mass"] * offset)
        merged["soft_mass"] = add_shards(shards["soft_mass"])
    if "argmax" in shards:
        argmax = shards["argmax"].masked_fill(~at_peak, _NO_CLASS).amin(0)
        merged["argmax"] = argmax.masked_fill(argmax == _NO_CLASS, 0)  # a row with a NaN
    return merged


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
