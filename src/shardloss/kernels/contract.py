"""What every backend computes, and the arguments that say so.

For one row ``x`` of a class shard::

    y = softcap * tanh(x / softcap)   (or x)
    z = y * scale                     (scale is 1 / temperature)

A backend sees matrices ``[rows, columns]`` with unit column stride and any row stride. All its
other tensors are contiguous and in `compute_dtype`. `shardloss.kernels.memory` cuts any other
layout into such matrices. But for sums and gradients Triton takes up to `NARROW` columns with any
strides, and also as a *stack* ``[matrices, rows, columns]``, whose rows are numbered through. Only
the first `Logits.width` columns are classes; the rest is padding, which may hold anything and gets
a zero gradient.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shardloss.kernels.statistics import RowStats

NARROW = 1024
TILE = 128  # columns that share a peak in packed logits
# For packed logits under a softcap. The least height stays above 0, which stands for the peak.
HEIGHT_UNIT, LEAST_HEIGHT, LOWEST_GAP = 2.0**15, 2.0**-24, -65504.0


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of all arithmetic on logits stored as `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def locate(targets: Tensor, start: int, width: int) -> tuple[Tensor, Tensor]:
    """Each target's column, or a harmless one, and whether a shard of `width` > 0 holds it."""
    columns = targets - start
    inside = columns.clamp(0, width - 1)
    return inside, inside == columns


def class_count(start: int, columns: int, size: int) -> int:
    """How many of a shard's columns are classes, and not padding."""
    return max(0, min(columns, size - start))


class Logits(NamedTuple):
    """A class shard and its transform.

    With `peaks` it is *packed*: `values` are float16, and hold the *gap*, ``y`` less the largest
    ``y`` of its tile. The likelier a class, the more precise that is. But the softcap's slope is in
    proportion to the distance from ``-softcap``, which a rounded gap would lose. So a ``y`` that
    is nearer to that than to the peak holds its *height*, ``(1 + y / softcap) * HEIGHT_UNIT``,
    and the sign tells the two apart. Only `shardloss.kernels.layer` and the torch backend read
    packed logits.
    """

    values: Tensor  # [..., columns]
    start: int  # the class in column 0
    size: int  # classes in the whole vocabulary
    softcap: float | None = None
    scale: Tensor | None = None  # [...], positive
    peaks: Tensor | None = None  # [..., tiles], finite unless the tile holds NaN or infinity

    @property
    def width(self) -> int:
        return class_count(self.start, self.values.shape[-1], self.size)


class SoftTargets(NamedTuple):
    """A weight on every class: ``r = class_weight * (confidence * probs + uniform)``.

    Label smoothing and probability targets are both this term. A missing `class_weight` is one
    and missing `probs` are zero.
    """

    class_weight: Tensor | None = None  # [size], indexed by class, not by column
    probs: Tensor | None = None  # [..., columns], any float dtype
    confidence: float = 1.0
    uniform: float = 0.0

    @property
    def used(self) -> bool:
        return self.probs is not None or self.uniform != 0


class Coefficients(NamedTuple):
    """Each row's gradient for ``z``. With ``logp = d - log_sum``, and None for zero::

    dz = sum_k sparse[k] * (onehot(targets[k]) - p) + p * (a + b * logp) + c * r
    """

    peak: Tensor  # over the whole vocabulary, like the next
    log_sum: Tensor
    sparse: Tensor  # like the targets
    a: Tensor | None = None
    b: Tensor | None = None
    c: Tensor | None = None


class Teacher(NamedTuple):
    """Logits beside a student's, with the same classes and scale."""

    values: Tensor
    softcap: float | None
    beta: float  # picks the divergence, as in `Backend.divergence_terms`


class Bags(NamedTuple):
    """Bag ``i`` holds the entries from ``bounds[i]`` to ``bounds[i + 1]``."""

    rows: Tensor  # int64, like the bounds
    factors: Tensor
    bounds: Tensor


class Backend(Protocol):
    """A module of kernels. ``out`` may be the logits themselves, or have another dtype."""

    def row_stats(
        self,
        logits: Logits,
        soft: SoftTargets,
        targets: Tensor,
        scored: Tensor | None,
        out: RowStats,
    ) -> None:
        """Fill `out`. `targets` is ``[rows, K]`` classes, negative for none."""

    def logit_grad(
        self, logits: Logits, soft: SoftTargets, targets: Tensor, rows: Coefficients, out: Tensor
    ) -> None:
        """Write the gradient for ``x``.

        At a target, ``1 - p`` is taken as ``-expm1(logp)``, so it does not cancel. A row's targets
        ascend, and may repeat. ``p * logp`` is 0 at ``-inf``. A row whose ``sparse, a, b, c`` are
        all zero gets zeros, whatever it holds.
        """

    def divergence_terms(
        self,
        student: Logits,
        teacher: Logits,
        norms: Tensor,
        scored: Tensor | None,
        beta: float,
        out: Tensor,
    ) -> None:
        """Write this shard's part of ``KL(q || m), KL(p || m)`` to `out`; zero if not scored.

        ``p`` is the student, ``q`` the teacher and ``m = beta * q + (1 - beta) * p``, so beta 0
        leaves only the forward KL and beta 1 only the reverse. A row of `norms` is the student's
        ``peak, log_sum``, then the teacher's. The two share `start`, `size`, `width` and `scale`.
        """

    def divergence_grad(
        self, student: Logits, teacher: Logits, coefficients: Tensor, beta: float, out: Tensor
    ) -> None:
        """Write the gradient for the student's ``x``.

        A row of `coefficients` is the four norms, a factor ``g``, and ``KL(p || m)`` over the
        whole vocabulary. ``dz`` is ``g * (p - q)`` at beta 0, and otherwise
        ``g * p * (logp - logm - KL(p || m))``. A row with ``g = 0`` gets zeros.
        """

    def row_top(self, logits: Logits, sums: RowStats, values: Tensor, columns: Tensor) -> None:
        """Fill ``[rows, k]``, of any row stride, with each row's largest ``x``, in any order.

        The same read gives the `sums`, for no targets and nothing optional. k is from 1 to the
        width. Among equals, the lowest columns are taken. A row with a NaN gets any distinct ones.
        """

    def row_dots(self, hidden: Tensor, weight: Tensor, columns: Tensor, out: Tensor) -> None:
        """``out[i, k] = hidden[i] @ weight[columns[i, k]]``, or zero at a negative column.

        The weight is rounded to the dtype of `hidden`.
        """

    def row_sums(self, table: Tensor, precision: torch.dtype, bags: Bags, out: Tensor) -> None:
        """``out[i]`` is the sum of ``factor * table[row]`` over bag ``i``.

        The table is rounded to `precision`. An entry with a negative row or a zero factor adds
        nothing, whatever else it holds.
        """
