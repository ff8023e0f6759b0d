"""The schedule: which tokens and which classes go through the output layer together."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardloss.kernels.contract import TILE
from shardloss.kernels.matmul import ALIGNMENT
from shardloss.linear.plan import AGAIN, KEPT, PACKED_SIXTEENTHS, Plan, Sizes, divide_up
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


class ScoredRows(NamedTuple):
    """Which tokens were not skipped, so that backward need not wait for the device to say."""

    rows: Tensor | None = None  # padded to the token count, which a compiler must know
    length: Tensor | None = None  # on the CPU


class Schedule:
    """`count` chunks of at most `capacity` tokens, each in blocks of at most `block` classes.

    The chunks follow from the token count and the vocabulary alone. So ranks that exchange
    statistics stay in step whatever their shard widths, and even if bad input makes them skip
    different tokens. Blocks are each rank's own matter.
    """

    def __init__(self, sizes: Sizes, request: Request, plan: Plan, scored: ScoredRows) -> None:
        self.mode, workspace = plan
        self._tokens, self._total = sizes.layers[0].hidden.shape[:-1], sizes.tokens
        self._sharded = bool(request.classes.axes)
        self.packs, self.may_skip = sizes.packs(plan.mode), sizes.may_skip
        by_classes = plan.mode == AGAIN and sizes.tiles_by_classes(workspace)
        most_tokens = max(1, workspace // sizes.token_bytes(plan.mode))
        single = by_classes or plan.mode == KEPT
        self.count = 1 if single else max(1, divide_up(self._total, most_tokens))
        self.capacity = divide_up(self._total, self.count)

        self.block = self.columns = columns(sizes, request)
        if self.capacity and (self.packs or by_classes):
            room = workspace // self.capacity
            room -= sizes.width * PACKED_SIXTEENTHS // 16 if self.packs else 0
            most_tiles = max(1, room // (TILE * (4 if self.packs else sizes.logit_bytes())))
            tiles = divide_up(self.columns, TILE)
            blocks = max(1, divide_up(tiles, most_tiles))
            self.block = min(self.columns, divide_up(tiles, blocks) * TILE)
        self.plain = sizes.plain
        narrow = sizes.operands[0].itemsize == 2
        one_matrix = self.plain and sizes.layers[0].adapter is None
        self.own_matmul = request.backend == "triton_matmul" and one_matrix and narrow

        self._scored: Any = None
        if scored.rows is not None:
            self._scored = scored.rows[: scored.length]
        elif self.may_skip:
            self._scored = torch.nonzero(request.scored.flatten())[:, 0]  # type: ignore[union-attr]
        self.skips = self.may_skip and len(self._scored) < self._total
        self._kept = self._scored if self.skips else None

    def scored_rows(self) -> ScoredRows:
        if not self.may_skip:
            return ScoredRows()
        count = len(self._scored)
        rows = torch.nn.functional.pad(self._scored, (0, self._total - count))
        return ScoredRows(rows, torch.tensor(count, device="cpu"))

    def __iter__(self) -> Iterator[Chunk]:
        kept = self._total if self._kept is None else len(self._kept)
        used = max(1, divide_up(kept, max(1, self.capacity)))
        # Empty chunks come first, so that the last has a matmul to hide a reduction behind.
        for i in range(used - self.count if self._sharded else 0, used):
            rows = slice(max(0, kept * i // used), max(0, kept * (i + 1) // used))
            size, last = rows.stop - rows.start, i == used - 1
            yield Chunk(
                len(self._tokens), rows if self._kept is None else self._kept[rows], size, last
            )


def columns(sizes: Sizes, request: Request) -> int:
    """How many of the weight's rows go into the matmuls: padding too, as far as it aligns them."""
    classes = request.classes
    if all(operand.itemsize > 2 for operand in sizes.operands):
        return classes.width
    return min(classes.columns, divide_up(classes.width, ALIGNMENT) * ALIGNMENT)
