"""Groups of keyword arguments that several kernels take."""

from typing import TypedDict

import triton
from torch import Tensor

from shardloss.kernels.contract import Logits, SoftTargets


class Source(TypedDict):
    logits: Tensor
    stride: int
    width: int
    softcap: float | None
    scales: Tensor | None


class Soft(TypedDict):
    class_weight: Tensor | None
    probs: Tensor | None
    probs_stride: int
    confidence: float | None
    uniform: float | None  # None if there is no soft term


def source_of(logits: Logits) -> Source:
    return Source(
        logits=logits.values,
        stride=logits.values.stride(-2),
        width=logits.width,
        softcap=logits.softcap,
        scales=logits.scale,
    )


def soft_of(soft: SoftTargets, logits: Logits) -> Soft:
    if not soft.used:
        return Soft(class_weight=None, probs=None, probs_stride=0, confidence=None, uniform=None)
    return Soft(
        class_weight=None if soft.class_weight is None else soft.class_weight[logits.start :],
        probs=soft.probs,
        probs_stride=0 if soft.probs is None else soft.probs.stride(-2),
        confidence=float(soft.confidence),
        uniform=float(soft.uniform),
    )


def merge_lanes(segments: int, least: int = 32) -> int:
    """The `least` lets one binary serve every usual vocabulary."""
    return max(least, int(triton.next_power_of_2(segments)))
