"""Negative log likelihood. There is no softmax, so it is a masked gather."""

from torch import Tensor

from shardloss._checks import check_tensor
from shardloss.kernels.pick import Pick
from shardloss.losses.arguments import Normalizer
from shardloss.losses.per_token import per_token
from shardloss.sharding.faults import Faults
from shardloss.sharding.vocab import Vocab
from shardloss.softmax.statistics import Request, Stats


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
    return per_token(  # type: ignore[no-any-return]
        input,
        target,
        {"logprob": -1.0},
        read_stats=_at_targets,
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        class_dim=class_dim,
        token_weight=token_weight,
        vocab=vocab,
        normalizer=normalizer,
    )


def _at_targets(logprobs: Tensor, request: Request, faults: Faults) -> Stats:
    picked = Pick.apply(logprobs, request.targets.unsqueeze(-1), request.classes.start).squeeze(-1)
    return Stats(request.classes.total(picked, faults, request.backend))
