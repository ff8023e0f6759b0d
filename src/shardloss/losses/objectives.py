"""The third step: from each token's statistics to its loss."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from shardloss import _private
from shardloss._records import map_tensors, present
from shardloss.kernels.statistics import StatGrads, Stats
from shardloss.linear.layer import Linear
from shardloss.linear.passes import SumGrads, Take
from shardloss.losses import mixing
from shardloss.losses.call import Factors, Function
from shardloss.losses.prepare import Inputs
from shardloss.losses.reduction import Term
from shardloss.losses.token_function import TokenFunction
from shardloss.losses.tokens import Weights
from shardloss.losses.tracing import Tracer

_Result = TypeVar("_Result")


def objective_of(inputs: Inputs, weights: Weights) -> "LinearObjective | FunctionObjective":
    objective = present(inputs.call.objective)
    if isinstance(objective, Function):
        return FunctionObjective(objective, inputs, weights)
    return LinearObjective(objective, weights)


class LinearObjective:
    def __init__(self, factors: Factors, weights: Weights) -> None:
        self._factors, self._weights = factors, weights

    def terms(self, stats: Stats) -> list[Term]:
        return [Term(getattr(stats, x), self._weight(x), self._factors[x]) for x in self._factors]

    def sum_grads(self) -> SumGrads:
        """Each token's factor for a statistic is also that statistic's gradient."""
        return StatGrads(**{x: self._weight(x) * self._factors[x] for x in self._factors})

    def _weight(self, name: str) -> Tensor:
        # Soft targets hold the class weights themselves.
        return self._weights.token if name == "soft_logprob" else self._weights.share


class FunctionObjective:
    """A user's function may raise on one rank alone, while the others wait for that one."""

    def __init__(self, function: Function, inputs: Inputs, weights: Weights) -> None:
        self._function = TokenFunction(function, inputs, weights)
        self._inputs, self._share, self._is_users = inputs, weights.share, function.is_users
        layout, traced = inputs.layout, _private.compiler.is_traced(weights.share)
        plain = not (traced or _private.simulation.is_simulated())
        can_trace = function.is_users and not (traced or _private.compiler.is_transforming())
        self._tracer = Tracer(function.compute) if can_trace else None
        # A checkpoint's second forward ends itself by an exception.
        self._defers = function.is_users and layout.has_peers and plain
        self._defers = self._defers and not _private.autograd.in_backward()
        if self._defers and layout.classes.axes:  # its first real call follows their message
            layout.faults.compare(function=self._function.raises_on_no_tokens())

    def terms(self, stats: Stats) -> list[Term]:
        losses = self._or_else(lambda: self._losses(stats), lambda: torch.zeros_like(self._share))
        logprob, summed = present(stats.logprob), self._inputs.call.options.reduction != "none"
        if isinstance(self._inputs.student, Linear) and summed and not losses.requires_grad:
            # A function that uses no statistic gives a layer zero gradients, under any plan.
            losses = losses + logprob.flatten()[:0].sum() if logprob.requires_grad else losses
        return [Term(losses)]

    def sum_grads(self) -> SumGrads:
        return self._grads_of_chunk

    def _losses(self, stats: Stats) -> Tensor:
        if not self._is_users:
            return self._function.losses(stats)
        return mixing.checked_losses(self._function, stats, self._inputs.layout, self._tracer)

    def _grads_of_chunk(self, stats: Stats, take: Take) -> StatGrads:
        # If no message is left to tell the other shards, their hidden gradient must show it.
        spoiled = StatGrads(logsumexp=stats.logsumexp)
        return self._or_else(
            lambda: self._function.losses_and_grads(stats, take, self._tracer)[1],
            lambda: map_tensors(spoiled, lambda x: x * torch.nan),
        )

    def _or_else(self, compute: Callable[[], _Result], stand_in: Callable[[], _Result]) -> _Result:
        if not self._defers:
            return compute()
        try:
            return compute()
        except Exception as error:
            self._inputs.layout.reject(error)
            return stand_in()
