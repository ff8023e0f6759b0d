"""Per-token statistics of the softmax."""

from typing import Any, NamedTuple

from torch import Tensor

from shardloss.linear.logits import LinearLogits
from shardloss.losses.per_token import per_token
from shardloss.sharding.vocab import Vocab

_OPTIONAL = ("entropy", "argmax", "log_sum_squares", "mean_logit")


class _Unpacked(NamedTuple):
    logprob: Tensor | None  # shaped like target; 0 where it is ignored
    logsumexp: Tensor
    entropy: Tensor | None
    argmax: Tensor | None  # the lowest class among equals


class TokenStats(_Unpacked):
    """Each token's statistics. One that was not asked for is None.

    It unpacks into `logprob`, `logsumexp`, `entropy` and `argmax`. The others are only attributes.
    """

    log_sum_squares: Tensor | None = None
    mean_logit: Tensor | None = None

    def _replace(self, **changes: Any) -> "TokenStats":  # type: ignore[override]
        return _with_attributes(_Unpacked(*self)._replace(**changes), self)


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
    stats = per_token(
        input,
        target,
        None,
        **reading(entropy, argmax, log_sum_squares, mean_logit),
        support=support,
        skip_ignored=skip_ignored,
        ignore_index=ignore_index,
        reduction="none",
        softcap=softcap,
        temperature=temperature,
        vocab=vocab,
    )
    return as_token_stats(stats, target)


def reading(*asked: bool) -> dict[str, Any]:
    """The options of `per_token` that give a `TokenStats`, with the `asked` ones of `_OPTIONAL`."""
    needs = ("logsumexp", *[name for name, on in zip(_OPTIONAL, asked, strict=False) if on])
    return {"needs": needs, "several_targets": True, "class_dim": -1}


def as_token_stats(stats: Any, target: Tensor | None) -> TokenStats:
    logprob = None if target is None else stats.logprob
    return _with_attributes((logprob, stats.logsumexp, stats.entropy, stats.argmax), stats)


def _with_attributes(fields: Any, stats: Any) -> TokenStats:
    result = TokenStats(*fields)
    if stats.log_sum_squares is not None:
        result.log_sum_squares = stats.log_sum_squares
    if stats.mean_logit is not None:
        result.mean_logit = stats.mean_logit
    return result
