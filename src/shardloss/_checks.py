"""Checks that need no tensor values and no other rank."""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int64, torch.int32, torch.uint8)


def is_dtensor(value: Any) -> bool:
    # Importing DTensor takes most of a second, which users of plain tensors should not pay.
    if type(value) is Tensor or not isinstance(value, Tensor):
        return False
    if not torch.compiler.is_compiling() and "torch.distributed.tensor" not in sys.modules:
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(value, DTensor)


def wants_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def check_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")


def check_floats(name: str, value: Any) -> None:
    if not isinstance(value, Tensor) or value.dtype not in FLOATS:
        check_tensor(name, value)
        raise TypeError(
            f"{name} must be float64, float32, bfloat16 or float16, got {value.dtype}; "
            "convert it with .float()"
        )


def check_indices(name: str, value: Any) -> None:
    check_tensor(name, value)
    if value.dtype not in INDICES:
        raise TypeError(not_indices(name, value))


def not_indices(name: str, value: Tensor) -> str:
    return (
        f"{name} must hold int64 class indices, got {value.dtype}; "
        "convert it with .long(), or .int() for int32"
    )


def check_integer(name: str, value: Any, *, least: float = -math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if least != -math.inf and not value >= least:  # type: ignore[operator]
        raise ValueError(f"{name} must be at least {least}, got {value}")


def check_number(name: str, value: Any, *, zero: bool = False, most: float = math.inf) -> None:
    """`value` must be finite and positive, or zero if allowed, and no more than `most`."""
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not ((value >= 0 if zero else value > 0) and value <= most and value < math.inf):  # type: ignore[operator]
        lower = "at least 0" if zero else "positive"
        upper = "finite" if most == math.inf else f"at most {most}"
        raise ValueError(f"{name} must be {lower} and {upper}, got {value}")


def check_choice(name: str, value: Any, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")
