"""verl's fused log-probability and entropy on `token_stats`, for its FSDP and Megatron engines."""

from shardloss.integrations.verl.install import patch, unpatch

__all__ = ["patch", "unpatch"]
