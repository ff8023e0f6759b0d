"""Routes `torch.nn.functional` losses on DTensors to shardloss.

The functions in `torch.nn.functional` look up a native function on every call. Rebinding that one
reaches other threads, names imported earlier, checkpointing and torch.compile, and costs other ops
nothing. A torch function mode would break checkpointing.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss._checks import is_dtensor
from shardloss.losses.cross_entropy import cross_entropy
from shardloss.losses.nll_loss import nll_loss

_REDUCTIONS = ("none", "mean", "sum")  # by torch's code for them

_lock = threading.RLock()
_originals: dict[str, Callable[..., Tensor]] = {}


def _stock_dtype(loss: Tensor, *inputs: Tensor | None) -> Tensor:
    dtypes = [tensor.dtype for tensor in inputs if tensor is not None]
    dtype = functools.reduce(torch.promote_types, dtypes)
    if torch.is_autocast_enabled(loss.device.type):
        dtype = torch.promote_types(dtype, torch.float32)
    return loss if loss.dtype == dtype else loss.to(dtype)


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    loss = cross_entropy(
        input,
        target,
        weight,
        ignore_index=ignore_index,
        reduction=_REDUCTIONS[reduction],
        label_smoothing=label_smoothing,
    )
    return _stock_dtype(loss, input, target, weight)


def _nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
) -> Tensor:
    loss = nll_loss(
        input, target, weight, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction]
    )
    return _stock_dtype(loss, input)


_REPLACEMENTS: dict[str, Callable[..., Tensor]] = {
    "cross_entropy_loss": _cross_entropy,
    "nll_loss_nd": _nll_loss,
}


def _for_dtensors(exact: Callable[..., Tensor], stock: Callable[..., Tensor]) -> Any:
    def loss(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return (exact if is_dtensor(input) else stock)(input, *args, **kwargs)

    return loss


class _Patch:
    """As a context manager, restores the state from before the `patch` call."""

    def __init__(self, was_patched: bool) -> None:
        self._was_patched = was_patched

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        if not self._was_patched:
            unpatch()


def patch() -> _Patch:
    """Make `F.cross_entropy`, `F.nll_loss` and their modules exact and gather-free on DTensors.

    It holds for the whole process until `unpatch`, or to the end of a ``with`` block. Calls on
    plain tensors go to PyTorch as before.
    """
    with _lock:
        was_patched = bool(_originals)
        if not was_patched:
            native = _torch_private.native_functions()
            _originals.update({name: getattr(native, name) for name in _REPLACEMENTS})
            for name, exact in _REPLACEMENTS.items():
                setattr(native, name, _for_dtensors(exact, _originals[name]))
        return _Patch(was_patched)


def unpatch() -> None:
    """Undo `patch`, however often it was called."""
    with _lock:
        for name, original in _originals.items():
            setattr(_torch_private.native_functions(), name, original)
        _originals.clear()
