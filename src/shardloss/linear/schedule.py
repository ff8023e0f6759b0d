"""The schedule: which tokens go through the output layer together."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss.kernels import matmul
from shardloss.kernels.contract import compute_dtype
from shardloss.linear.layer import Layer
from shardloss.softmax.statistics import Request


class Chunk(NamedTuple):
    token_dims: int
    rows: slice | Tensor  # among the flattened tokens
    size: int
    last: bool

    def take(self, tensor: Tensor) -> Tensor:
        """This chunk's ``[size, ...]`` part of a tensor whose leading dimensions are the tokens."""
        tensor, rows = tensor.detach(), self.rows
        if self.token_dims < 2 or tensor.is_contiguous():
            flat = self._flattened(tensor)
            return flat[rows] if isinstance(rows, slice) else flat.index_select(0, rows)
        # Flattening would copy all of it for every chunk.
        if isinstance(rows, slice):
            rows = torch.arange(rows.start, rows.stop, device=tensor.device)
        index: list[Tensor] = []
        for size in reversed(tensor.shape[: self.token_dims]):
            index, rows = [rows % size, *index], rows // size
        return tensor[tuple(index)]

    def put(self, whole: Tensor, part: Tensor) -> None:
        """The reverse of `take`, into a contiguous tensor."""
        self._flattened(whole)[self.rows] = part

    def of(self, request: Request) -> Request:
        per_token = (request.targets, request.scored, request.scale, request.soft.probs)
        targets, scored, scale, probs = (None if x is None else self.take(x) for x in per_token)
        soft = request.soft._replace(probs=probs)
        return request._replace(targets=targets, scored=scored, scale=scale, soft=soft)  # type: ignore[arg-type]

    def _flattened(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, self.token_dims - 1) if self.token_dims else tensor.unsqueeze(0)


class Schedule:
    """Chunks of at most `capacity` tokens.

    The number of chunks and their capacity follow from the token count and the vocabulary alone.
    So ranks that exchange statistics stay in step whatever their shard widths, and even if bad
    input makes them skip different tokens.
    """

    def __init__(self, layers: Sequence[Layer], request: Request) -> None:
        self._tokens, self._sharded = layers[0].hidden.shape[:-1], bool(request.classes.axes)
        self._total = math.prod(self._tokens)
        ranks = math.prod(axis.ranks for axis in request.classes.axes)
        width = _divide_up(request.classes.size, ranks)
        token_bytes = sum(_bytes_for_a_token(layer, width) for layer in layers)
        self._kept = None
        if request.scored is not None and all(layer.skip_ignored for layer in layers):
            self._kept = torch.nonzero(request.scored.flatten())[:, 0]
            if request.soft.probs is not None:
                token_bytes += width * request.soft.probs.itemsize  # the kept rows are copied
        workspace = min(layer.workspace_bytes for layer in layers if layer.weight is not None)
        self._count = max(1, _divide_up(self._total, max(1, workspace // token_bytes)))
        self.capacity = _divide_up(self._total, self._count)
        if self._kept is not None and len(self._kept) == self._total:
            self._kept = None
        self.skips = self._kept is not None

    def __iter__(self) -> Iterator[Chunk]:
        kept = self._total if self._kept is None else len(self._kept)
        used = max(1, _divide_up(kept, max(1, self.capacity)))
        # Empty chunks come first, so that the last has a matmul to hide a reduction behind.
        for i in range(used - self._count if self._sharded else 0, used):
            rows = slice(max(0, kept * i // used), max(0, kept * (i + 1) // used))
            size, last = rows.stop - rows.start, i == used - 1
            yield Chunk(
                len(self._tokens), rows if self._kept is None else self._kept[rows], size, last
            )


def _bytes_for_a_token(layer: Layer, width: int) -> int:
    if layer.weight is None:  # a copy of its stored row, and one for the gradient
        return 2 * width * layer.hidden.itemsize
    wide = compute_dtype(layer.precision)
    narrow = matmul.operand_dtype(layer.hidden.device, layer.precision)
    # Its logits, their gradient if that cannot overwrite them, its hidden state and that gradient.
    logit_bytes = wide.itemsize + (0 if narrow == wide else narrow.itemsize)
    return width * logit_bytes + 2 * layer.hidden.shape[-1] * wide.itemsize


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)
