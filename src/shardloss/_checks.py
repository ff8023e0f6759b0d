"""Checks that need no tensor values and no other rank."""

import numbers
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeGuard, cast

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
INDICES = (torch.int64, torch.int32, torch.uint8)
# Of a numeric option. Beyond these, its product or quotient with a logit leaves float32's range.
SMALLEST, LARGEST = 1e-30, 1e30


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    # Importing DTensor takes most of a second, which users of plain tensors should not pay.
    if type(value) is Tensor or not isinstance(value, Tensor):
        return False
    if not torch.compiler.is_compiling() and "torch.distributed.tensor" not in sys.modules:
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(value, DTensor)


def wants_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def check_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Tensor, got {type(value).__name__}")
    return value


def check_floats(name: str, value: object) -> Tensor:
    tensor = check_tensor(name, value)
    if tensor.dtype not in FLOATS:
        raise TypeError(
            f"{name} must be float64, float32, bfloat16 or float16, got {tensor.dtype}; "
            "convert it with .float()"
        )
    return tensor


def check_indices(name: str, value: object) -> None:
    tensor = check_tensor(name, value)
    if tensor.dtype not in INDICES:
        raise TypeError(not_indices(name, tensor))


def not_indices(name: str, value: Tensor) -> str:
    return (
        f"{name} must hold int64 class indices, got {value.dtype}; "
        "convert it with .long(), or .int() for int32"
    )


def as_integer(name: str, value: object, *, least: int | None = None) -> int:
    """A Python int, since arithmetic on one of NumPy's can overflow."""
    value = _python_scalar(value)
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        raise TypeError(f"{name} must be an int, got {value!r}")
    if least is not None and not value >= least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return cast(int, value)


def as_number(name: str, value: object, *, zero: bool = False, most: float = LARGEST) -> float:
    """A Python float, since arithmetic on one of NumPy's rounds to its dtype.

    It must be positive, or zero if allowed, and no more than `most`.
    """
    value = _python_scalar(value)
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    number = float(value)
    if not (number >= (0 if zero else SMALLEST) and number <= most):
        bounds = "at least 0 and" if zero else f"positive and finite: at least {SMALLEST} and"
        raise ValueError(f"{name} must be {bounds} at most {most}, got {value}")
    return number


def _python_scalar(value: object) -> object:
    """torch.compile shows a NumPy scalar as an array."""
    if isinstance(value, (np.generic, np.ndarray)) and value.ndim == 0:
        return value.item()
    return value


def may_change(number: float) -> bool:
    """Whether torch.compile holds it as a symbol, so that one graph serves its later values."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value

    return not has_static_value(number)


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {tuple(choices)}, got {value!r}")
