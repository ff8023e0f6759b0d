"""The numbers that stand for a token's row of logits, from one shard's sums to their gradients.

The letters are those of `shardloss.kernels.contract`.
"""

from typing import NamedTuple

from torch import Tensor


class RowStats(NamedTuple):
    """One shard's sums for each row, with ``d = (y - peak) * scale``. None if not asked for.

    A term whose first factor is zero is zero, even at ``d = -inf``. A row that is not scored
    gets zeros.
    """

    peak: Tensor  # the largest y; -inf for an empty or wholly -inf row, whose d is centred on 0
    # The sum of exp(d) without one largest element. Leaving out that 1 keeps a confident token's
    # tiny loss precise. NaN if the row holds a NaN.
    rest: Tensor
    picked: Tensor  # like the targets: y at each that this shard holds, and zero at the others
    moment: Tensor | None = None  # the sum of exp(d) * d, for the entropy
    soft_sum: Tensor | None = None  # the sum of r * d, if `SoftTargets.used`
    soft_mass: Tensor | None = None  # the sum of r, likewise
    squares: Tensor | None = None  # the sum of exp(2 * d), without that element too
    argmax: Tensor | None = None  # int64: the lowest class at the peak


class Stats(NamedTuple):
    """What an objective sees of each token. None if not asked for.

    Every class shard holds the same bits.
    """

    logprob: Tensor | None = None  # like the targets; meaningless at a target of -1
    logsumexp: Tensor | None = None
    squared_logsumexp: Tensor | None = None  # a statistic, so that a z-loss is linear in one
    entropy: Tensor | None = None
    soft_logprob: Tensor | None = None  # the sum of r * log p, with the r of `SoftTargets`
    divergence: Tensor | None = None  # from a teacher, which rules out all others
    argmax: Tensor | None = None
    log_sum_squares: Tensor | None = None  # of p
    mean_logit: Tensor | None = None  # rules out `soft_logprob`, whose sums it takes
    top_classes: Tensor | None = None  # [..., k], like the next; the two rule out all others
    top_logprobs: Tensor | None = None
    # Derivatives in log(scale). Asking for the first gives one for each of these that is there.
    logprob_slope: Tensor | None = None
    logsumexp_slope: Tensor | None = None
    soft_logprob_slope: Tensor | None = None


# The names of the `Stats` that a call asks for, beside `logprob`.
Needs = tuple[str, ...]
# The field of `RowStats` that each of these takes.
SUM_FOR = {
    "entropy": "moment",
    "logprob_slope": "moment",
    "log_sum_squares": "squares",
    "argmax": "argmax",
}


class StatGrads(NamedTuple):
    """The gradients of those `Stats` that have one. None stands for zero."""

    logprob: Tensor | None = None
    logsumexp: Tensor | None = None
    squared_logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    soft_logprob: Tensor | None = None
    divergence: Tensor | None = None


class SoftmaxState(NamedTuple):
    """What only backward needs of each token. With a teacher that is `comparison` alone."""

    peak: Tensor | None = None  # log p = (y - peak) * scale - log_sum
    log_sum: Tensor | None = None
    soft_mass: Tensor | None = None  # the sum of r
    comparison: Tensor | None = None  # [..., 6]: each side's peak and log_sum, and the two KLs


class Softmax(NamedTuple):
    """All that forward finds out about each token."""

    stats: Stats
    state: SoftmaxState
