"""What a backend computes for each token, between the passes over the logits.

On a GPU each function is one launch, where plain torch would make five to forty.

A fault *record* is float64 ``[count, kind, seen, expected]``, and all zero for no fault. A
*message* is float64: a record, the shard's ``start, width, size``, a number for each of `ALIKE`,
and then its values. `stacked` says that values are those of all shards, as ``[shards, ...]``.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from shardloss.kernels.contract import RowStats

NO_TARGET = -1
RECORD_SIZE = 4
# What all ranks of a vocab group must pass alike. A cause comes before what it may also change.
ALIKE = (
    "targets",
    "temperature",
    "label_smoothing",
    "z_loss",
    "softcap",
    "teacher_softcap",
    "divergence",
    "reduction",
    "normalizer",
    "weight",
    "statistics",
    "hidden_grad",
    "token_weight",
)
HEADER_SIZE = RECORD_SIZE + 3 + len(ALIKE)
# What `read_headers` can find, in the order in which it looks. These are the first kinds.
SHARD_FAULTS = ("size", "tiling", "coverage", *ALIKE)
ROUNDING = 2**-20  # by which two ranks' options may differ, relatively; the targets' checksums not
# With a 64-bit ``x = place * PLACE_STEP + id * ID_STEP``, ``scrambled = (x ^ x >> 29) * x``.
PLACE_STEP, ID_STEP = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


class Alike(NamedTuple):
    """For each of `ALIKE`, a number, and None or a tensor in its place. Or empty, for zeros.

    The targets travel as ``sum(scrambled) >> 11``, with places from 1, plus their count. Another
    tensor ``v`` of ``n`` elements and root mean square ``r`` travels as
    ``r + sum(scrambled * (v - r)) / (2**66 * sqrt(n))``, with ids of 0. That is a constant tensor's
    value, shows a change or swap of elements, and hardly moves if each is rounded differently.
    """

    numbers: Sequence[float] = ()
    tensors: Sequence[Tensor | None] = ()


def target_count(targets: Tensor) -> int:
    """It differs with the number of tokens even where they have no target."""
    return math.prod(max(1, size) for size in targets.shape)


class Normalized(NamedTuple):
    """Statistics of whole rows. None if not asked for, or if the sums for it are missing."""

    logprob: Tensor  # like the targets
    peak: Tensor  # log p = (y - peak) * scale - log_sum
    log_sum: Tensor
    logsumexp: Tensor | None = None
    squared_logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    soft_logprob: Tensor | None = None  # the sum of r * log p, with the r of `SoftTargets`
    soft_mass: Tensor | None = None  # the sum of r
    log_sum_squares: Tensor | None = None  # of p
    mean_logit: Tensor | None = None  # the sum of r * z, in place of `soft_logprob`
    argmax: Tensor | None = None


class SoftmaxTerms(NamedTuple):
    """The gradients that arrive for four statistics, and what three of them are multiplied by."""

    for_logsumexp: Tensor | None
    for_squared_logsumexp: Tensor | None
    for_entropy: Tensor | None
    for_soft_logprob: Tensor | None
    logsumexp: Tensor | None
    entropy: Tensor | None
    soft_mass: Tensor | None


class TokenBackend(Protocol):
    def screen(
        self,
        indices: Tensor,
        allowed: Tensor | None,
        ignore_index: int | None,
        size: int,
        kind: int,
        dtype: torch.dtype,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The targets, which are used, the same as 1 or 0 in `dtype`, and a record.

        An index that is not used becomes `NO_TARGET`. One out of range is a fault of this `kind`,
        and is clamped.
        """

    def write_message(
        self,
        values: Sequence[Tensor],
        spare: int,
        record: Tensor | None,
        start: int,
        columns: int,
        size: int,
        alike: Alike,
    ) -> Tensor:
        """With `spare` zeros at the end."""

    def read_headers(self, messages: Tensor, known: Tensor | None) -> Tensor:
        """The `known` fault, or else one that a shard sent, or else one of `SHARD_FAULTS`."""

    def normalize(
        self,
        sums: RowStats,
        stacked: bool,
        scale: Tensor | None,
        logsumexp: bool,
        squared_logsumexp: bool,
        mean_logit: bool,
        dtype: torch.dtype,
    ) -> Normalized:
        """A token's bits depend on no other token."""

    def pair_norms(
        self,
        student: RowStats,
        teacher: RowStats,
        stacked: bool,
        scale: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        """``[..., 4]``: the student's ``peak, log_sum``, and then the teacher's."""

    def compare(
        self, norms: Tensor, terms: Tensor, stacked: bool, beta: float
    ) -> tuple[Tensor, Tensor]:
        """The divergence that `beta` picks, and ``[..., 6]``: the norms and the two whole KLs."""

    def softmax_factors(self, like: Tensor, terms: SoftmaxTerms) -> tuple[Tensor, Tensor | None]:
        """The ``a, b`` of `Coefficients`. A gradient of zero cancels a statistic's NaN."""

    def weighted_sum(
        self, values: Tensor, weights: Tensor | None, factor: float, shares: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """``factor * sum(values * weights) / sum(shares)``, and its gradient for `values`.

        As in torch, a mean over nothing is NaN and its gradient is zero.
        """


class EmptyResults:
    """The functions of a `TokenBackend`, which only allocate: for fake tensors, or for a kernel."""

    @staticmethod
    def screen(indices: Tensor, *rest: Any) -> tuple[Tensor, ...]:
        dtypes = (torch.int64, torch.bool, rest[-1])
        like_indices = [indices.new_empty(indices.shape, dtype=dtype) for dtype in dtypes]
        return *like_indices, indices.new_empty(RECORD_SIZE, dtype=torch.float64)

    @staticmethod
    def write_message(values: Sequence[Tensor], spare: int, *_: Any) -> Tensor:
        length = HEADER_SIZE + sum(value.numel() for value in values) + spare
        return values[0].new_empty(length, dtype=torch.float64)

    @staticmethod
    def read_headers(messages: Tensor, known: Tensor | None) -> Tensor:
        return messages.new_empty(RECORD_SIZE)

    @staticmethod
    def normalize(sums: RowStats, stacked: bool, scale: Any, *rest: Any) -> Normalized:
        *wanted, mean, dtype = rest
        soft = None if mean else sums.soft_sum
        wanted += [*[x is not None for x in (sums.moment, soft, soft, sums.squares)], mean]
        new, tokens = sums.peak.new_empty, sums.peak.shape[stacked:]
        fields: Any = [new(tokens, dtype=dtype) if want else None for want in (1, 1, *wanted)]
        fields.append(None if sums.argmax is None else new(tokens, dtype=torch.int64))
        return Normalized(new(sums.picked.shape[stacked:], dtype=dtype), *fields)

    @staticmethod
    def pair_norms(student: RowStats, teacher: RowStats, stacked: bool, *rest: Any) -> Tensor:
        return student.peak.new_empty((*student.peak.shape[stacked:], 4), dtype=rest[-1])

    @staticmethod
    def compare(norms: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return norms.new_empty(norms.shape[:-1]), norms.new_empty((*norms.shape[:-1], 6))

    @staticmethod
    def softmax_factors(like: Tensor, terms: SoftmaxTerms) -> tuple[Tensor, Tensor | None]:
        b = None if terms.for_entropy is None else like.new_empty(like.shape)
        return like.new_empty(like.shape), b

    @staticmethod
    def weighted_sum(values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
        return values.new_empty(()), values.new_empty(values.shape)
