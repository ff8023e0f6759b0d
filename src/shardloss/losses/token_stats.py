"""Per-token statistics of the softmax."""

from typing import NamedTuple

from torch import Tensor

from shardloss.kernels.statistics import Needs, Stats
from shardloss.linear.logits import LinearLogits
from shardloss.losses.call import INDICES, Call, Options
from shardloss.losses.per_token import per_token_stats
from shardloss.sharding.vocab import Vocab


class TokenStats(NamedTuple):
    """Each token's statistics. One that was not asked for is None."""

    logprob: Tensor | None  # shaped like target; 0 where it is ignored
    logsumexp: Tensor
    entropy: Tensor | None
    argmax: Tensor | None  # the lowest class among equals
    log_sum_squares: Tensor | None = None
    mean_logit: Tensor | None = None


LOGGED = ("logsumexp", "entropy", "argmax")  # with `return_stats`


def token_stats(
    input: Tensor | LinearLogits,
    target: Tensor | None = None,
    *,
    entropy: bool = False,
    argmax: bool = False,
    ignore_index: int = -100,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab: Vocab | None = None,
    support: Tensor | None = None,
    log_sum_squares: bool = False,
    mean_logit: bool = False,
    skip_ignored: bool = False,
) -> TokenStats:
    """Statistics of ``softmax(input)`` over the last dimension, in one pass and one collective.

    `logprob`, `logsumexp` and `entropy` are differentiable. `target` is ``[...]``, or ``[..., K]``
    for K classes a token.

    Args:
        support: ``[..., K]`` global classes, padded with -1. `logprob` and `logsumexp` are then
            taken over these and the token's one target. Of a layer, only those rows are read.
        log_sum_squares: Whether to give ``log(sum(p**2))``.
        mean_logit: Whether to give the mean of the logits, after softcap and temperature.
        skip_ignored: Whether a token with no target skips all work, and gets zeros. Otherwise an
            ignored target affects `logprob` only.

    The other arguments are as in `cross_entropy`.

    >>> logits = torch.tensor([[0, 0, -torch.inf, -torch.inf]])
    >>> stats = shardloss.token_stats(logits, torch.tensor([1]), entropy=True)
    >>> stats.logprob, stats.entropy
    (tensor([-0.6931]), tensor([0.6931]))
    """
    options = Options(
        ignore_index=ignore_index,
        reduction="none",
        class_dim=-1,
        softcap=softcap,
        temperature=temperature,
        vocab=vocab,
        support=support,
        skip_ignored=skip_ignored,
    ).checked()
    needs = needs_of(
        entropy=entropy, argmax=argmax, log_sum_squares=log_sum_squares, mean_logit=mean_logit
    )
    stats = per_token_stats(Call(input, target, options, None, needs, target_kind=INDICES))
    return as_token_stats(stats, target)


def needs_of(**asked: bool) -> Needs:
    """Those of a `TokenStats` with these optional fields."""
    return ("logsumexp", *[name for name, on in asked.items() if on])


def as_token_stats(stats: Stats, target: Tensor | None) -> TokenStats:
    stats = stats._replace(logprob=None) if target is None else stats
    return TokenStats(*[getattr(stats, name) for name in TokenStats._fields])
