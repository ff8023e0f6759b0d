"""A loss that the caller writes, as a function of each token's statistics."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, overload

from torch import Tensor

from shardloss.kernels.statistics import Stats
from shardloss.linear.logits import LinearLogits
from shardloss.losses.call import INDICES, Call, CommonOptions, Function, Normalizer, Options
from shardloss.losses.per_token import per_token, per_token_and_stats
from shardloss.losses.token_stats import LOGGED, TokenStats, as_token_stats, needs_of
from shardloss.sharding.vocab import Vocab

if TYPE_CHECKING:
    from typing_extensions import Unpack


class _Options(CommonOptions, total=False):
    entropy: bool
    argmax: bool
    ignore_index: int
    support: Tensor | None


@overload
def token_loss(
    input: Tensor | LinearLogits,
    target: Tensor | None,
    fn: Callable[..., Tensor],
    *extras: object,
    return_stats: Literal[False] = ...,
    **options: "Unpack[_Options]",
) -> Tensor: ...
@overload
def token_loss(
    input: Tensor | LinearLogits,
    target: Tensor | None,
    fn: Callable[..., Tensor],
    *extras: object,
    return_stats: Literal[True],
    **options: "Unpack[_Options]",
) -> tuple[Tensor, TokenStats]: ...
@overload
def token_loss(
    input: Tensor | LinearLogits,
    target: Tensor | None,
    fn: Callable[..., Tensor],
    *extras: object,
    return_stats: bool,
    **options: "Unpack[_Options]",
) -> Tensor | tuple[Tensor, TokenStats]: ...
def token_loss(
    input: Tensor | LinearLogits,
    target: Tensor | None,
    fn: Callable[..., Tensor],
    *extras: object,
    entropy: bool = False,
    argmax: bool = False,
    ignore_index: int = -100,
    reduction: str = "mean",
    token_weight: Tensor | None = None,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab: Vocab | None = None,
    normalizer: Normalizer = None,
    support: Tensor | None = None,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, TokenStats]:
    """Reduces ``fn(token_stats(input, target, ...), *extras)``, a loss for each token.

    For `LinearLogits`, a mean or sum takes three matmuls even where the logits cannot be saved. To
    that end `fn` may be called several times, on plain tensors with any subset of the tokens, or
    made-up ones. So it must be deterministic and treat each token alone. That is checked.

    Args:
        fn: Takes a `TokenStats` and `extras`, and returns a tensor shaped like its `logsumexp`.
        extras: Tensors whose leading dimensions are the tokens' (or 1, to broadcast) are cut like
            the tokens. 0-dim tensors and other values pass through. Any may require grad.
        return_stats: As in `cross_entropy`. With `support`, `entropy` and `argmax` would take a
            pass over all logits, so they are there only if asked for.

    A token whose targets are all ignored is not scored. The other arguments are as in
    `token_stats` and `cross_entropy`.

    >>> def policy(stats, advantage):
    ...     return -advantage * stats.logprob - 0.5 * stats.entropy
    >>> logits, actions = torch.zeros(2, 2), torch.tensor([0, 1])
    >>> shardloss.token_loss(logits, actions, policy, torch.tensor([1.0, 2.0]), entropy=True)
    tensor(0.6931)
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")

    def compute(stats: Stats, *parts: object) -> Tensor:
        return fn(as_token_stats(stats, target), *parts)

    options = Options(
        ignore_index=ignore_index,
        reduction=reduction,
        class_dim=-1,
        token_weight=token_weight,
        softcap=softcap,
        temperature=temperature,
        vocab=vocab,
        normalizer=normalizer,
        support=support,
    ).checked()
    objective = Function(compute, extras, is_users=True)
    needs = needs_of(entropy=entropy, argmax=argmax)
    logged = () if not return_stats else LOGGED if support is None else needs
    call = Call(input, target, options, objective, needs, logged, INDICES, kind="token_loss")
    if not return_stats:
        return per_token(call)
    loss, stats = per_token_and_stats(call)
    return loss, as_token_stats(stats, target)
