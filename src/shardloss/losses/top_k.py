"""Each token's likeliest classes."""

import torch
from torch import Tensor

from shardloss._records import present
from shardloss.linear.logits import LinearLogits
from shardloss.losses.call import INDICES, Call, Options
from shardloss.losses.per_token import per_token_stats
from shardloss.losses.sparse_teacher import TopK
from shardloss.sharding.vocab import Vocab


def top_k(
    input: Tensor | LinearLogits,
    k: int,
    *,
    softcap: float | None = None,
    temperature: float | Tensor = 1.0,
    vocab: Vocab | None = None,
) -> TopK:
    """The `k` likeliest classes of ``softmax(input)`` over the last dimension, largest first.

    It gives their global ids and whole-vocabulary log-probabilities, as a teacher for
    `distillation_loss`. Ties go to the lowest id. There is no gradient; pass the ids to
    `token_stats` for one. The other arguments are as in `cross_entropy`.

    >>> top = shardloss.top_k(torch.tensor([[0.125, 0.5, 0.125, 0.25]]).log(), 3)
    >>> top.indices, top.logprobs.exp()
    (tensor([[1, 3, 0]]), tensor([[0.5000, 0.2500, 0.1250]]))
    """
    if k is None:
        raise TypeError("k must be an int, got None")
    options = Options(
        reduction="none", class_dim=-1, softcap=softcap, temperature=temperature, vocab=vocab, k=k
    ).checked()
    with torch.no_grad():
        stats = per_token_stats(Call(input, None, options, None, target_kind=INDICES))
    return TopK(present(stats.top_classes), present(stats.top_logprobs))
