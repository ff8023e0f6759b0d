"""Lightning."""

import sys
from typing import Any

import torch


def trainer_of(module: torch.nn.Module) -> Any:
    """The trainer that a LightningModule is attached to, and otherwise None."""
    packages = [sys.modules.get(name) for name in ("lightning.pytorch", "pytorch_lightning")]
    kinds = tuple(package.LightningModule for package in packages if package is not None)
    return vars(module).get("_trainer") if isinstance(module, kinds) else None
