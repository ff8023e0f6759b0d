"""Kernel arguments that the launchers share."""

from typing import Any

import triton

from shardloss.kernels.contract import Logits, RowStats, SoftTargets


def new_states(out: RowStats, segments: int) -> tuple[Any, ...]:
    fields = (out.peak, out.rest, out.moment, out.soft_sum, out.soft_mass, out.squares, out.argmax)
    return tuple(x if x is None else out.peak.new_empty((len(x), segments)) for x in fields)


def merge_lanes(segments: int, least: int = 32) -> int:
    """The `least` lets one binary serve every usual vocabulary."""
    return max(least, int(triton.next_power_of_2(segments)))


def logits_arguments(logits: Logits) -> tuple[Any, ...]:
    return logits.values, logits.values.stride(0), logits.width, logits.softcap, logits.scale


def soft_arguments(soft: SoftTargets, logits: Logits) -> tuple[Any, ...]:
    if not soft.used:
        return None, None, 0, None, None
    class_weight = None if soft.class_weight is None else soft.class_weight[logits.start :]
    stride = 0 if soft.probs is None else soft.probs.stride(0)
    return class_weight, soft.probs, stride, float(soft.confidence), float(soft.uniform)
