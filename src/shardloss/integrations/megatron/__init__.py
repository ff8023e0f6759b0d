"""A fused loss for Megatron-Core's models, and a forward step whose every term is exact."""

from shardloss.integrations.megatron.fuse import fuse_loss
from shardloss.integrations.megatron.step import ForwardStep

__all__ = ["ForwardStep", "fuse_loss"]
