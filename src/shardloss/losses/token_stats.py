"""Per-token statistics of the softmax."""

from typing import Any, NamedTuple

from torch import Tensor

from shardloss.linear.logits import LinearLogits
from shardloss.losses.per_token import per_token
from shardloss.sharding.vocab import Vocab


class TokenStats(NamedTuple):
    """Each token's statistics. A field that was not asked for is None."""

    logprob: Tensor | None  # shaped like target; 0 where it is ignored
    logsumexp: Tensor
    entropy: Tensor | None
    argmax: Tensor | None  # the lowest class among equals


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
) -> TokenStats:
    """Statistics of ``softmax(input)`` over the last dimension, in one pass and one collective.

    `logprob`, `logsumexp` and `entropy` are differentiable. `target` is ``[...]``, or ``[..., K]``
    for K classes a token. An ignored target affects `logprob` only. The other arguments are as in
    `cross_entropy`.

    >>> logits = torch.tensor([[0, 0, -torch.inf, -torch.inf]])
    >>> stats = shardloss.token_stats(logits, torch.tensor([1]), entropy=True)
    >>> stats.logprob, stats.entropy
    (tensor([-0.6931]), tensor([0.6931]))
    """
    stats = per_token(
        input,
        target,
        None,
        **reading(entropy, argmax),
        ignore_index=ignore_index,
        reduction="none",
        softcap=softcap,
        temperature=temperature,
        vocab=vocab,
    )
    return as_token_stats(stats, target)


def reading(entropy: bool, argmax: bool) -> dict[str, Any]:
    """The options of `per_token` that give the fields of a `TokenStats`."""
    needs = ("logsumexp", *["entropy"] * bool(entropy), *["argmax"] * bool(argmax))
    return {"needs": needs, "several_targets": True, "class_dim": -1}


def as_token_stats(stats: Any, target: Tensor | None) -> TokenStats:
    logprob = None if target is None else stats.logprob
    return TokenStats(logprob, stats.logsumexp, stats.entropy, stats.argmax)
