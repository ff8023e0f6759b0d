"""Joins the statistics to autograd.

They are read outside of it, and only then given a graph. So an autograd function holds no
collective of forward and no side effect, and torch.compile can trace it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from shardloss import _private
from shardloss._autograd import Context, restore, save
from shardloss._checks import wants_gradient
from shardloss._derivatives import refuse_double_backward
from shardloss._records import Record
from shardloss.kernels.statistics import Softmax, StatGrads, Stats
from shardloss.softmax import gradient
from shardloss.softmax.statistics import Request

Outputs = tuple[Tensor | None, ...]  # a statistic for each field of `StatGrads`


def for_backward(softmax: Softmax) -> Softmax:
    """Without the statistics that have no gradient, to which the caller may write."""
    stats = Stats(**{name: getattr(softmax.stats, name) for name in StatGrads._fields})
    return Softmax(stats, softmax.state)


def outputs(ctx: Context[Record], stats: Stats) -> Outputs:
    """What an autograd function returns. Callers copy what they hand out."""
    found = [getattr(stats, name) for name in StatGrads._fields]
    if torch.compiler.is_compiling():  # which takes no alias of an input
        return tuple([None if x is None else x.clone() for x in found])
    ctx.set_materialize_grads(False)  # a statistic that is only logged then costs nothing
    return tuple([None if x is None else x.detach() for x in found])


def with_outputs(softmax: Softmax, found: Outputs) -> Softmax:
    stats = softmax.stats._replace(**dict(zip(StatGrads._fields, found, strict=True)))
    return Softmax(stats, softmax.state)


def attach_to_stored(
    softmax: Softmax, logits: Tensor, teacher: Tensor | None, request: Request, in_place: bool
) -> Softmax:
    """Differentiable in the `logits` and the probability targets that it was read from."""
    probs = request.soft.probs
    if not (wants_gradient(logits) or wants_gradient(probs)):
        return softmax
    saved = _Saved(for_backward(softmax), logits, teacher, request, in_place)
    return with_outputs(softmax, _StoredStats.apply(saved, logits, probs))


class _Saved(NamedTuple):
    softmax: Softmax
    logits: Tensor
    teacher: Tensor | None
    request: Request
    in_place: bool  # whether the gradient may take the memory of the logits


class _StoredStats(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context[_Saved], saved: _Saved, logits: Tensor, probs: Tensor | None
    ) -> Outputs:
        save(ctx, saved)
        return outputs(ctx, saved.softmax.stats)

    @staticmethod
    def backward(
        ctx: Context[_Saved], *arrived: Tensor | None
    ) -> tuple[None, Tensor | None, Tensor | None]:
        refuse_double_backward(*arrived)
        if all([x is None for x in arrived]):  # noqa: C419
            return None, None, None
        grads, (softmax, logits, teacher, request, in_place) = StatGrads(*arrived), restore(ctx)
        _, wants_logits, wants_probs = ctx.needs_input_grad
        for_logits = for_probs = None
        if wants_probs:  # first, since the other may overwrite the logits
            for_probs = gradient.of_probs(logits, request, softmax, grads)
        if wants_logits:
            out = (
                logits if in_place and not any(map(_private.functorch.is_batched, grads)) else None
            )
            source = request.logits(logits)
            for_logits = gradient.of_logits(source, teacher, request, softmax, grads, out)
        return None, for_logits, for_probs
