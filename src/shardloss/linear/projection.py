"""Where a pass's logits come from: the layer's first matmul, or stored rows."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from shardloss._records import map_tensors, present, tensors_in
from shardloss.kernels import matmul, memory
from shardloss.kernels.contract import TILE, Logits, compute_dtype
from shardloss.kernels.layer import has_own_kernels, layer_stats
from shardloss.kernels.statistics import RowStats
from shardloss.linear.layer import Linear
from shardloss.linear.plan import divide_up, operand_of
from shardloss.linear.schedule import Chunk, Schedule
from shardloss.softmax.statistics import Request


class Block(NamedTuple):
    """Some classes of a chunk, on their way to a gradient."""

    first: int  # column
    logits: Logits
    out: Tensor  # where to write the gradient
    bias: Tensor | None = None  # that the logits still lack


class SavedLogits(NamedTuple):
    """The packed logits that forward leaves for backward, with a row for every token."""

    values: Tensor | None = None
    peaks: Tensor | None = None

    def taken(self) -> "SavedLogits":
        """The only tensors with their memory, which autograd would hold to the end of backward."""
        own = map_tensors(self, Tensor.detach)
        for tensor in tensors_in(self):
            tensor.data = tensor.new_empty(0)
        return own


def row_length(columns: int, operand: torch.dtype) -> int:
    """Of a buffer. An odd vocabulary would otherwise get slow kernels."""
    unit = TILE if operand.itemsize == 2 else 64
    return divide_up(columns, unit) * unit


class Projection:
    """Makes a layer's logits. Each buffer is allocated on first use, and serves every chunk."""

    def __init__(self, source: Linear, schedule: Schedule, saved: SavedLogits, masks: bool) -> None:
        """`masks` is for a pass that will ask for `masked_rows`."""
        memory.check_not_freed(source.layer.weight)
        self._source, self._schedule, self._saved = source, schedule, saved
        self._operand, self._wide = operand_of(source), compute_dtype(source.precision)
        self._scored = schedule.sizes.request.scored if masks and not schedule.skips else None
        self._own_matmul = schedule.own_matmul
        self.masks_late = self._scored is not None and saved.values is not None
        used = source.layer.by_class(lambda x: x.detach()[: schedule.columns])
        weight = used.weight.to(self._operand) if self._own_matmul else used.weight
        self.weight = matmul.Weight(weight, used.adapter, source.precision)
        self._bias, self._columns = used.bias, len(weight)
        self._buffers: dict[str, Tensor] = {}
        self._held: Logits | None = None

    def load(self, chunk: Chunk, part: Request) -> None:
        self.rows = self._round(chunk.take(self._source.layer.hidden))
        self._chunk, self._part, self._held = chunk, part, None
        if self._scored is not None and not self.masks_late:
            self.rows = self._masked()
        (values, peaks), self._saved = self._saved, SavedLogits()  # they are one chunk
        if values is not None and peaks is not None:
            self._held = part.logits(values[: chunk.size, : self._columns], peaks[: chunk.size])

    def masked_rows(self) -> Tensor:
        """An ignored token's zero gradient would not cancel a NaN in the weight's matmul."""
        return self._masked() if self.masks_late else self.rows

    def whole(self) -> Tensor:
        """The chunk's logits, where the schedule has one block."""
        self._held = self._part.logits(next(self._product(slice(None)).blocks())[1])
        return self._held.values

    def sums(self) -> RowStats:
        """Those of the chunk's logits, which stay for `blocks` if the schedule has room."""
        product, columns = self._product(slice(None)), self._columns
        if self._schedule.packs:
            values = self._buffer("packed", torch.float16, columns)
        elif self._schedule.block >= columns and self._operand == self._wide:
            values = self._buffer("scratch", self._wide, columns)
        else:
            values = self.rows.new_empty(()).expand(len(self.rows), columns)
        sums, self._held = self._read(product, self._part.logits(values), self._schedule.packs)
        return sums

    def saved(self) -> SavedLogits:
        peaks = present(present(self._held).peaks)
        if len(peaks) < self._schedule.capacity:  # tokens were skipped
            peaks = torch.nn.functional.pad(peaks, (0, 0, 0, self._schedule.capacity - len(peaks)))
        return SavedLogits(self._buffers["packed"], peaks)

    def blocks(self, overwrite: bool) -> Iterator[Block]:
        """For the gradient. Without `overwrite`, the logits that are held stay as they are."""
        columns = self._columns
        step = max(1, columns if self._held is not None and overwrite else self._schedule.block)
        for first in range(0, max(1, columns), step):
            yield self._block(first, min(first + step, columns), overwrite)

    def _block(self, first: int, stop: int, overwrite: bool) -> Block:
        logits, bias = self._logits(first, stop)
        if overwrite:
            self._held = None  # so that its peaks go with the block
        if overwrite and logits.values.dtype.itemsize == self._operand.itemsize:
            return Block(first, logits, logits.values.view(self._operand), bias)
        return Block(first, logits, self._buffer("gradient", self._operand, stop - first), bias)

    def _logits(self, first: int, stop: int) -> tuple[Logits, Tensor | None]:
        start = self._part.classes.start + first
        if self._held is not None:
            values, peaks = self._held.values[:, first:stop], self._held.peaks
            peaks = None if peaks is None else peaks[:, first // TILE : divide_up(stop, TILE)]
            return self._held._replace(values=values, start=start, peaks=peaks), None
        product = self._product(slice(first, stop))
        if not self._own_matmul:
            bias, part = None, self._part
            if self._schedule.sizes.plain and has_own_kernels(self.rows, part.soft, part.backend):
                product, bias = product._replace(bias=None), product.bias
            return part.logits(next(product.blocks())[1])._replace(start=start), bias
        values = self._buffer("packed", torch.float16, self._schedule.block)[:, : stop - first]
        logits = self._part.logits(values)._replace(start=start)
        return self._read(product, logits, packs=True)[1], None

    def _read(
        self, product: matmul.Product, logits: Logits, packs: bool
    ) -> tuple[RowStats, Logits]:
        part = self._part
        return layer_stats(
            product=product,
            logits=logits,
            packs=packs,
            soft=part.soft_to_sum(),
            targets=part.targets,
            scored=part.scored,
            needs=part.needs,
            backend=part.backend,
        )

    def _product(self, classes: slice) -> matmul.Product:
        scratch = None
        if not self._own_matmul:
            scratch = self._buffer("scratch", self._wide, self._schedule.block)
        bias = None if self._bias is None else self._bias[classes]
        return matmul.Product(self.rows, self.weight.of(classes), bias, scratch)

    def _buffer(self, name: str, dtype: torch.dtype, columns: int) -> Tensor:
        if name not in self._buffers:
            shape = (self._schedule.capacity, row_length(columns, self._operand))
            self._buffers[name] = memory.empty(shape, dtype, self.rows.device)
        return self._buffers[name][: len(self.rows), :columns]

    def _masked(self) -> Tensor:
        return self.rows.where(self._chunk.take(present(self._scored))[:, None], 0)

    def _round(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._source.precision).to(self._operand)


class StoredRows:
    """Stored logits beside a layer, as in distillation, with the methods of `Projection`."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    def load(self, chunk: Chunk, part: Request) -> None:
        self.rows, self._part = chunk.take(self._logits), part

    def whole(self) -> Tensor:
        return self.rows

    def blocks(self, overwrite: bool) -> Iterator[Block]:
        yield Block(0, self._part.logits(self.rows), self.rows.new_empty(self.rows.shape))
