"""A `TokenBackend` that only allocates its results: for fake tensors, or for a kernel to fill."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardloss._records import present
from shardloss.kernels.statistics import Needs, RowStats, Softmax, SoftmaxState, StatGrads, Stats
from shardloss.kernels.token_contract import HEADER_SIZE, RECORD_SIZE, Header, ValidTargets


def validate_targets(
    indices: Tensor,
    allowed: Tensor | None,
    ignore_index: int | None,
    size: int,
    kind: int,
    dtype: torch.dtype,
) -> ValidTargets:
    return ValidTargets(
        targets=indices.new_empty(indices.shape, dtype=torch.int64),
        used=indices.new_empty(indices.shape, dtype=torch.bool),
        ones=indices.new_empty(indices.shape, dtype=dtype),
        record=indices.new_empty(RECORD_SIZE, dtype=torch.float64),
    )


def write_message(values: Sequence[Tensor], spare: int, header: Header) -> Tensor:
    length = HEADER_SIZE + sum(value.numel() for value in values) + spare
    return values[0].new_empty(length, dtype=torch.float64)


def read_headers(messages: Tensor, known: Tensor | None) -> Tensor:
    return messages.new_empty(RECORD_SIZE)


def normalize(
    sums: RowStats, stacked: bool, scale: Tensor | None, needs: Needs, dtype: torch.dtype
) -> Softmax:
    def new(name: str, like: Tensor = sums.peak) -> Tensor:
        return like.new_empty(
            like.shape[stacked:], dtype=torch.int64 if name == "argmax" else dtype
        )

    soft_mass = new("soft_mass") if "soft_logprob" in needs else None
    names = ["logprob", *needs]
    if "logprob_slope" in needs:
        names += [f"{name}_slope" for name in ("logsumexp", "soft_logprob") if name in needs]
    return Softmax(
        Stats(**{x: new(x, sums.picked if x.startswith("logprob") else sums.peak) for x in names}),
        SoftmaxState(peak=new("peak"), log_sum=new("log_sum"), soft_mass=soft_mass),
    )


def pair_norms(
    student: RowStats, teacher: RowStats, stacked: bool, scale: Tensor | None, dtype: torch.dtype
) -> Tensor:
    return student.peak.new_empty((*student.peak.shape[stacked:], 4), dtype=dtype)


def compare(norms: Tensor, terms: Tensor, stacked: bool, beta: float) -> tuple[Tensor, Tensor]:
    return norms.new_empty(norms.shape[:-1]), norms.new_empty((*norms.shape[:-1], 6))


def softmax_factors(softmax: Softmax, grads: StatGrads) -> tuple[Tensor, Tensor | None]:
    like = present(softmax.state.peak)
    return like.new_empty(like.shape), None if grads.entropy is None else like.new_empty(like.shape)


def weighted_sum(
    values: Tensor, weights: Tensor | None, factor: float, shares: Tensor | None
) -> tuple[Tensor, Tensor]:
    return values.new_empty(()), values.new_empty(values.shape)
