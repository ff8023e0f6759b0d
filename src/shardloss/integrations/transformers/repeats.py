"""Takes out the examples that accelerate repeats, so that all ranks get a full last batch."""

import collections
import copy
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import NamedTuple, TypeAlias

import torch
from accelerate import Accelerator, data_loader
from accelerate.utils import find_batch_size, send_to_device, slice_tensors
from torch import Tensor

from shardloss.integrations.transformers.task import IGNORED, LABELS

Batch = Mapping[str, object]


class RealPart(NamedTuple):
    batch: Batch
    is_filler: bool = False  # this rank has only repeats, and runs them for the others' sake
    is_ragged: bool = False  # whether any rank's batch has lost repeats

    def as_counted(self) -> Batch:
        """For `num_items_in_batch`, a filler has no labels. Its loss may need them."""
        labels = self._labels()
        return _with(self.batch, {k: torch.full_like(x, IGNORED) for k, x in labels.items()})

    def with_labels(self, counted: Batch) -> Batch:
        """Undoes that, unless a subclass has made other labels since."""
        empty = [k for k in self._labels() if k in counted and (counted[k] == IGNORED).all()]  # type: ignore[attr-defined]
        return _with(counted, {name: self.batch[name] for name in empty})

    def _labels(self) -> dict[str, Tensor]:
        fields = self.batch if self.is_filler and isinstance(self.batch, Mapping) else {}
        return {k: x for k in LABELS if isinstance(x := fields.get(k), Tensor) and x.is_signed()}


def _with(batch: Batch, fields: Batch) -> Batch:
    if fields and isinstance(batch, MutableMapping):
        batch = copy.copy(batch)
        batch.update(fields)
    return batch


def follow(loader: object) -> None:
    """Call it before `loader` is read, so that its last examples are known."""
    shard = _shard_of(loader)
    if isinstance(shard, data_loader.BatchSamplerShard):
        if not isinstance(shard.batch_sampler, _Tally):
            whole = shard.batch_size is None
            shard.batch_sampler = _Tally(shard.batch_sampler, _size_of(shard), not whole, shard)
    elif shard is not None and not loader.num_workers and not isinstance(shard.dataset, _Tally):  # type: ignore[attr-defined]
        shard.dataset = _Tally(shard.dataset, _size_of(shard), False, shard)


def has_ended(loader: object) -> bool:
    """Whether accelerate's `loader` has just given its last batch."""
    return bool(getattr(loader, "end_of_dataloader", False))


def real_part(batch: Batch, loader: data_loader.DataLoaderShard) -> RealPart:
    """Of the batch that was just read."""
    if not has_ended(loader):
        return RealPart(batch)
    if isinstance(loader, data_loader.DataLoaderDispatcher):
        rows, rank = find_batch_size(batch), loader.state.process_index
        if not 0 < loader.remainder < rows * loader.state.num_processes:
            return RealPart(batch)
        real = loader.remainder - rank * rows
        return (
            RealPart(slice_tensors(batch, slice(real)), False, True)
            if real > 0
            else RealPart(batch, True, True)
        )
    if (shard := _shard_of(loader)) is None:
        return RealPart(batch)
    streams = isinstance(shard, data_loader.IterableDatasetShard)
    tally, size = shard.dataset if streams else shard.batch_sampler, _size_of(shard)
    if not isinstance(tally, _Tally):
        raise ValueError(
            "accelerate may have repeated examples to fill the last batch of this stream, and its "
            "workers hide which; set dataloader_drop_last=True or dataloader_num_workers=0"
        )
    if not (left := tally.seen % (size * shard.num_processes)):
        return RealPart(batch)
    mine = list(tally.last)[-left:][shard.process_index * size :][:size]
    if not mine:
        return RealPart(batch, True, True)
    if len(mine) < size:
        batch = send_to_device(
            loader.collate_fn(mine if streams else _fetch(loader, mine)), loader.device
        )
    return RealPart(batch, False, True)


def padding_gather(accelerator: Accelerator) -> object:
    """`Accelerator.gather`, for a subclass's metrics of a batch that is short on one rank."""
    gather = accelerator.gather

    def padded(value: object) -> object:
        if isinstance(value, Tensor) and value.dim():
            value = value[
                accelerator.pad_across_processes(torch.arange(len(value)).to(value.device))
            ]
        return gather(value)

    return padded


def _fetch(loader: data_loader.DataLoaderShard, indices: list[object]) -> list[object]:
    return [loader.dataset[index] for index in indices]


_Shard: TypeAlias = data_loader.BatchSamplerShard | data_loader.IterableDatasetShard


def _shard_of(loader: object) -> _Shard | None:
    """What cuts out this rank's examples, if it may repeat some."""
    if not isinstance(loader, data_loader.DataLoaderShard):
        return None
    sampler = loader.batch_sampler
    while isinstance(sampler, data_loader.SkipBatchSampler):
        sampler = sampler.batch_sampler
    for shard in (sampler, loader.dataset):
        if (
            isinstance(shard, _Shard)
            and not shard.drop_last
            and getattr(shard, "even_batches", True)
        ):
            return shard
    return None


def _size_of(shard: _Shard) -> int:
    """A rank's examples in a batch. Batches of varying size are repeated whole, and count as 1."""
    size: int = shard.batch_size or 1
    return size // shard.num_processes if shard.split_batches else size


class _Tally:
    """A stream or a batch sampler, which also counts its examples and keeps the last of them."""

    def __init__(self, source: Iterable[object], size: int, batched: bool, shard: _Shard) -> None:
        self.source, self.batched, self.seen = source, batched, 0
        self.last: collections.deque[object] = collections.deque(maxlen=size * shard.num_processes)

    def __iter__(self) -> Iterator[object]:
        self.seen = 0
        for item in self.source:
            examples = list(item) if self.batched and isinstance(item, Iterable) else [item]
            self.seen += len(examples)
            self.last.extend(examples)
            yield item

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> object:
        if "source" not in vars(self):  # while it is copied
            raise AttributeError(name)
        return getattr(self.source, name)
