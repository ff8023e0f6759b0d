"""Merges the sums of class shards, or of blocks of classes, in plain torch."""

import math
from typing import Any

import torch
from torch import Tensor

from shardloss.kernels.contract import RowStats

_NO_CLASS = 2**62


def merge_shards(shards: Any, scale: Tensor | None) -> RowStats:
    """`shards` is a `RowStats` whose fields are ``[shards, ...]``."""
    peaks, rests = shards.peak, shards.rest
    peak = peaks.amax(0)
    at_peak = peaks == peak
    holds_top = at_peak & (at_peak.cumsum(0) == 1)

    centre = peak.masked_fill(peak == -math.inf, 0)  # these may be one shard's blocks

    def below_peak(values: Tensor) -> Any:
        return values - centre if scale is None else (values - centre) * scale

    shift = below_peak(peaks)
    factor = shift.exp()
    exps = (rests + 1) * factor
    rest = add_shards(torch.where(holds_top, rests, exps))
    moment = soft_sum = soft_mass = squares = argmax = None
    if shards.moment is not None:
        moment = add_shards(shards.moment * factor + product(exps, shift))
    if shards.soft_sum is not None:
        offset = below_peak(peaks.masked_fill(peaks == -math.inf, 0))
        soft_sum = add_shards(shards.soft_sum + shards.soft_mass * offset)
        soft_mass = add_shards(shards.soft_mass)
    if shards.squares is not None:
        moved = (shards.squares + 1) * factor.square()
        squares = add_shards(torch.where(holds_top, shards.squares, moved))
    if shards.argmax is not None:
        argmax = shards.argmax.masked_fill(~at_peak, _NO_CLASS).amin(0)
        argmax = argmax.masked_fill(argmax == _NO_CLASS, 0)  # a row with a NaN
    return RowStats(peak, rest, shards.picked.sum(0), moment, soft_sum, soft_mass, squares, argmax)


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
