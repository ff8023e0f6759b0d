"""What the losses need from logits, whether they are stored or made a chunk at a time."""

import abc
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shardloss.kernels.backends import requested_backend
from shardloss.sharding.layout import Layout
from shardloss.softmax.statistics import Query, Stats, Summary, with_temperature_gradient

# Picks one chunk's rows from a tensor shaped like the tokens.
Take = Callable[[Tensor], Tensor]


class Objective(Protocol):
    """A loss for each token, from that token's statistics."""

    def losses(self, summary: Summary) -> Tensor: ...

    def upstream(self, summary: Summary, take: Take) -> Stats:
        """The gradient of the summed losses of one chunk, for that chunk's statistics."""


class Quadratic(NamedTuple):
    """The `Objective` ``logprob . on_logprob + dense * on_dense + logsumexp**2 * on_square``."""

    on_logprob: Tensor  # [..., K]
    on_dense: Tensor | None = None
    on_square: Tensor | None = None

    def losses(self, summary: Summary) -> Tensor:
        stats = summary.stats
        terms = stats.logprob * self.on_logprob
        losses = terms.squeeze(-1) if terms.shape[-1] == 1 else terms.sum(-1)
        if self.on_dense is not None and stats.dense is not None:
            losses = losses + stats.dense * self.on_dense
        if self.on_square is not None and stats.logsumexp is not None:
            losses = losses + stats.logsumexp.square() * self.on_square
        return losses

    def upstream(self, summary: Summary, take: Take) -> Stats:
        slope = None
        if self.on_square is not None and summary.stats.logsumexp is not None:
            slope = 2 * summary.stats.logsumexp * take(self.on_square)
        dense = None if self.on_dense is None else take(self.on_dense)
        return Stats(take(self.on_logprob), slope, None, dense)


class Source(abc.ABC):
    """The logits of one call."""

    def __init__(self, layout: Layout, dtype: torch.dtype) -> None:
        self.layout = layout
        self.dtype = dtype  # of the statistics and the loss
        self.backend = requested_backend()

    def summary(self, query: Query) -> Summary:
        """Statistics that are right under any upstream gradient."""
        return _tempered(self._summary(_reading(query)), query)

    def losses(self, query: Query, objective: Objective) -> Tensor:
        """Each token's loss, and zero where it is not scored."""
        return only_scored(objective.losses(self.summary(query)), query.scored)

    def summed_losses(self, query: Query, objective: Objective) -> Tensor:
        """The sum of `losses`."""
        summary, carrier = self._summary_for_sum(_reading(query), objective)
        total = only_scored(objective.losses(_tempered(summary, query)), query.scored).sum()
        return total if carrier is None else total + carrier

    @abc.abstractmethod
    def _summary(self, query: Query) -> Summary: ...

    def _summary_for_sum(self, query: Query, objective: Objective) -> tuple[Summary, Tensor | None]:
        """A source may return constant statistics, and a zero that carries the sum's gradient."""
        return self._summary(query), None


def only_scored(values: Tensor, scored: Tensor | None) -> Tensor:
    return values if scored is None else torch.where(scored, values, 0)


def wants_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


def refuse_double_backward() -> None:
    """For the start of a backward, where gradients are on only under ``create_graph=True``."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(
            "shardloss does not support double backward; call backward without create_graph=True"
        )


def _reading(query: Query) -> Query:
    return query._replace(entropy=True, logsumexp=True) if wants_gradient(query.scale) else query


def _tempered(summary: Summary, query: Query) -> Summary:
    if query.scale is None or not wants_gradient(query.scale):
        return summary
    return summary._replace(stats=with_temperature_gradient(summary, query.scale))
