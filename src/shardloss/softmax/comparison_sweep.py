"""A `Comparison` over chunks of tokens, for when either side is an output layer."""

import functools
from typing import Any

import torch
from torch import Tensor

from shardloss.kernels import buffers
from shardloss.softmax.chunks import Chunk, Schedule
from shardloss.softmax.comparison import Comparison
from shardloss.softmax.head import Head, Linear


@torch.no_grad()
def sweep(
    student: Tensor | Linear,
    teacher: Tensor | Linear,
    comparison: Comparison,
    known: Tensor | None,
    upstream: Tensor | None,
    wanted: tuple[bool, ...],
) -> tuple[Tensor, list[Tensor | None]]:
    """Measure, unless that is `known`; and backpropagate, given an `upstream` for each token."""
    query, sides = comparison.query, (student, teacher)
    linears = [side for side in sides if isinstance(side, Linear)]
    skip = all(linear.skip_ignored for linear in linears)
    # A stored side may need a copy of the chunk's rows, and a stored student one for its gradient.
    per_class = sum(x.bytes_per_class() if isinstance(x, Linear) else 2 * x.itemsize for x in sides)
    per_token = sum(linear.bytes_per_token() for linear in linears)
    workspace = min(linear.workspace_bytes for linear in linears)
    tokens = query.targets.shape[:-1]
    skip_unless = query.scored if skip else None
    schedule = Schedule(tokens, comparison.classes, workspace, per_class, per_token, skip_unless)
    heads: list[Any] = [
        Head(side, schedule, query.scored, wants)
        if isinstance(side, Linear)
        else _Rows(side, wants[0])
        for side, wants in zip(sides, (wanted, (False,) * 3), strict=True)
    ]
    whole = known
    for chunk in schedule:
        part = comparison._replace(query=chunk.of(query), classes=schedule.classes)
        logits = [head.project(chunk) for head in heads]
        measured = part.measure(*logits) if known is None else chunk.take(known)
        if known is None:
            whole = measured.new_zeros((*tokens, 6)) if whole is None else whole
            chunk.put(whole, measured)
        if upstream is not None:
            factor = chunk.take(upstream)
            if (
                boost := heads[0].boost(functools.partial(_bound, part, measured, factor))
            ) is not None:
                factor = factor * boost
            out = heads[0].gradient_buffer(logits[0])
            part.gradient(logits[0], logits[1], measured, factor, out)
            heads[0].backpropagate(chunk, out)
    return whole, heads[0].gradients()  # type: ignore[return-value]


def _bound(comparison: Comparison, measured: Tensor, factor: Tensor) -> Tensor:
    # A class's p * log(p / m) lies between -1 / e and the divergence plus 1.
    scale = 1 if comparison.query.scale is None else comparison.query.scale
    return factor.abs() * scale * (1 + 2 * measured[:, 5].abs())


class _Rows:
    """Stored logits, behind the interface of a `Head`."""

    def __init__(self, values: Tensor, wanted: bool) -> None:
        self._values, self._gradient = values, None
        if wanted:
            self._gradient = buffers.empty(values.shape, values.dtype, values.device).zero_()

    def project(self, chunk: Chunk) -> Tensor:
        return chunk.take(self._values)

    def boost(self, bound: Any) -> None:
        return None

    def gradient_buffer(self, logits: Tensor) -> Tensor:
        return logits.new_empty(logits.shape)

    def backpropagate(self, chunk: Chunk, gradient: Tensor) -> None:
        if self._gradient is not None:
            chunk.put(self._gradient, gradient)

    def gradients(self) -> list[Tensor | None]:
        return [self._gradient, None, None]
