"""The schedule: which tokens go through the output layer together."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss.sharding.classes import ClassShard
from shardloss.softmax.statistics import Query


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

    def take_optional(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self.take(tensor)

    def put(self, whole: Tensor, part: Tensor) -> None:
        """The reverse of `take`, into a contiguous tensor."""
        self._flattened(whole)[self.rows] = part

    def of(self, query: Query) -> Query:
        return query._replace(
            targets=self.take(query.targets),
            scored=self.take_optional(query.scored),
            scale=self.take_optional(query.scale),
            dense=query.dense._replace(probs=self.take_optional(query.dense.probs)),
        )

    def _flattened(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, self.token_dims - 1) if self.token_dims else tensor.unsqueeze(0)


class Schedule:
    """Chunks of at most `capacity` tokens.

    The number of chunks and their capacity follow from the token count and the vocabulary alone.
    So ranks that exchange statistics stay in step whatever their shard widths, and even if bad
    input makes them skip different tokens.
    """

    def __init__(
        self,
        tokens: Sequence[int],
        classes: ClassShard,
        workspace_bytes: int,
        bytes_per_class: int,
        bytes_per_token: int,
        skip_unless: Tensor | None,
    ) -> None:
        self._tokens = tuple(tokens)
        self._total = math.prod(tokens)
        width = _divide_up(classes.size, math.prod(axis.ranks for axis in classes.axes))
        most = max(1, workspace_bytes // (width * bytes_per_class + bytes_per_token))
        self._count = max(1, _divide_up(self._total, most))
        self.capacity = _divide_up(self._total, self._count)
        self.classes = classes._replace(capacity=self.capacity)
        self._kept = None if skip_unless is None else torch.nonzero(skip_unless.flatten())[:, 0]
        if self._kept is not None and len(self._kept) == self._total:
            self._kept = None
        self.skips = self._kept is not None

    def __iter__(self) -> Iterator[Chunk]:
        kept = self._total if self._kept is None else len(self._kept)
        used = max(1, _divide_up(kept, max(1, self.capacity)))
        # Empty chunks come first, so that the last has a matmul to hide a reduction behind.
        for i in range(used - self._count if self.classes.axes else 0, used):
            rows = slice(max(0, kept * i // used), max(0, kept * (i + 1) // used))
            size, last = rows.stop - rows.start, i == used - 1
            yield Chunk(
                len(self._tokens), rows if self._kept is None else self._kept[rows], size, last
            )


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)
