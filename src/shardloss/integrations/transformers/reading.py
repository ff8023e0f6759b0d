"""Splits a micro-batch's loss into its mean, and what it has already scaled for the step."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, Node

from shardloss import _private
from shardloss.integrations.transformers.task import IGNORED
from shardloss.integrations.transformers.tracking import StepCount
from shardloss.means import observed
from shardloss.means.observed import Count, Note, Term

STOCK = "use transformers' own Trainer, which is not exact"
SCALE_IT = "scale it for the step yourself and set loss_is_scaled_for_ga = True"
UNEVEN = (
    "the loss has several means whose counts are not in proportion, so no weight for a micro-batch "
    f"suits them all; divide each by its own total and set loss_is_scaled_for_ga = True, or {STOCK}"
)
_UNREADABLE = (
    "shardloss cannot tell what the loss is a mean over, as for a sum or a custom kernel. If the "
    "model's loss is a mean over its labels, pass next_token=True or False. Otherwise return a "
    f"mean, or {SCALE_IT}, or {STOCK}"
)


class Conventions(NamedTuple):
    """How the stock Trainer lets a loss scale itself."""

    batch: object
    count: StepCount
    ranks: int  # what a loss that divides by the count must multiply by
    supplies_ranks: bool = False  # whether to do that for one that plainly has not
    declared: bool = False  # `loss_is_scaled_for_ga`
    parts: int = 1  # micro-batches in the step
    steps: int = 1  # `gradient_accumulation_steps`
    used_steps: Sequence[int] = ()  # those of the two that anything was scaled by


class Reading(NamedTuple):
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


def whole_mean(loss: Tensor, count: Count, factor: float = 1.0) -> Reading:
    value = loss.detach().reshape(()) * factor
    return Reading(value, torch.zeros_like(value), count, factor=factor)


def read(loss: Tensor, rules: Conventions) -> Reading:
    """Raises `ValueError` if no weight is known that makes the loss exact."""
    terms = _terms_of(loss, rules)
    observed.shield_empty(terms)
    steps = {x.node: _steps_in(x, rules, alone=len(terms) == 1) for x in terms}
    terms = sorted((_without(x, steps[x.node]) for x in terms), key=observed.order)
    if rules.declared:
        return _partly_scaled(loss, [x for x in terms if _is_the_models(x)], 1)
    if not terms:
        raise ValueError(_UNREADABLE)
    # A division of the whole mean by the number of micro-batches is undone.
    factor = 1 if terms[0].scaled else steps[terms[0].node]
    means = [x for x in terms if not x.scaled and steps[x.node] <= factor]
    if len(means) == len(terms):
        _check_followed(terms[0], rules, factor)
        return whole_mean(loss, _count_of(terms), factor)._replace(others=observed.others_of(terms))
    # With one micro-batch a step, the ranks' average suits a further term as it is.
    unknown = [x for x in means if not _is_the_models(x)]
    if unknown and (rules.parts > 1 or unknown[0] is terms[0]):
        raise ValueError(
            "some terms of the loss are divided by num_items_in_batch or by the accumulation steps, "
            "and others are not; divide all of them, or return the micro-batch's plain mean"
        )
    if rules.supplies_ranks and all(
        x.note and x.note.bare and not (x.factors or x.divisors) for x in terms
    ):
        factor = rules.ranks
    return _partly_scaled(loss, [x for x in means if _is_the_models(x)], factor)


def is_scaled(loss: Tensor, rules: Conventions) -> bool:
    """Whether its main term is scaled for the step."""
    return any(term.scaled for term in _terms_of(loss, rules)[:1])


def _terms_of(loss: Tensor, rules: Conventions) -> list[Term]:
    if (root := observed.node_of(loss)) is None:
        return []
    terms = observed.terms_of(root)
    terms = [x for x in terms if x.rank != observed.OF_NOTHING] or terms
    if rules.declared:
        return terms
    scaled = Note(scaled=True)
    terms = [
        dataclasses.replace(x, note=scaled) if _is_over_the_step(x, rules) else x for x in terms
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


def _is_the_models(term: Term) -> bool:
    return term.note is not None and term.note.value is not None


def _count_of(terms: Sequence[Term]) -> Count:
    if (count := terms[0].count) is None:
        raise ValueError(_UNREADABLE)
    return count


def _is_over_the_step(term: Term, rules: Conventions) -> bool:
    """Whether a divisor that could not be followed is the step's count, or a constant."""
    count, divisors = rules.count, _numbers(term.divisors)
    if count.escaped and _is_number(count.value) and term.rank != observed.OF_NOTHING:
        total = float(count.value)  # type: ignore[arg-type]
        if _any_close(divisors, [total, total / rules.ranks]):
            return True
    if not (term.rank == observed.OF_CLASSES and _is_over_numbers(term)):
        return False
    divisors = [x for x in divisors if x not in rules.used_steps] or divisors
    if _any_close(divisors, [1, *_sizes_of(rules.batch)]):
        return False
    if not count.touched:
        raise ValueError(
            f"the loss is a sum over {math.prod(divisors):g}, which may be a count or a constant. "
            f"Divide by a count as a tensor, without item(). For a constant, {SCALE_IT}"
        )
    return True  # its author has seen the step's count


