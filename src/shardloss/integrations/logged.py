"""What the adapters log of each token's statistics."""

import torch
from torch import Tensor

from shardloss._checks import is_dtensor
from shardloss._records import present
from shardloss.losses.token_stats import TokenStats


def stat_sums(stats: TokenStats, target: Tensor, ignore_index: int) -> Tensor:
    """Over the scored tokens: the right guesses, the entropies, and their number."""
    if target.is_floating_point():
        raise TypeError(f"log_stats needs class indices as labels, got {target.dtype}")
    argmax, entropy, target = (
        x.full_tensor() if is_dtensor(x) else x
        for x in (present(stats.argmax), present(stats.entropy), target)
    )
    scored = target != ignore_index
    return torch.stack([((argmax == target) & scored).sum(), entropy.sum(), scored.sum()]).double()
