"""Cross entropy."""

from torch import Tensor

from shardloss._checks import as_number, check_floats
from shardloss.linear.logits import LinearLogits
from shardloss.losses.arguments import Call, Normalizer, Tokens, no_targets
from shardloss.losses.per_token import per_token
from shardloss.sharding.layout import Layout
from shardloss.sharding.vocab import Vocab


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
) -> Tensor:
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

    Returns:
        The loss, in float32 for half-precision input and otherwise in the input's dtype.

    >>> logits = torch.tensor([[0.5, 0.25, 0.125, 0.125]]).log()
    >>> shardloss.cross_entropy(logits, torch.tensor([0]), label_smoothing=0.1)
    tensor(0.7798)
    """
    label_smoothing = as_number("label_smoothing", label_smoothing, zero=True, most=1)
    z_loss = as_number("z_loss", z_loss, zero=True)
    has_probs = isinstance(target, Tensor) and target.is_floating_point()
    factors = {} if has_probs else {"logprob": label_smoothing - 1.0}
    if has_probs or label_smoothing:
        factors["soft_logprob"] = -1.0
    if z_loss:
        factors["squared_logsumexp"] = z_loss
    return per_token(  # type: ignore[no-any-return]
        input,
        target,
        factors,
        read_targets=_probabilities if has_probs else None,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        class_dim=class_dim,
        token_weight=token_weight,
        softcap=softcap,
        temperature=temperature,
        vocab=vocab,
        normalizer=normalizer,
        inplace_backward=inplace_backward,
    )


def _probabilities(call: Call, layout: Layout, scored: Tensor | None) -> Tokens:
    check_floats("target", call.target)
    if tuple(call.target.shape) == layout.token_shape:
        raise TypeError(
            "target has one value a token, so it must hold int64 class indices, "
            f"got {call.target.dtype}; convert it with .long()"
        )
    if call.ignore_index >= 0:
        raise ValueError(
            f"ignore_index is {call.ignore_index}, but target holds probabilities; "
            "ignore tokens with a token_weight of zero"
        )
    return Tokens(no_targets(layout), scored, layout.per_logit("target", call.target))
