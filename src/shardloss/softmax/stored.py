"""Logits that exist in memory."""

from typing import Any

from torch import Tensor

from shardloss import _torch_private
from shardloss.kernels import blocks, ops
from shardloss.kernels.contract import compute_dtype
from shardloss.sharding.layout import Layout
from shardloss.softmax import small_rows, statistics
from shardloss.softmax.attach import attach
from shardloss.softmax.source import Source
from shardloss.softmax.statistics import Query, Summary


class StoredLogits(Source):
    def __init__(self, local: Tensor, layout: Layout, in_place: bool = False) -> None:
        super().__init__(layout, compute_dtype(local.dtype))
        last = layout.class_dim == local.dim() - 1
        self.values = local if last else local.movedim(layout.class_dim, -1)
        self.in_place = in_place and _may_overwrite(self.values)

    def _summary(self, query: Query) -> Summary:
        classes = self.layout.classes
        if self.backend != "numba" and not self.in_place:
            short = small_rows.summary(self.values, query, classes)
            if short is not None:
                return short
        summary = statistics.summarize(self.values, query, classes, self.backend)
        settings = (classes.start, classes.size, self.in_place, self.backend)
        return attach(summary, query, (self.values,), _gradients, settings)


def _gradients(
    inputs: tuple[Tensor, ...],
    wanted: tuple[bool, ...],
    query: Query,
    sparse: Tensor,
    numbers: Tensor,
    settings: Any,
) -> tuple[Tensor | None, ...]:
    start, size, in_place, backend = settings
    logits = query.logits(inputs[0].detach(), start, size)
    for_probs = statistics.probs_gradient(logits, query.dense, numbers) if wanted[1] else None
    if not wanted[0]:
        return None, for_probs
    rest = (*logits[1:], *query.dense, query.targets, sparse, numbers, query.entropy, backend)
    if not in_place:
        return ops.logit_grad(logits.values, *rest), for_probs
    ops.logit_grad_(logits.values, None, *rest)
    return logits.values, for_probs


def _may_overwrite(values: Tensor) -> bool:
    """Whether the gradient can take the logits' memory, with any later misuse sure to raise."""
    if _torch_private.is_traced(values) or _torch_private.is_simulated():
        return False
    return not (blocks.may_overlap(values) or _torch_private.saved_tensors_are_hooked())