def _check_followed(main: Term, rules: Conventions, steps: float) -> None:
    """A number that has left torch may have come back as a part of any other."""
    scales = main.factors or _is_over_numbers(main) or not _is_number(rules.count.value)
    lost_count = rules.count.escaped and scales and not _is_the_models(main)
    lost_steps = steps == 1 and max(rules.used_steps, default=1) > 1 and main.divisors
    if lost_count or lost_steps:
        name = "gradient_accumulation_steps" if lost_steps else "num_items_in_batch"
        raise ValueError(
            f"the step has read {name}, and shardloss cannot tell whether that has scaled the "
            f"loss; divide by it directly, or leave it alone, or {SCALE_IT}"
        )


def _steps_in(term: Term, rules: Conventions, alone: bool) -> int:
    """The number of micro-batches that it is divided by, or 1."""
    # A loss that is one mean has no other cause to be divided by just that number.
    known = [*rules.used_steps, *[rules.steps] * (alone and not term.is_a_sum)]
    numbers = [*_numbers(term.divisors), *(1 / x for x in _numbers(term.factors) if x)]
    return next((x for x in known if x > 1 and _any_close(numbers, [x])), 1)


def _without(term: Term, steps: int) -> Term:
    divisors = list(term.divisors)
    for i, divisor in enumerate(divisors):
        if steps > 1 and _numbers([divisor]) == [steps]:
            return dataclasses.replace(term, divisors=(*divisors[:i], *divisors[i + 1 :]))
    return term


def _is_over_numbers(term: Term) -> bool:
    plain = term.is_a_sum and not term.scaled
    return plain and bool(term.divisors) and all(map(_private.was_a_number, term.divisors))


def _sizes_of(batch: object) -> list[float]:
    """What a user may have counted in it: rows, positions, labels or a mask, shifted or not."""
    fields = batch.values() if isinstance(batch, Mapping) else ()
    whole = [x for x in fields if isinstance(x, Tensor) and x.dim()]
    tensors = [*whole, *(x[..., 1:] for x in whole)]
    return [
        int(n)
        for x in tensors
        for n in (len(x), x.numel(), (x != IGNORED).sum(), x.count_nonzero())
    ]


def _numbers(values: Sequence[Count]) -> list[float]:
    """Those that can be read without waiting for a device."""
    return [float(x) for x in values if not isinstance(x, Tensor) or (x.is_cpu and x.numel() == 1)]


def _any_close(these: Sequence[float], those: Sequence[float]) -> bool:
    return any(math.isclose(x, y, rel_tol=1e-6) for x in these for y in those)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float)) or (isinstance(value, Tensor) and value.numel() == 1)
