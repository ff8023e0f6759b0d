"""The schedule: which tokens and which classes go through the output layer together."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._records import present
from shardloss.kernels.contract import TILE
from shardloss.kernels.matmul import ALIGNMENT
from shardloss.linear.plan import (
    PACKED_SIXTEENTHS,
    Job,
    Sizes,
    Tiling,
    divide_up,
    logit_bytes,
    operand_of,
)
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
        per_token = (request.scored, request.scale, request.soft.probs)
        scored, scale, probs = (None if x is None else self.take(x) for x in per_token)
        targets, soft = self.take(request.targets), request.soft._replace(probs=probs)
        return request._replace(targets=targets, scored=scored, scale=scale, soft=soft)

    def _flattened(self, tensor: Tensor) -> Tensor:
        return tensor.flatten(0, self.token_dims - 1) if self.token_dims else tensor.unsqueeze(0)


class ScoredRows(NamedTuple):
    """Which tokens were not skipped, so that backward need not wait for the device to say."""

    rows: Tensor | None = None  # padded to the token count, which a compiler must know
    length: Tensor | None = None  # on the CPU


class Schedule:
    """`count` chunks of at most `capacity` tokens, each in blocks of at most `block` classes.

    The chunks follow from the token count and the vocabulary alone. So ranks that exchange
    statistics stay in step whatever their shard widths. Blocks are each rank's own matter.
    """

    def __init__(self, job: Job, tiling: Tiling, scored: ScoredRows = ScoredRows()) -> None:  # noqa: B008
        request = job.request
        sizes = self.sizes = Sizes(job.student, job.teacher, request)
        self.packs, self.may_skip = sizes.packs(tiling.holds), sizes.may_skip
        self.count = sizes.chunks(tiling)
        self.capacity = divide_up(sizes.tokens, self.count)

        self.block = self.columns = matmul_columns(sizes)
        if self.capacity and (self.packs or sizes.tiles_by_classes(tiling)):
            room = tiling.workspace_bytes // self.capacity
            room -= sizes.width * PACKED_SIXTEENTHS // 16 if self.packs else 0
            most_tiles = max(1, room // (TILE * (4 if self.packs else logit_bytes(sizes.operand))))
            tiles = divide_up(self.columns, TILE)
            blocks = max(1, divide_up(tiles, most_tiles))
            self.block = min(self.columns, divide_up(tiles, blocks) * TILE)
        one_matrix = sizes.plain and sizes.layers[0].layer.adapter is None
        narrow = sizes.operand.itemsize == 2
        self.own_matmul = request.backend == "triton_matmul" and one_matrix and narrow

        self._rows: Tensor | None = None  # of the scored tokens, if others may be skipped
        if scored.rows is not None:
            self._rows = scored.rows[: scored.length]
        elif self.may_skip:
            self._rows = torch.nonzero(present(request.scored).flatten())[:, 0]
        self._total = sizes.tokens if self._rows is None else len(self._rows)
        self.skips = self._total < sizes.tokens

    def scored_rows(self) -> ScoredRows:
        if self._rows is None:
            return ScoredRows()
        rows = torch.nn.functional.pad(self._rows, (0, self.sizes.tokens - self._total))
        return ScoredRows(rows, torch.tensor(self._total, device="cpu"))

    def __iter__(self) -> Iterator[Chunk]:
        total, dims = self._total, len(self.sizes.token_shape)
        used = max(1, divide_up(total, max(1, self.capacity)))
        # Empty chunks come first, so that the last has a matmul to hide a reduction behind.
        for i in range(used - self.count if self.sizes.request.classes.axes else 0, used):
            run = slice(max(0, total * i // used), max(0, total * (i + 1) // used))
            rows = present(self._rows)[run] if self.skips else run
            yield Chunk(dims, rows, size=run.stop - run.start, last=i == used - 1)


def matmul_columns(sizes: Sizes) -> int:
    """How many of the weight's rows go into the matmuls: padding too, as far as it aligns them."""
    classes = sizes.request.classes
    if all(operand_of(source).itemsize > 2 for source in sizes.sources):
        return classes.width
    return min(classes.columns, divide_up(classes.width, ALIGNMENT) * ALIGNMENT)
