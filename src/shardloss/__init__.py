"""Loss functions for sharded PyTorch training.

Under any sharding, the loss and every gradient equal those of one process on the whole batch, and
the logits are never gathered. The names here are the public interface.
"""

from shardloss.integrations.deferred.fuse import fuse_head, unfuse_head
from shardloss.integrations.torch_patch import patch, unpatch
from shardloss.kernels.backends import use_backend
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.losses.deferred_mean import DeferredMean
from shardloss.losses.distillation import TopK, distillation_loss
from shardloss.losses.global_mean import GlobalMean
from shardloss.losses.linear_cross_entropy import linear_cross_entropy
from shardloss.losses.modules import CrossEntropyLoss, NLLLoss
from shardloss.losses.nll_loss import nll_loss
from shardloss.losses.sequences import reduce_sequences
from shardloss.losses.shift import shift_labels
from shardloss.losses.token_loss import token_loss
from shardloss.losses.token_stats import TokenStats, token_stats
from shardloss.sharding.vocab import Vocab
from shardloss.softmax.linear_logits import LinearLogits

__version__ = "0.1.0"

__all__ = [
    "CrossEntropyLoss",
    "DeferredMean",
    "GlobalMean",
    "LinearLogits",
    "NLLLoss",
    "TokenStats",
    "TopK",
    "Vocab",
    "cross_entropy",
    "distillation_loss",
    "fuse_head",
    "linear_cross_entropy",
    "nll_loss",
    "patch",
    "reduce_sequences",
    "shift_labels",
    "token_loss",
    "token_stats",
    "unfuse_head",
    "unpatch",
    "use_backend",
]
