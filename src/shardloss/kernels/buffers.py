"""Allocation of large outputs."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from shardloss import _torch_private

# glibc serves anything larger from fresh pages on every call; smaller blocks it recycles.
_FRESH_PAGES_BYTES = 32 * 2**20
_ALIGNMENT = 64


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, but on huge pages when the tensor is large and on the CPU.

    Faulting in a fresh gradient 4 KiB at a time costs more than computing it. NumPy asks the
    kernel for huge pages, and torch by default does not.
    """
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or _torch_private.is_simulated() or size < _FRESH_PAGES_BYTES:
        return torch.empty(shape, dtype=dtype, device=device)
    import numpy as np

    raw = np.empty(size + _ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % _ALIGNMENT
    # Autograd adds to a gradient in place only if no view or storage object shares its memory.
    return torch.frombuffer(raw[skip : skip + size], dtype=dtype).resize_(shape)


def empty_like(tensor: Tensor) -> Tensor:
    """`empty`, with the strides that `torch.empty_like` gives."""
    if tensor.is_contiguous():
        return empty(tensor.shape, tensor.dtype, tensor.device)
    strides = torch.empty_like(tensor, device="meta").stride()
    return empty((tensor.numel(),), tensor.dtype, tensor.device).as_strided_(tensor.shape, strides)
