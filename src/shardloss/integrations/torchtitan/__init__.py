"""Losses for torchtitan's `config.loss`."""

from shardloss.integrations.torchtitan.losses import CrossEntropyLoss, FusedCrossEntropyLoss

__all__ = ["CrossEntropyLoss", "FusedCrossEntropyLoss"]
