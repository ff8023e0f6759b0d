"""How logits lie in memory: making room for them, and cutting any layout into matrices."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _private

# glibc serves anything larger from fresh pages on every call; smaller blocks it recycles.
_FRESH_PAGES_BYTES = 32 * 2**20
_ALIGNMENT = 64


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `torch.empty`, but on huge pages when the tensor is large and on the CPU.

    Faulting in a fresh gradient 4 KiB at a time costs more than computing it. NumPy asks the
    kernel for huge pages, and torch by default does not.
    """
    size = math.prod(shape) * dtype.itemsize
    small = not isinstance(size, int) or size < _FRESH_PAGES_BYTES  # or one for each simulated rank
    if small or device.type != "cpu" or _private.is_simulated():
        return torch.empty(shape, dtype=dtype, device=device)
    import numpy as np

    raw = np.empty(size + _ALIGNMENT, np.uint8)
    skip = -raw.ctypes.data % _ALIGNMENT
    # Autograd adds to a gradient in place only if no view or storage object shares its memory.
    return torch.frombuffer(raw[skip : skip + size], dtype=dtype).resize_(shape)


def empty_like(tensor: Tensor) -> Tensor:
    """`empty`, with the strides that `torch.empty_like` gives."""
    if not tensor.is_cpu or tensor.numel() * tensor.itemsize < _FRESH_PAGES_BYTES:
        return torch.empty_like(tensor)
    strides = torch.empty_like(tensor, device="meta").stride()
    return empty((tensor.numel(),), tensor.dtype, tensor.device).as_strided_(tensor.shape, strides)


def check_not_freed(weight: Tensor) -> None:
    if weight.numel() and not weight.untyped_storage().nbytes():
        raise RuntimeError(
            "the linear weight's memory has been freed, as FSDP does when it reshards; "
            "it must be there in backward too, so use fuse_head, or pass a clone"
        )


def blocks(
    inputs: Sequence[Tensor | None],
    out: Tensor | None,
    per_token: Sequence[Tensor | None],
    bounded: bool,
) -> Iterable[list[Any]]:
    """For each run of tokens, its rows of `inputs`, of `out` and of `per_token`, in one list.

    `inputs` and `out` are ``[..., columns]``, and become matrices with unit column stride. Where
    no view has that, they are copied, and `out` is copied back. A block that needs a copy has a
    bounded size. All have if `bounded`, for a kernel with temporaries as large as its block.
    `per_token` tensors become contiguous, so one that is written to must be so already.
    """
    matrices: list[Any] = [*inputs, out]
    *tokens, columns = matrices[0].shape
    rows = math.prod(tokens)
    # On a CPU a block should stay in cache; on a GPU it should outweigh its launches.
    most_rows = max(1, (2**20 if matrices[0].is_cpu else 2**25) // max(1, columns))
    if rows > most_rows and (bounded or not all(map(_is_matrix, matrices))):
        return _in_runs(matrices, per_token, most_rows // (rows // tokens[0]), bounded)
    block: list[Any] = []
    for x in matrices:
        block.append(x if x is None or x.is_contiguous() or _is_matrix(x) else x.contiguous())
    for x in per_token:
        block.append(x if x is None else x.contiguous())
    written = block[len(inputs)]
    if rows and len(tokens) != 1:
        block = [x if x is None else x.view(rows, *x.shape[len(tokens) :]) for x in block]
    found = [block] if rows else []
    return found if out is None or written is out else _copied_back(found, written, out)


def _in_runs(
    matrices: list[Any], per_token: Sequence[Tensor | None], step: int, bounded: bool
) -> Iterator[list[Any]]:
    """Runs of `step` along the first dimension; or at 0, each index of it, to be cut further."""
    cut = len(matrices) - 1
    for i in range(0, len(matrices[0]), step or 1):
        key = slice(i, i + step) if step else i
        parts = [None if x is None else x[key] for x in (*matrices, *per_token)]
        yield from blocks(parts[:cut], parts[cut], parts[cut + 1 :], bounded)


def _copied_back(found: list[list[Any]], written: Tensor, out: Tensor) -> Iterator[list[Any]]:
    yield from found
    out.copy_(written)


def _is_matrix(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.is_contiguous():
        return True
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
        return False
    dims = [(n, s) for n, s in zip(tensor.shape[:-1], tensor.stride()[:-1], strict=True) if n > 1]
    return all(dims[i][1] == math.prod(dims[i + 1]) for i in range(len(dims) - 1))


def may_overlap(tensor: Tensor) -> bool:
    """Whether two elements could share memory, as after `expand` or `unfold`."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
