"""A whole epoch of exact steps in accelerate's usual loop."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from accelerate import data_loader
from accelerate.state import GradientState
from accelerate.utils import honor_type
from torch import Tensor, nn

from shardloss import _private
from shardloss._checks import check_tensor
from shardloss.losses.shift import shift_labels
from shardloss.means.global_mean import GlobalMean

__all__ = ["with_global_mean"]

Key = str | int


def with_global_mean(
    loader: Iterable[Any],
    model: nn.Module,
    targets: Key | None = "labels",
    *,
    token_weight: Key | None = None,
    shift: bool = False,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    class_dim: int | None = None,
) -> Iterator[tuple[Any, GlobalMean]]:
    """Gives each batch of a prepared `loader` with the `GlobalMean` of its optimizer step.

    It reads each step's batches ahead to count them, and `accumulate()` ends the step with the last
    of them, also in a short last window. Rows that accelerate repeats to fill the last batch get
    ignored targets, or a weight of zero. A step in which no loss got the mean raises.

    Args:
        model: As `accelerator.prepare` returned it.
        targets, token_weight: Where a batch holds them: a dict's key, or a tuple's index.
        shift: Whether the loss scores ``shift_labels(targets)``, as a causal language model does.
        weight, ignore_index, class_dim: As in `GlobalMean`.
    """
    state = GradientState()
    if not (
        isinstance(loader, data_loader.DataLoaderStateMixin)
        and _private.accelerate.is_prepared(model)
    ):
        raise ValueError("loader and model must both be as accelerator.prepare() returned them")
    if not state.sync_with_dataloader:
        raise ValueError("a step cannot span two epochs; leave sync_with_dataloader=True")
    if targets == "input_ids":
        raise ValueError(
            "the targets of repeated rows get ignored, so they cannot be the inputs too; give each "
            'batch its "labels", which may be the same tensor'
        )
    batches = iter(loader)
    while window := _read_window(batches, loader, state.num_steps):
        # Reading ahead has ended the loader early, and accelerate would act on that at once.
        ended, loader.end_of_dataloader = loader.end_of_dataloader, False
        if ended:
            window[-1] = _without_repeats(window[-1], loader, targets, token_weight, ignore_index)
        labels, weights = (
            None if key is None else [_field(batch, key) for batch in window]
            for key in (targets, token_weight)
        )
        if shift and labels is not None:
            labels = [shift_labels(x, ignore_index=ignore_index) for x in labels]
        mean = GlobalMean(
            labels,
            weight=weight,
            token_weight=weights,
            ignore_index=ignore_index,
            model=model,
            class_dim=class_dim,
        )
        for left, batch in enumerate(window, 1 - len(window)):
            loader.end_of_dataloader = ended and not left
            yield batch, mean
        mean._check_used()


def _read_window(batches: Iterator[Any], loader: Any, size: int) -> list[Any]:
    """It stops at the last batch. One more read would close the loader before that is used."""
    window = []
    for batch in itertools.islice(batches, size):
        window.append(batch)
        if loader.end_of_dataloader:
            break
    return window


def _field(batch: Any, key: Key) -> Tensor:
    try:
        value: Tensor = batch[key]
    except (KeyError, IndexError, TypeError):
        raise ValueError(
            f"a batch, of type {type(batch).__name__}, has no {key!r}; pass the key or index under "
            "which it holds its targets"
        ) from None
    check_tensor(f"batch[{key!r}]", value)
    return value


def _without_repeats(
    batch: Any, loader: Any, targets: Key | None, token_weight: Key | None, ignore_index: int
) -> Any:
    """It writes to copies, since a collator may give the labels as the inputs too."""
    key, fill = (targets, ignore_index) if token_weight is None else (token_weight, 0)
    if key is None or (real := _real_rows(loader, len(_field(batch, key)))) is None:
        return batch
    masked = _field(batch, key).clone()
    if token_weight is None and masked.is_floating_point():
        raise ValueError(
            "accelerate repeats rows to fill the last batch, and probability targets cannot be "
            "ignored; give the batches a token_weight, or make the loader with drop_last=True"
        )
    masked[real:] = fill
    fields: Any = list(batch) if isinstance(batch, tuple) else copy.copy(batch)
    fields[key] = masked
    return honor_type(batch, iter(fields)) if isinstance(batch, tuple) else fields


def _real_rows(loader: Any, rows: int) -> int | None:
    """How many of this rank's last rows are not repeats, or None if no rank has any."""
    if isinstance(loader, data_loader.DataLoaderDispatcher):
        rank, ranks = loader.state.process_index, loader.state.num_processes
    else:
        samplers = map(_before_skipping, (loader.batch_sampler, loader.sampler))
        shards = [x for x in samplers if isinstance(x, data_loader.BatchSamplerShard)]
        if not shards or not shards[0].even_batches:
            return None
        rank, ranks = shards[0].process_index, shards[0].num_processes
        if loader.remainder > 0 and rows * ranks != loader.total_batch_size:
            raise ValueError(
                "accelerate repeats examples to fill the last batch, and the collator does not "
                "make one row of each; make the loader with drop_last=True"
            )
    if not 0 < loader.remainder < rows * ranks:
        return None
    return max(0, min(rows, int(loader.remainder) - rank * rows))


def _before_skipping(sampler: Any) -> Any:
    skips = isinstance(sampler, data_loader.SkipBatchSampler)
    return _before_skipping(sampler.batch_sampler) if skips else sampler
