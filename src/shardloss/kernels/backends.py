"""Which backend runs a call."""

import contextlib
import functools
import importlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._checks import FLOATS
from shardloss.kernels.contract import Backend

_NAMES = ("torch", "numba", "triton")
# Below this, a call is too quick to be worth a wait for the JIT.
NUMBA_MIN_ELEMENTS = 2**19
_NUMBA_MIN_CLASSES = 256  # where the number of rows may not count


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name = "auto"


_choice = _Choice()


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's losses, and their backward passes, on the named kernels.

    Without it, CUDA and ROCm inputs use ``"triton"``, large CPU inputs ``"numba"`` and the rest
    ``"torch"``. float64 always runs on ``"torch"``.

    >>> with shardloss.use_backend("torch"):
    ...     shardloss.cross_entropy(torch.zeros(1, 2), torch.tensor([0]))
    tensor(0.6931)
    """
    if name not in _NAMES:
        raise ValueError(f"backend must be one of {_NAMES}, got {name!r}")
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def requested_backend() -> str:
    """The name given to `use_backend`, or ``"auto"``. Backward reuses its forward's answer."""
    return _choice.name


def is_small(logits: Any) -> bool:
    """Whether a short path may take `logits`: plain CPU ones, for which no backend was chosen."""
    return (
        _torch_private.is_on_host(logits)
        and 0 < logits.numel() < NUMBA_MIN_ELEMENTS
        and (logits.dim() > 1 and logits.dtype in FLOATS and logits.is_contiguous())
        and _choice.name == "auto"
    )


def for_any_rows(name: str, device: torch.device, classes: int) -> str:
    """`name`, settled so that the choice, and so a row's bits, cannot depend on the other rows."""
    if name != "auto" or device.type != "cpu":
        return name
    return "numba" if classes >= _NUMBA_MIN_CLASSES else "torch"


def resolve(name: str, logits: Tensor) -> str:
    """The backend that serves `logits` when `name` is requested."""
    on_cpu = logits.device.type == "cpu"
    if name == "numba" and not on_cpu:
        raise ValueError(
            f"backend 'numba' needs CPU tensors, got input on {logits.device}; use 'torch'"
        )
    if logits.dtype == torch.float64:
        return "torch"
    if name == "triton":
        _check_triton_serves(logits)
    if name != "auto":
        return name
    if logits.device.type == "cuda":  # ROCm too
        return _default_for_gpus()
    return "numba" if on_cpu and logits.numel() >= NUMBA_MIN_ELEMENTS else "torch"


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"shardloss.kernels.{name}_backend"))


@functools.cache  # so it warns once
def _default_for_gpus() -> str:
    try:
        importlib.import_module("triton")
    except ImportError as error:
        warnings.warn(
            f"shardloss cannot import Triton ({error}), so it uses its slower torch kernels on "
            "this GPU; install the triton that matches your torch",
            stacklevel=2,
        )
        return "torch"
    return "triton"


def _check_triton_serves(logits: Tensor) -> None:
    try:
        from shardloss.kernels.triton_backend.launch import INTERPRETED
    except ImportError as error:
        raise ValueError(
            f"backend 'triton' cannot import Triton ({error}); install it, or use 'torch'"
        ) from error
    if not (logits.device.type == "cuda" or (INTERPRETED and logits.device.type == "cpu")):
        raise ValueError(
            f"backend 'triton' needs CUDA or ROCm tensors, got input on {logits.device}; use "
            "'torch', or for CPU tensors set TRITON_INTERPRET=1 before Triton is imported"
        )
