"""A whole epoch of exact steps in accelerate's usual loop."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from accelerate.data_loader import BatchSamplerShard, DataLoaderDispatcher
from accelerate.state import GradientState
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
    ignored targets, or a weight of zero.

    Args:
        model: As `accelerator.prepare` returned it.
        targets, token_weight: Where a batch holds them: a dict's key, or a tuple's index.
        shift: Whether the loss scores ``shift_labels(targets)``, as a causal language model does.
        weight, ignore_index, class_dim: As in `GlobalMean`.
    """
    if not all(map(_private.is_prepared_by_accelerate, (loader, model))):
        raise ValueError("loader and model must both be as accelerator.prepare() returned them")
    state, batches = GradientState(), iter(loader)
    while window := _read_window(batches, loader, state.num_steps):
        labels, weights = (
            None if key is None else [_field(batch, key) for batch in window]
            for key in (targets, token_weight)
        )
        if _has_ended(loader):
            _mask_repeats(loader, labels and labels[-1], weights and weights[-1], ignore_index)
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
        yield from zip(window, itertools.repeat(mean))


def _read_window(batches: Iterator[Any], loader: Any, size: int) -> list[Any]:
    """It stops at the last batch. One more read would close the loader before that is used."""
    window = []
    for batch in itertools.islice(batches, size):
        window.append(batch)
        if _has_ended(loader):
            break
    return window


def _has_ended(loader: Any) -> bool:
    return bool(loader.end_of_dataloader)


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


def _mask_repeats(loader: Any, labels: Any, weights: Any, ignore_index: int) -> None:
    rows = len(weights if labels is None else labels)
    real = _real_rows(loader, rows)
    if real is None:
        return
    if weights is not None:
        weights[real:] = 0
    elif labels.is_floating_point():
        raise ValueError(
            "accelerate repeats rows to fill the last batch, and probability targets cannot be "
            "ignored; give the batches a token_weight, or make the loader with drop_last=True"
        )
    else:
        labels[real:] = ignore_index


def _real_rows(loader: Any, rows: int) -> int | None:
    """How many of this rank's last rows are not repeats, or None if no rank has any."""
    if isinstance(loader, DataLoaderDispatcher):
        rank, ranks = loader.state.process_index, loader.state.num_processes
    else:
        shards = [
            x for x in (loader.batch_sampler, loader.sampler) if isinstance(x, BatchSamplerShard)
        ]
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
