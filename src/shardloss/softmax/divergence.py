"""Autograd for the divergence between a student and a teacher, each stored or fused."""

from typing import Any

import torch
from torch import Tensor

from shardloss.sharding.classes import ClassShard
from shardloss.softmax.comparison import Comparison
from shardloss.softmax.comparison_sweep import sweep
from shardloss.softmax.fused import FusedLogits, carrier
from shardloss.softmax.head import Linear
from shardloss.softmax.source import refuse_double_backward, wants_gradient
from shardloss.softmax.statistics import Query
from shardloss.softmax.stored import StoredLogits


def divergences(source: Any, teacher: Tensor | Linear, comparison: Comparison) -> Any:
    """Each token's divergence, differentiable under any upstream gradient."""
    if isinstance(source, StoredLogits) and isinstance(teacher, Tensor):
        measured = comparison.measure(source.values, teacher)
        query, classes = comparison.query, comparison.classes
        constants = (
            query.softcap,
            *comparison[1:3],
            classes.start,
            classes.size,
            comparison.backend,
        )
        losses: Tensor = _Stored.apply(source.values, teacher, measured, query.scale, constants)
        return losses
    return _untraced(_recomputed, _student_of(source), teacher, comparison)


def summed_divergences(
    source: Any, teacher: Tensor | Linear, comparison: Comparison, weights: Tensor
) -> tuple[Tensor, Tensor | None]:
    """`divergences`; or constant ones, and a zero that carries their weighted sum's gradient."""
    if not isinstance(source, FusedLogits) or not any(map(wants_gradient, source.linear[:3])):
        return divergences(source, teacher, comparison), None
    return _untraced(_with_carrier, source.linear, teacher, comparison, weights)  # type: ignore[no-any-return]


def _student_of(source: Any) -> Any:
    return source.linear if isinstance(source, FusedLogits) else source.values


def _untraced(function: Any, *args: Any) -> Any:
    return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args)


def _with_carrier(
    student: Linear, teacher: Tensor | Linear, comparison: Comparison, weights: Tensor
) -> tuple[Tensor, Tensor]:
    wanted = tuple(map(wants_gradient, student[:3]))
    measured, gradients = sweep(student, teacher, comparison, None, weights, wanted)
    return comparison.losses(measured), carrier(student[:3], gradients)


def _recomputed(student: Tensor | Linear, teacher: Tensor | Linear, comparison: Comparison) -> Any:
    measured, _ = sweep(student, teacher, comparison, None, None, (False,) * 3)
    sides = [
        (side, None, None) if isinstance(side, Tensor) else side[:3] for side in (student, teacher)
    ]
    options = [None if isinstance(side, Tensor) else side[3:] for side in (student, teacher)]
    return _Recomputed.apply(comparison, options, measured, *sides[0], *sides[1])


def _save(ctx: Any, *tensors: Tensor | None) -> None:
    """`save_for_backward`, which would refuse a teacher that ran under inference mode."""
    eager = not torch.compiler.is_compiling()
    ctx.kept = tuple(x if eager and x is not None and x.is_inference() else None for x in tensors)
    ctx.save_for_backward(
        *[x if kept is None else None for x, kept in zip(tensors, ctx.kept, strict=True)]
    )


def _saved(ctx: Any) -> list[Any]:
    return [
        x if kept is None else kept for x, kept in zip(ctx.saved_tensors, ctx.kept, strict=True)
    ]


class _Stored(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, student: Tensor, teacher: Tensor, measured: Tensor, scale: Any, constants: Any
    ) -> Tensor:
        _save(ctx, student, teacher, measured, scale)
        ctx.constants = constants
        return _rebuilt(scale, constants).losses(measured)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        refuse_double_backward()
        student, teacher, measured, scale = _saved(ctx)
        gradient = _rebuilt(scale, ctx.constants).gradient(student, teacher, measured, upstream)
        return gradient, None, None, None, None


def _rebuilt(scale: Tensor | None, constants: Any) -> Comparison:
    """torch.compile can carry only tensors and constants from forward to backward."""
    softcap, teacher_softcap, beta, start, size, backend = constants
    query, classes = Query(None, None, softcap, scale), ClassShard(start, 0, size, (), None)  # type: ignore[arg-type]
    return Comparison(query, teacher_softcap, beta, classes, backend)


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, comparison: Comparison, options: Any, measured: Tensor, *sides: Any
    ) -> Any:
        ctx.comparison, ctx.options = comparison, options
        _save(ctx, measured, *sides)
        return comparison.losses(measured)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        refuse_double_backward()
        measured, *tensors = _saved(ctx)
        student, teacher = (
            side[0] if options is None else Linear(*side, *options)
            for side, options in zip((tensors[:3], tensors[3:]), ctx.options, strict=True)
        )
        wanted = tuple(ctx.needs_input_grad[3:6])
        _, gradients = sweep(student, teacher, ctx.comparison, measured, upstream, wanted)
        return (None, None, None, *gradients, None, None, None)
