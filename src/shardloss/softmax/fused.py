"""Logits that are made a chunk at a time, and never all exist."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shardloss import _torch_private
from shardloss.kernels import buffers
from shardloss.kernels.contract import compute_dtype
from shardloss.sharding.classes import ClassShard
from shardloss.sharding.faults import Faults
from shardloss.sharding.layout import Layout
from shardloss.softmax import sweep_ops, sweeps
from shardloss.softmax.attach import attach
from shardloss.softmax.head import Linear
from shardloss.softmax.source import (
    Objective,
    Quadratic,
    Source,
    refuse_double_backward,
    wants_gradient,
)
from shardloss.softmax.statistics import Query, Summary


class FusedLogits(Source):
    def __init__(self, linear: Linear, layout: Layout) -> None:
        super().__init__(layout, compute_dtype(linear.precision))
        self.linear = linear
        self._traced = _torch_private.is_traced(linear.hidden)

    def _summary(self, query: Query) -> Summary:
        """One matmul now. The upstream gradient is unknown, so backward makes the logits again."""
        summary, _ = self._sweep(query, None, (False, False, False))
        settings = (self.linear[3:], self.layout.classes[:4], self.backend)
        return attach(summary, query, self.linear[:3], _recomputed_gradients, settings)

    def _summary_for_sum(self, query: Query, objective: Objective) -> tuple[Summary, Tensor | None]:
        """A sum's upstream gradient is one number, so each chunk can finish its gradients."""
        wanted = tuple(wants_gradient(tensor) for tensor in self.linear[:3])
        opaque = self._traced and not isinstance(objective, Quadratic)
        if not any(wanted) or opaque or wants_gradient(query.dense.probs):
            return self._summary(query), None
        summary, gradients = self._sweep(query, objective, wanted)
        return summary, carrier(self.linear[:3], gradients)

    def _sweep(
        self, query: Query, objective: Objective | None, wanted: tuple[bool, ...]
    ) -> tuple[Summary, list[Tensor | None]]:
        sweep = sweep_ops.forward if self._traced else sweeps.forward
        return sweep(self.linear, self.layout.classes, query, self.backend, objective, wanted)


def _recomputed_gradients(
    inputs: tuple[Tensor, ...],
    wanted: tuple[bool, ...],
    query: Query,
    sparse: Tensor,
    numbers: Tensor,
    settings: Any,
) -> list[Tensor | None]:
    options, (start, columns, size, axes), backend = settings
    linear = Linear(*inputs, *options)  # type: ignore[arg-type]
    classes = ClassShard(start, columns, size, axes, Faults())
    sweep = sweep_ops.backward if _torch_private.is_traced(sparse) else sweeps.backward
    return sweep(linear, classes, query, backend, sparse, numbers, wanted)


def carrier(inputs: Sequence[Tensor | None], gradients: Sequence[Tensor | None]) -> Tensor:
    """A zero whose gradients for `inputs` are `gradients`, which it takes over."""
    pairs = [(x, g) for x, g in zip(inputs, gradients, strict=True) if g is not None]
    zero: Tensor = _Carrier.apply(*[x for x, _ in pairs], *[g for _, g in pairs])
    return zero


class _Carrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        inputs, gradients = tensors[: len(tensors) // 2], tensors[len(tensors) // 2 :]
        ctx.dtypes = tuple(tensor.dtype for tensor in inputs)
        ctx.may_reuse = not _torch_private.is_traced(inputs[0])
        ctx.save_for_backward(*gradients)
        return gradients[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        refuse_double_backward()
        results = []
        # Only now is the loss scale known, so only now may a gradient be rounded to fp16.
        for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True):
            if not ctx.may_reuse:
                results.append((gradient * upstream).to(dtype))
                continue
            out = gradient.detach()
            if dtype != gradient.dtype or _torch_private.backward_keeps_graph():
                out = buffers.empty(gradient.shape, dtype, gradient.device)
            results.append(torch.mul(gradient, upstream, out=out))
        return (*results, *[None for _ in results])
