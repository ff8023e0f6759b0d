"""Negative log likelihood. There is no softmax, so it is a masked gather."""

from torch import Tensor

from shardloss._checks import check_tensor
from shardloss.losses.call import Call, Normalizer, Options
from shardloss.losses.per_token import per_token
from shardloss.sharding.vocab import Vocab


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    class_dim: int | None = None,
    token_weight: Tensor | None = None,
    vocab: Vocab | None = None,
    normalizer: Normalizer = None,
) -> Tensor:
    """`torch.nn.functional.nll_loss`, exact under any sharding, with no gather of `input`.

    A token's loss is ``-token_weight * weight[target] * input[target]``. `input` holds
    log-probabilities and `target` class indices; the rest is as in `cross_entropy`.

    >>> logprobs = torch.tensor([[-1.0, -2.0], [-3.0, -4.0]])
    >>> shardloss.nll_loss(logprobs, torch.tensor([0, 1]), torch.tensor([1.0, 3.0]))
    tensor(3.2500)
    """
    check_tensor("input", input)
    options = Options(
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        class_dim=class_dim,
        token_weight=token_weight,
        vocab=vocab,
        normalizer=normalizer,
    ).checked()
    return per_token(Call(input, target, options, {"logprob": -1.0}, normalized=True))
