"""Cuts logits of any shape and strides into the matrices that backends take."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    """A run of tokens."""

    where: tuple[int | slice, ...]  # in a tensor of the tokens' shape
    span: slice  # in the flattened tokens

    def read(self, tensor: Tensor) -> Tensor:
        """These rows of ``[..., columns]`` as a matrix: a view if possible, else a small copy."""
        part = tensor[self.where] if self.where else tensor
        part = part if _is_matrix(part) else part.contiguous()
        return part.view(self.span.stop - self.span.start, part.shape[-1])

    def scratch(self, out: Tensor) -> Tensor:
        """A matrix for these rows of `out`; hand it to `commit` once it is written."""
        part = out[self.where] if self.where else out
        shape = (self.span.stop - self.span.start, part.shape[-1])
        return part.view(shape) if _is_matrix(part) else part.new_empty(shape)

    def commit(self, matrix: Tensor, out: Tensor) -> None:
        part = out[self.where] if self.where else out
        if not _is_matrix(part):
            part.copy_(matrix.view(part.shape))


def cut(tensors: Sequence[Tensor | None], *, always: bool) -> Iterator[Block]:
    """Blocks that cover the tokens of `tensors`, which are ``[..., columns]``.

    A block that has to be copied has a bounded size. With `always`, every block has.
    """
    present = [tensor for tensor in tensors if tensor is not None]
    # On a CPU a block should stay in cache; on a GPU it should outweigh its launches.
    elements = 2**20 if present[0].device.type == "cpu" else 2**25
    most_rows = max(1, elements // max(1, present[0].shape[-1]))
    if math.prod(present[0].shape[:-1]):
        yield from _walk(present, (), 0, most_rows, always)


# Not nested in `cut`: a closure that calls itself is a cycle, and trainers turn the collector off.
def _walk(
    parts: list[Tensor], where: tuple[int | slice, ...], first: int, most_rows: int, always: bool
) -> Iterator[Block]:
    tokens = parts[0].shape[:-1]
    rows = math.prod(tokens)
    if rows <= most_rows or (not always and all(map(_is_matrix, parts))):
        yield Block(where, slice(first, first + rows))
        return
    inner = rows // tokens[0]
    if inner > most_rows:
        for i in range(tokens[0]):
            rows_of_i = [part[i] for part in parts]
            yield from _walk(rows_of_i, (*where, i), first + i * inner, most_rows, always)
        return
    step = most_rows // inner
    for i in range(0, tokens[0], step):
        stop = min(i + step, tokens[0])
        yield Block((*where, slice(i, stop)), slice(first + i * inner, first + stop * inner))


def _is_matrix(tensor: Tensor) -> bool:
    if tensor.is_contiguous():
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


def flat(tensor: Tensor, rows: int, *trailing: int) -> Tensor:
    """Per-token values as the contiguous ``[rows, *trailing]`` that backends take."""
    return torch.reshape(tensor, (rows, *trailing)).contiguous()
