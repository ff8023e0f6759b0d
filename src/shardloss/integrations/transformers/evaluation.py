"""The mean over all scored labels of an evaluation's data set."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from shardloss.integrations.transformers.task import IGNORED, LABELS


@dataclasses.dataclass
class Evaluation:
    loss_only: bool = False  # whether nothing else of the present batch is wanted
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


def real_rows(rows: int, accelerator: Any, copies: int) -> int | None:
    """How many of this rank's `rows` belong to the data set, or None if all do on every rank.

    accelerate fills a last batch with repeats. `copies` ranks in a row get the same batch.
    """
    state = accelerator.gradient_state
    if accelerator.num_processes == copies or not state.end_of_dataloader or state.remainder <= 0:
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
