"""Takes out the examples that a `DistributedSampler` repeats to give all ranks equally many."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, MutableMapping, Sized
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

# Their samplers pad as torch's does, which a user's subclass need not.
_PADDING_PACKAGES = ("torch", "torchdata", "lightning", "lightning_fabric")
_PLAIN = (str, bytes, int, float, type(None))
_CANNOT_CUT = (
    "the DistributedSampler repeats examples to fill the last batch, and ExactMean can take them "
    "out only of one DataLoader with a batch_size, whose batches have a row for each example; "
    "give the loader sampler=DistributedSampler(dataset, drop_last=True)"
)


class WithoutRepeats:
    """Stands in for the strategy's `batch_to_device`, since a callback cannot replace a batch."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer, self._stock = trainer, trainer.strategy.batch_to_device
        self.is_filler = False  # the batch is only a repeat, which runs for the other ranks' sake

    def __call__(
        self, batch: object, device: torch.device | None = None, dataloader_idx: int = 0
    ) -> object:
        if self._trainer.training and batch is not None:
            self.is_filler = False
            for loader in _leaves(self._trainer.train_dataloader):
                if isinstance(loader, DataLoader) and (sampler := _padding_sampler(loader)):
                    batch = self._real_part(batch, loader, sampler)
        return self._stock(batch, device, dataloader_idx)

    def _real_part(
        self, batch: object, loader: DataLoader[object], sampler: DistributedSampler[object]
    ) -> object:
        """A rank has at most one repeat, as its last example."""
        trainer, size = self._trainer, loader.batch_size or 1
        last_rows = sampler.num_samples % size or size
        if trainer.num_training_batches < len(loader) or (loader.drop_last and last_rows < size):
            return batch
        is_collated = loader.batch_sampler is not None
        rows = set(_rows_in(batch)) if is_collated else {1}
        # Every rank checks every batch, so that all raise, and at the start of the epoch.
        if (
            loader is not trainer.train_dataloader
            or (is_collated and loader.batch_size is None)
            or rows not in ({size}, {last_rows})
        ):
            raise ValueError(_CANNOT_CUT)
        has_repeat = sampler.rank >= sampler.num_replicas - _repeats(sampler)
        # After resuming in mid-epoch, Lightning ends on one of the loader's earlier batches.
        if not (has_repeat and trainer.is_last_batch and rows == {last_rows}):
            return batch
        self.is_filler = last_rows == 1
        return batch if self.is_filler else _without_last_row(batch)


def _padding_sampler(loader: DataLoader[object]) -> DistributedSampler[object] | None:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    is_known = type(sampler).__module__.partition(".")[0] in _PADDING_PACKAGES
    if is_known and isinstance(sampler, DistributedSampler) and _repeats(sampler) > 0:
        return sampler
    return None


def _repeats(sampler: DistributedSampler[object]) -> int:
    return sampler.total_size - len(sampler.dataset) if isinstance(sampler.dataset, Sized) else 0


def _is_column(value: object) -> bool:
    """A plain value for each example, as strings are collated."""
    if not isinstance(value, (list, tuple)):
        return False
    return len(value) > 0 and all(isinstance(x, _PLAIN) for x in value)


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, (Mapping, list, tuple)) and not _is_column(value):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(part)
    else:
        yield value


def _rows_in(batch: object) -> Iterator[int | None]:
    """Those of each field, or None for one that cannot be cut."""
    for field in _leaves(batch):
        if isinstance(field, (list, tuple)) or (isinstance(field, Tensor) and field.dim()):
            yield len(field)
        elif not isinstance(field, (Tensor, *_PLAIN)):
            yield None


def _without_last_row(batch: object) -> object:
    if isinstance(batch, Tensor):
        return batch[:-1] if batch.dim() else batch
    if isinstance(batch, Mapping):
        cut = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        cut.update({name: _without_last_row(field) for name, field in batch.items()})
        return cut
    if not isinstance(batch, (list, tuple)):
        return batch
    fields = batch[:-1] if _is_column(batch) else map(_without_last_row, batch)
    return getattr(batch, "_make", type(batch))(fields)  # which a named tuple needs
