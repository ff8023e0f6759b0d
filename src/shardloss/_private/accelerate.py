"""accelerate."""

from typing import Any

import torch


def is_prepared(value: object) -> bool:
    return bool(vars(value).get("_is_accelerate_prepared")) if hasattr(value, "__dict__") else False


def add_loader(state: Any, loader: object) -> None:
    """Make it the one that a `GradientState` asks whether the data has ended."""
    state._add_dataloader(loader)


def remove_loader(state: Any, loader: object) -> None:
    state._remove_dataloader(loader)


def let_prepare_again(model: torch.nn.Module) -> None:
    vars(model).pop("_is_accelerate_prepared", None)
