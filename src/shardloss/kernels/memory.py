"""How logits lie in memory: making room for them, and cutting any layout into matrices."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from shardloss import _private
from shardloss._records import map_tensors, tensors_in
from shardloss.kernels.contract import NARROW

_Matrices = TypeVar("_Matrices", bound=tuple[Tensor | None, ...])
_PerToken = TypeVar("_PerToken", bound=tuple[object, ...])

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
    if small or device.type != "cpu" or _private.simulation.is_simulated():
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
    matrices: _Matrices,
    per_token: _PerToken,
    *,
    bounded: bool,
    stacks: bool = False,
    writes: bool = False,
) -> Iterator[tuple[_Matrices, _PerToken]]:
    """For each run of tokens, its rows of the tensors in `matrices` and in `per_token`.

    The former are ``[..., columns]``, and become matrices with unit column stride. Where no view
    has that they are copied, and if the caller `writes` to the first, it is copied back. A block
    that needs a copy has a bounded size. All have if `bounded`, for a kernel with temporaries as
    large as its block. The latter become contiguous, so one that is written to must be so already.

    For a kernel that takes `stacks`, narrow rows are not copied if they can be viewed as one.
    The matrices may differ in their columns, since a layer makes only some of its padding.
    """
    given = tensors_in(matrices)
    *tokens, columns = given[0].shape
    rows, plain = math.prod(tokens), all(map(_is_matrix, given))
    # On a CPU a block should stay in cache; on a GPU it should outweigh its launches.
    most_rows = max(1, (2**20 if given[0].is_cpu else 2**25) // max(1, columns))
    if not plain and stacks and rows and columns <= NARROW and (shape := _stack_shape(given)):
        yield (
            map_tensors(matrices, lambda x: x.view(*shape, x.shape[-1])),
            map_tensors(per_token, lambda x: x.contiguous().view(rows, *x.shape[len(tokens) :])),
        )
    elif rows > most_rows and (bounded or not plain):
        # Runs along the first dimension; or if one index of it is too much, each to be cut further.
        step = most_rows // (rows // tokens[0])
        for i in range(0, tokens[0], step or 1):
            take = operator.itemgetter(slice(i, i + step) if step else i)
            parts = map_tensors((matrices, per_token), take)
            yield from blocks(*parts, bounded=bounded, stacks=stacks, writes=writes)
    elif rows:
        if not plain:
            matrices = map_tensors(matrices, lambda x: x if _is_matrix(x) else x.contiguous())
        block = matrices, map_tensors(per_token, Tensor.contiguous)
        if len(tokens) != 1:
            block = map_tensors(block, lambda x: x.view(rows, *x.shape[len(tokens) :]))
        yield block
        if writes and not _is_matrix(given[0]):
            given[0].copy_(tensors_in(matrices)[0])


def _is_matrix(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1:
        return False
    return _is_one_run(tensor, slice(0, -1))


def _is_one_run(tensor: Tensor, among: slice) -> bool:
    """Whether these dimensions can be viewed as one."""
    dims = [
        (n, s) for n, s in zip(tensor.shape[among], tensor.stride()[among], strict=True) if n > 1
    ]
    return all(dims[i][1] == math.prod(dims[i + 1]) for i in range(len(dims) - 1))


def _stack_shape(tensors: Sequence[Tensor]) -> tuple[int, ...] | None:
    """One or two sizes as which all their tokens can be viewed, if there are such."""
    tokens = tensors[0].shape[:-1]
    for cut in range(max(1, len(tokens))):
        if all(_is_one_run(x, slice(0, cut)) and _is_one_run(x, slice(cut, -1)) for x in tensors):
            rows = math.prod(tokens[cut:])
            return (math.prod(tokens[:cut]), rows) if cut else (rows,)
    return None


def may_overlap(tensor: Tensor) -> bool:
    """Whether two elements could share memory, as after `expand` or `unfold`."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
