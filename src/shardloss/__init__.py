"""Loss functions for sharded PyTorch training.

Under any sharding, the loss and every gradient equal those of one process on the whole batch, and
the logits are never gathered. The names here are the public interface.
"""

from shardloss import _pickles  # noqa: F401
from shardloss._version import __version__ as __version__
from shardloss.fusion.fuse import fuse_head, unfuse_head
from shardloss.kernels.backends import use_backend
from shardloss.linear.logits import LinearLogits
from shardloss.losses.balance import balance_loss
from shardloss.losses.contrastive import contrastive_loss
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.losses.distillation import distillation_loss
from shardloss.losses.expert_load import expert_load
from shardloss.losses.linear_cross_entropy import linear_cross_entropy
from shardloss.losses.modules import CrossEntropyLoss, NLLLoss
from shardloss.losses.nll_loss import nll_loss
from shardloss.losses.reduce_tokens import reduce_tokens
from shardloss.losses.shift import shift_labels
from shardloss.losses.sparse_teacher import TopK
from shardloss.losses.token_loss import token_loss
from shardloss.losses.token_stats import TokenStats, token_stats
from shardloss.losses.top_k import top_k
from shardloss.means.deferred_mean import DeferredMean
from shardloss.means.global_mean import GlobalMean
from shardloss.means.sequences import reduce_sequences
from shardloss.patching.patch import patch, unpatch
from shardloss.sharding.vocab import Vocab

__all__ = [
    "CrossEntropyLoss",
    "DeferredMean",
    "GlobalMean",
    "LinearLogits",
    "NLLLoss",
    "TokenStats",
    "TopK",
    "Vocab",
    "balance_loss",
    "contrastive_loss",
    "cross_entropy",
    "distillation_loss",
    "expert_load",
    "fuse_head",
    "linear_cross_entropy",
    "nll_loss",
    "patch",
    "reduce_sequences",
    "reduce_tokens",
    "shift_labels",
    "token_loss",
    "token_stats",
    "top_k",
    "unfuse_head",
    "unpatch",
    "use_backend",
]
