"""Cross entropy."""

from torch import Tensor

from shardloss._checks import check_floats, check_integer, check_number, check_tensor
from shardloss.kernels.contract import Dense
from shardloss.losses import arguments, small
from shardloss.losses.deferred import takes_deferred
from shardloss.losses.reduction import Normalizer, check_reduction, reduce
from shardloss.losses.step_mean import Counting
from shardloss.losses.typecheck import typechecked
from shardloss.sharding.vocab import Vocab
from shardloss.softmax.inputs import open_logits
from shardloss.softmax.linear_logits import LinearLogits
from shardloss.softmax.source import Quadratic, Source
from shardloss.softmax.statistics import Query


@takes_deferred
@typechecked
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
    check_reduction(reduction, normalizer)
    if (
        (token_weight is None and softcap is None and vocab is None and normalizer is None)
        and (small.is_neutral(label_smoothing, 0) and small.is_neutral(z_loss, 0))
        and (small.is_neutral(temperature, 1) and not inplace_backward)
        and small.serves(input, target, weight, ignore_index, class_dim)
    ):
        return small.loss(input, target, weight, ignore_index, reduction, softmax=True)
    check_number("label_smoothing", label_smoothing, zero=True, most=1)
    check_number("z_loss", z_loss, zero=True)
    check_tensor("target", target)
    softcap = arguments.read_softcap(softcap)
    source = open_logits(input, class_dim, vocab, inplace_backward)
    keep, spread = 1.0 - label_smoothing, label_smoothing / source.layout.classes.size

    if target.is_floating_point():
        probs = _read_probabilities(source, target, ignore_index)
        tokens = arguments.read_token_weight(source, token_weight, None)
        class_weight = arguments.read_class_weight(source, weight)
        shares = tokens.weight  # torch divides by the number of tokens here, whatever the weights
        on_logprob = shares.new_zeros((*shares.shape, 0))
        targets = on_logprob.long()
    else:
        probs = None
        indices, tokens = arguments.read_targets(source, target, ignore_index, token_weight)
        class_weight = arguments.read_class_weight(source, weight)
        shares = arguments.weight_of_targets(tokens, class_weight, indices)
        on_logprob = (shares * -keep).unsqueeze(-1)
        targets = indices.unsqueeze(-1)

    dense = Dense(class_weight, probs, keep, spread)
    scale = arguments.read_scale(source, temperature, tokens.scored)
    query = Query(targets, tokens.scored, softcap, scale, dense, logsumexp=z_loss != 0)
    objective = Quadratic(
        on_logprob,
        on_dense=-tokens.weight if dense.used else None,
        on_square=shares * z_loss if z_loss else None,
    )
    return reduce(
        source.layout,
        reduction,
        normalizer,
        shares,
        Counting(ignore_index if probs is None else None, class_weight, token_weight is not None),
        lambda: source.losses(query, objective),
        lambda: source.summed_losses(query, objective),
    )


def _read_probabilities(source: Source, target: Tensor, ignore_index: int) -> Tensor:
    check_floats("target", target)
    check_integer("ignore_index", ignore_index)
    if tuple(target.shape) == source.layout.token_shape:
        raise TypeError(
            "target has one value a token, so it must hold int64 class indices, "
            f"got {target.dtype}; convert it with .long()"
        )
    if ignore_index >= 0:
        raise ValueError(
            f"ignore_index is {ignore_index}, but target holds probabilities; "
            "ignore tokens with a token_weight of zero"
        )
    return source.layout.per_logit("target", target)
