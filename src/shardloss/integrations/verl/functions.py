"""What takes the place of verl's two fused functions, which are given only a weight."""

import torch.distributed as dist
from torch import Tensor

from shardloss._checks import check_choice
from shardloss._records import present
from shardloss.integrations.megatron.head import main_grad_of
from shardloss.integrations.verl import mcore
from shardloss.linear.logits import FrameworkLinearLogits, LinearLogits
from shardloss.losses.token_stats import token_stats
from shardloss.sharding.vocab import Vocab


def fused_linear_for_ppo(
    self: object,
    hidden_states: Tensor,
    vocab_weights: Tensor,
    input_ids: Tensor,
    temperature: float = 1.0,
) -> tuple[Tensor, Tensor]:
    logits = LinearLogits(hidden_states, vocab_weights)
    stats = token_stats(logits, input_ids.long(), entropy=True, temperature=temperature)
    return present(stats.logprob), present(stats.entropy).to(hidden_states.dtype)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float = 1.0,
    reduction: str = "none",
    dist_process_group: dist.ProcessGroup | None = None,
) -> tuple[Tensor, Tensor]:
    """Flat results. Despite the name, the first is the log-probability and not its negative."""
    reduction, group = reduction.lower(), dist_process_group
    check_choice("reduction", reduction, ("none", "sum", "mean"))
    # Shards are equal, and verl counts Megatron's padding rows as classes.
    vocab = None if group is None else Vocab(len(weight) * group.size(), group)
    bias, scale, hidden_grad = mcore.rest_of_head(hidden)
    rows, buffer = hidden.reshape(-1, hidden.shape[-1]), main_grad_of(weight)
    stats = token_stats(
        FrameworkLinearLogits(rows, weight, bias, hidden_grad=hidden_grad, buffer=buffer),
        labels.reshape(-1),
        entropy=True,
        temperature=temperature / scale,
        vocab=vocab,
    )
    logprob = present(stats.logprob)
    return logprob if reduction == "none" else getattr(logprob, reduction)(), present(stats.entropy)
