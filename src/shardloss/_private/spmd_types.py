"""spmd_types."""

import sys
from typing import Any

import torch


def checker() -> Any:
    """The `spmd_types` module if its checker is on, and otherwise None. It is never imported."""
    module = None if torch.compiler.is_compiling() else sys.modules.get("spmd_types")
    return module if module is not None and module.is_type_checking() else None


def checks_globally() -> bool:
    from spmd_types import _state

    return bool(_state._is_global())


def is_strict() -> bool:
    from spmd_types import _state

    return bool(_state.is_strict())
