"""Cross entropy."""

from typing import TYPE_CHECKING, Literal, overload

from torch import Tensor

from shardloss.linear.logits import LinearLogits
from shardloss.losses.call import INDEX, PROBABILITIES, Call, CommonOptions, Normalizer, Options
from shardloss.losses.per_token import per_token, per_token_and_stats
from shardloss.losses.token_stats import LOGGED, TokenStats, as_token_stats
from shardloss.sharding.vocab import Vocab

if TYPE_CHECKING:
    from typing_extensions import Unpack


class CrossEntropyOptions(CommonOptions, total=False):
    label_smoothing: float
    class_dim: int | None
    z_loss: float
    inplace_backward: bool


class _Options(CrossEntropyOptions, total=False):
    ignore_index: int


@overload
def cross_entropy(
    input: Tensor | LinearLogits,
    target: Tensor,
    weight: Tensor | None = ...,
    *,
    return_stats: Literal[False] = ...,
    **options: "Unpack[_Options]",
) -> Tensor: ...
@overload
def cross_entropy(
    input: Tensor | LinearLogits,
    target: Tensor,
    weight: Tensor | None = ...,
    *,
    return_stats: Literal[True],
    **options: "Unpack[_Options]",
) -> tuple[Tensor, TokenStats]: ...
@overload
def cross_entropy(
    input: Tensor | LinearLogits,
    target: Tensor,
    weight: Tensor | None = ...,
    *,
    return_stats: bool,
    **options: "Unpack[_Options]",
) -> Tensor | tuple[Tensor, TokenStats]: ...
def cross_entropy(
    input: Tensor | LinearLogits,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    class_dim: int | None = None,
    token_weight: Tensor | None = None,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    z_loss: float = 0.0,
    vocab: Vocab | None = None,
    normalizer: Normalizer = None,
    inplace_backward: bool = False,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, TokenStats]:
    """`torch.nn.functional.cross_entropy`, exact under any sharding, with no gather of logits.

    With ``z = softcap * tanh(input / softcap) / temperature``, a token's loss is::

        token_weight * weight[target] * (logsumexp(z) - z[target] + z_loss * logsumexp(z)**2)

    and the mean divides by the sum of ``token_weight * weight[target]``. Arguments that torch has
    mean what they do there.

    Args:
        input: Logits, as a tensor, a DTensor, one class shard (see `vocab`) or a `LinearLogits`.
        target: Global class indices, shaped like `input` without its class dimension; or class
            probabilities, shaped and sharded like `input`.
        weight: A weight for each class of the whole vocabulary.
        class_dim: 1 by default, or 0 for 1-D input. -1 takes ``[batch, seq, vocab]``.
        token_weight: A factor for each token's loss and its share of the mean. Zero ignores it.
        softcap: Squashes logits into ``(-softcap, softcap)``.
        temperature: A positive number, or one for each token.
        z_loss: The weight of ``logsumexp(z)**2``.
        vocab: The true class count and, for a plain class shard, its group.
        normalizer: Replaces the mean's denominator: a number, a tensor or a `GlobalMean`.
        inplace_backward: Lets backward write the gradient over `input`.
        return_stats: Makes the result ``(loss, stats)``, at no cost in matmuls or collectives.
            `stats` has each token's `logprob`, `logsumexp`, `entropy` and `argmax` as constants,
            which are zero where it is ignored. With probabilities as `target`, `logprob` is None.

    Returns:
        The loss, in float32 for half-precision input and otherwise in the input's dtype.

    >>> logits = torch.tensor([[0.5, 0.25, 0.125, 0.125]]).log()
    >>> shardloss.cross_entropy(logits, torch.tensor([0]), label_smoothing=0.1)
    tensor(0.7798)
    """
    options = Options(
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        class_dim=class_dim,
        token_weight=token_weight,
        softcap=softcap,
        temperature=temperature,
        z_loss=z_loss,
        vocab=vocab,
        normalizer=normalizer,
        inplace_backward=inplace_backward,
    ).checked()
    has_probs = isinstance(target, Tensor) and target.is_floating_point()
    factors = {} if has_probs else {"logprob": options.label_smoothing - 1.0}
    if has_probs or options.label_smoothing:
        factors["soft_logprob"] = -1.0
    if options.z_loss:
        factors["squared_logsumexp"] = options.z_loss
    target_kind = PROBABILITIES if has_probs else INDEX
    logged = LOGGED if return_stats else ()
    call = Call(input, target, options, factors, logged=logged, target_kind=target_kind)
    if not return_stats:
        return per_token(call)
    loss, stats = per_token_and_stats(call)
    return loss, as_token_stats(stats, None if has_probs else target)
