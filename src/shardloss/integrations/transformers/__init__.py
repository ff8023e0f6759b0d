"""Hugging Face transformers: a fused loss for language models, and a Trainer with exact means."""

from shardloss.integrations.transformers.fuse import fuse_loss
from shardloss.integrations.transformers.trainer import Trainer

__all__ = ["Trainer", "fuse_loss"]
