"""The mean over all scored labels of an evaluation's data set."""

import dataclasses
import warnings
from typing import Any

import torch
from accelerate.data_loader import DataLoaderShard, IterableDatasetShard
from torch import Tensor

from shardloss.integrations.transformers.task import IGNORED, LABELS


@dataclasses.dataclass
class Evaluation:
    loss_only: bool = False  # whether nothing else of the present batch is wanted
    stepped: bool = False  # whether any batch came through our `prediction_step`
    sums: Tensor | None = None  # this rank's, of the losses and of their counts
    _counts: tuple[Tensor, Tensor] | None = None

    def expect(self, count: Tensor, divisor: Tensor) -> None:
        """The present batch scores `count`, and its loss is a sum over `divisor`."""
        self._counts = count, divisor

    def add(self, loss: Tensor | None) -> None:
        """A subclass may have changed the loss since `expect`, and that counts."""
        if self._counts is not None and loss is not None:
            count, divisor = self._counts
            sums = torch.stack([loss.to(divisor) * divisor, count])
            self.sums = sums if self.sums is None else self.sums + sums
        self._counts = None


def warn_inexact(reason: str) -> None:
    warnings.warn(f"shardloss: this evaluation's loss {reason}", stacklevel=2)


def real_rows(rows: int, accelerator: Any, copies: int) -> int | None:
    """How many of this rank's `rows` belong to the data set, or None to count all on every rank.

    accelerate fills a last batch with repeats. `copies` ranks in a row get the same batch.
    """
    state = accelerator.gradient_state
    ranks, loader = accelerator.num_processes // copies, state.active_dataloader
    if ranks == 1 or not state.end_of_dataloader:
        return None
    if isinstance(loader, DataLoaderShard):
        if isinstance(loader.dataset, IterableDatasetShard):
            if not loader.dataset.drop_last:
                warn_inexact("may count repeats that fill a last batch; leave dispatch_batches on")
            return None
        refilled = state.remainder > 0 and accelerator.even_batches
        if refilled and rows * ranks != loader.total_batch_size:
            warn_inexact(
                "counts the repeats that fill a last batch, since the collator does not make one "
                f"row of each example; evaluate a multiple of {loader.total_batch_size} examples"
            )
            return None
    if state.remainder <= 0:
        return None
    return max(0, min(rows, state.remainder - accelerator.process_index // copies * rows))  # type: ignore[no-any-return]


def without_labels_from(row: int, inputs: Any) -> Any:
    labels = {name: inputs[name].clone() for name in LABELS if inputs.get(name) is not None}
    for each in labels.values():
        each[row:] = IGNORED
    return {**inputs, **labels}


def first_rows(count: int, inputs: Any) -> Any:
    rows = inputs["labels"].shape[:1]
    return {
        key: x[:count] if isinstance(x, Tensor) and x.shape[:1] == rows else x
        for key, x in inputs.items()
    }
