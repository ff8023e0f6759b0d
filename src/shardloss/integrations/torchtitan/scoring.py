"""What takes the place of torchtitan's `cross_entropy_loss` and `compute_logprobs`."""

import spmd_types as spmd
import torch.distributed as dist
from torch import Tensor
from torchtitan.components.loss import IGNORE_INDEX
from torchtitan.distributed.spmd_types import spmd_mesh_group

from shardloss._records import present
from shardloss.integrations.logged import stat_sums
from shardloss.integrations.torchtitan.head import UnmadeLogits, refuse
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.losses.token_stats import token_stats
from shardloss.sharding.vocab import Vocab, place


def cross_entropy_loss(
    pred: Tensor | UnmadeLogits,
    labels: Tensor,
    *,
    global_vocab_size: int | None = None,
    reduction: str = "sum",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    logged: list[Tensor] | None = None,
) -> Tensor:
    """It appends its `stat_sums` to `logged`."""
    if isinstance(pred, UnmadeLogits) and pred.temperature is not None:
        refuse()
    vocab = _vocab(global_vocab_size, spmd_mesh_group("tp"))
    result = cross_entropy(
        pred.layer() if isinstance(pred, UnmadeLogits) else pred,
        labels,
        ignore_index=IGNORE_INDEX,
        reduction=reduction,
        class_dim=-1,
        vocab=vocab,
        label_smoothing=label_smoothing,
        softcap=softcap,
        z_loss=z_loss,
        return_stats=logged is not None,
    )
    _check_no_padding(pred, vocab)
    if isinstance(result, Tensor):
        return result
    with spmd.no_typecheck():
        present(logged).append(stat_sums(result[1], labels, IGNORE_INDEX))
    return result[0]


def compute_logprobs(
    logits: Tensor | UnmadeLogits,
    labels: Tensor,
    *,
    vocab_parallel_group: dist.ProcessGroup | None,
    return_entropy: bool = False,
    global_vocab_size: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """As in torchtitan, the entropy is a metric and has no gradient."""
    vocab = _vocab(global_vocab_size, vocab_parallel_group)
    temperature = logits.temperature if isinstance(logits, UnmadeLogits) else None
    stats = token_stats(
        logits.layer() if isinstance(logits, UnmadeLogits) else logits,
        labels,
        entropy=return_entropy,
        ignore_index=IGNORE_INDEX,
        temperature=1.0 if temperature is None else temperature,
        vocab=vocab,
    )
    _check_no_padding(logits, vocab)
    assert stats.logprob is not None
    return stats.logprob if stats.entropy is None else (stats.logprob, stats.entropy.detach())


def _vocab(size: int | None, group: dist.ProcessGroup | None) -> Vocab | None:
    if group is None:
        return None
    if size is None:
        raise ValueError(
            "global_vocab_size is None, but tensor parallelism splits the vocabulary; "
            "set it to the model's vocab_size"
        )
    return Vocab(size, group)


def _check_no_padding(logits: Tensor | UnmadeLogits, vocab: Vocab | None) -> None:
    """torchtitan has no padding columns. Checked last, so that no peer is left in a collective."""
    width = len(logits.weight) if isinstance(logits, UnmadeLogits) else logits.shape[-1]
    if vocab is not None and width and (end := place(vocab)[0] + width) > vocab.size:
        raise ValueError(
            f"global_vocab_size is {vocab.size}, but this rank's logits end at class {end}; "
            "set it to the model's vocab_size"
        )
