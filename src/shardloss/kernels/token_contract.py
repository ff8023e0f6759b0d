"""What a backend computes for each token, between the passes over the logits.

On a GPU each function is one launch, where plain torch would make five to forty.

A fault *record* is float64 ``[count, kind, seen, expected]``, and all zero for no fault. A
*message* is float64: a record, the shard's ``start, width, size``, a number for each field of
`Consistency`, and then its values. `stacked` says that values are those of all shards, as
``[shards, ...]``.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shardloss.kernels.statistics import Needs, RowStats, Softmax, StatGrads

NO_TARGET = -1
RECORD_SIZE = 4


class Consistency(NamedTuple):
    """What all ranks of a vocab group must have alike. A cause comes before what it may change.

    The targets travel as ``sum(scrambled) >> 11``, with places from 1, plus their count. Another
    tensor ``v`` of ``n`` elements and root mean square ``r`` travels as
    ``r + sum(scrambled * (v - r)) / (2**66 * sqrt(n))``, with ids of 0. That is a constant tensor's
    value, shows a change or swap of elements, and hardly moves if each is rounded differently.
    """

    targets: float | Tensor = 0.0
    temperature: float | Tensor = 0.0
    learned_temperature: float = 0.0
    label_smoothing: float | Tensor = 0.0
    z_loss: float | Tensor = 0.0
    softcap: float | Tensor = 0.0
    teacher_softcap: float | Tensor = 0.0
    divergence: float | Tensor = 0.0
    reduction: float = 0.0
    normalizer: float | Tensor = 0.0
    weight: float | Tensor = 0.0
    statistics: float = 0.0
    k: float = 0.0
    hidden_grad: float = 0.0
    token_weight: float | Tensor = 0.0
    teacher_logprobs: float | Tensor = 0.0
    function: float = 0.0  # whether it raised
    # A layer's plan. All are zero where it sends what stored logits would.
    features: float = 0.0
    precision: float = 0.0
    skipped: float = 0.0
    chunks: float = 0.0
    hidden_sums: float = 0.0


HEADER_SIZE = RECORD_SIZE + 3 + len(Consistency._fields)
# What `read_headers` can find, in the order in which it looks. These are the first kinds.
SHARD_FAULTS = ("size", "tiling", "coverage", *Consistency._fields)
ROUNDING = 2**-20  # by which two ranks' options may differ, relatively; the targets' checksums not
# With a 64-bit ``x = place * PLACE_STEP + id * ID_STEP``, ``scrambled = (x ^ x >> 29) * x``.
PLACE_STEP, ID_STEP = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D


def target_count(targets: Tensor) -> int:
    """It differs with the number of tokens even where they have no target."""
    return math.prod(max(1, size) for size in targets.shape)


class Header(NamedTuple):
    record: Tensor | None
    start: int
    columns: int  # padding included
    size: int
    consistency: Consistency | None  # None for zeros


class ValidTargets(NamedTuple):
    targets: Tensor
    used: Tensor
    ones: Tensor  # `used`, as numbers
    record: Tensor


class TokenBackend(Protocol):
    def validate_targets(
        self,
        indices: Tensor,
        allowed: Tensor | None,
        ignore_index: int | None,
        size: int,
        kind: int,
        dtype: torch.dtype,
    ) -> ValidTargets:
        """An index that is not used becomes `NO_TARGET`.

        One out of range is a fault of this `kind`, and is clamped.
        """

    def write_message(self, values: Sequence[Tensor], spare: int, header: Header) -> Tensor:
        """With `spare` zeros at the end."""

    def read_headers(self, messages: Tensor, known: Tensor | None) -> Tensor:
        """The `known` fault, or else one that a shard sent, or else one of `SHARD_FAULTS`."""

    def normalize(
        self, sums: RowStats, stacked: bool, scale: Tensor | None, needs: Needs, dtype: torch.dtype
    ) -> Softmax:
        """A token's bits depend on no other token. A squared logsumexp needs the plain one too."""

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

    def softmax_factors(self, softmax: Softmax, grads: StatGrads) -> tuple[Tensor, Tensor | None]:
        """The ``a, b`` of `Coefficients`. A gradient of zero cancels a statistic's NaN."""

    def weighted_sum(
        self, values: Tensor, weights: Tensor | None, factor: float, shares: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """``factor * sum(values * weights) / sum(shares)``, and its gradient for `values`.

        As in torch, a mean over nothing is NaN and its gradient is zero.
        """
