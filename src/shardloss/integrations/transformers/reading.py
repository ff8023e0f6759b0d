"""Splits a micro-batch's loss into its mean, and what it has already scaled for the step."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from shardloss.integrations.transformers.conventions import (
    SCALE_IT,
    STOCK,
    Conventions,
    check_followed,
    is_over_the_step,
    is_the_models,
    with_escaped_steps,
)
from shardloss.integrations.transformers.task import IGNORED
from shardloss.means import observed
from shardloss.means.observed import Count, Note, Term
from shardloss.means.weighing import as_doubles

UNEVEN = (
    "the loss has several means whose counts are not in proportion, so no weight for a micro-batch "
    f"suits them all; divide each by its own total and set loss_is_scaled_for_ga = True, or {STOCK}"
)
_UNREADABLE = (
    "shardloss cannot tell what the loss is a mean over, as for a sum or a custom kernel. If the "
    "model's loss is a mean over its labels, pass next_token=True or False. Otherwise return a "
    f"mean, or {SCALE_IT}, or {STOCK}"
)


@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
    """``loss * factor == mean + scaled``. `mean` must be weighed by `count`."""

    mean: Tensor
    scaled: Tensor
    count: Count = 0
    others: Count = 0  # as in `observed.others_of`
    factor: float = 1.0
    nodes: Sequence[Node] | None = None  # those of the mean, unless it is the whole loss

    def sums(self) -> list[Count]:
        """`are_in_proportion` takes their totals."""
        count, others = (torch.as_tensor(x).double() for x in (self.count, self.others))
        return [others, (others**2 / count).where(others != 0, 0)]


def are_in_proportion(count: float, others: float, squares: float) -> bool:
    """Cauchy and Schwarz's inequality is an equality just then."""
    return not others or math.isclose(squares * count, others**2, rel_tol=1e-10)


def whole_mean(loss: Tensor, count: Count, others: Count = 0, factor: float = 1.0) -> Reading:
    value = loss.detach().reshape(()) * factor
    return Reading(value, torch.zeros_like(value), count, others, factor)


def read(loss: Tensor, rules: Conventions) -> Reading:
    """Raises `ValueError` if no weight is known that makes the loss exact."""
    terms = _terms_of(loss, rules)
    observed.shield_empty(terms)
    if rules.declared:
        return _partly_scaled(loss, [x for x in terms if is_the_models(x)], 1)
    if not terms:
        raise ValueError(_UNREADABLE)
    # A division of the whole mean by the number of micro-batches is undone.
    factor = 1 if terms[0].scaled else terms[0].steps
    means = [x for x in terms if not x.scaled and x.steps <= factor]
    if len(means) == len(terms):
        check_followed(terms, rules)
        count = without_a_floor(terms[0], _count_of(terms), rules.targets)
        return whole_mean(loss, count, observed.others_of(terms), factor)
    # With one micro-batch a step, the ranks' average suits a further term as it is.
    unknown = [x for x in means if not is_the_models(x)]
    if unknown and (rules.parts > 1 or unknown[0] is terms[0]):
        raise ValueError(
            "some terms of the loss are divided by num_items_in_batch or by the accumulation "
            "steps, and others are not; divide all of them, or return the micro-batch's plain mean"
        )
    if rules.supplies_ranks and all(
        x.note and x.note.bare and not (x.factors or x.divisors) for x in terms
    ):
        factor = rules.ranks
    return _partly_scaled(loss, [x for x in means if is_the_models(x)], factor)


def without_a_floor(term: Term, count: Count, targets: Tensor | None) -> Count:
    """A careful loss divides its sum by 1 where there are no labels."""
    if targets is None or not term.is_a_sum:
        return count
    divisor, labels = as_doubles([count, (targets != IGNORED).sum()], targets.device)
    return divisor.where((labels != 0) | (divisor > 1), 0)


def is_scaled(loss: Tensor, rules: Conventions) -> bool:
    """Whether its main term is scaled for the step."""
    return any(term.scaled for term in _terms_of(loss, rules)[:1])


def _terms_of(loss: Tensor, rules: Conventions) -> list[Term]:
    terms = observed.terms_of_loss(loss)
    terms = [x for x in terms if x.rank != observed.OF_NOTHING] or terms
    if rules.declared:
        return terms
    scaled, terms = Note(scaled=True), [with_escaped_steps(x, rules) for x in terms]
    terms = [
        dataclasses.replace(x, note=scaled) if is_over_the_step(x, rules) else x for x in terms
    ]
    return sorted(terms, key=observed.order)


def _partly_scaled(loss: Tensor, means: Sequence[Term], factor: float) -> Reading:
    """`means` are what `compute_loss` has returned of the model, and all else is left as it is."""
    value, root = loss.detach().reshape(()), observed.node_of(loss)
    if not means or root is None:
        return Reading(torch.zeros_like(value), value * factor, factor=factor, nodes=())
    # Only scalar arithmetic lies between, outside the model and its wrapper.
    nodes = [x.node for x in means]
    edges = [GradientEdge(node, 0) for node in nodes]
    slopes = torch.autograd.grad([GradientEdge(root, 0)], edges, [torch.ones_like(loss)], True)
    values = [x.note.value for x in means if x.note and x.note.value is not None]
    mean = torch.stack([a * b for a, b in zip(slopes, values, strict=True)]).sum()
    count, others = _count_of(means), observed.others_of(means)
    return Reading(mean * factor, (value - mean) * factor, count, others, factor, nodes)


def _count_of(terms: Sequence[Term]) -> Count:
    if (count := terms[0].count) is None:
        raise ValueError(_UNREADABLE)
    return count
