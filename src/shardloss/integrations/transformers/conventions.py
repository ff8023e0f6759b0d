"""Recognises the ways in which the stock Trainer lets a loss scale itself for a step."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from shardloss import _private
from shardloss.integrations.transformers.task import IGNORED
from shardloss.integrations.transformers.tracking import StepCount
from shardloss.means import observed
from shardloss.means.observed import Count, Term

STOCK = "use transformers' own Trainer, which is not exact"
SCALE_IT = "scale it for the step yourself and set loss_is_scaled_for_ga = True"


@dataclasses.dataclass(frozen=True, eq=False)
class Conventions:
    """What one micro-batch's loss was given."""

    batch: object
    targets: Tensor | None  # those that the batch seems to hold
    count: StepCount
    ranks: int  # what a loss that divides by the count must multiply by
    supplies_ranks: bool = False  # whether to do that for one that plainly has not
    declared: bool = False  # `loss_is_scaled_for_ga`
    parts: int = 1  # micro-batches in the step
    steps: int = 1  # `gradient_accumulation_steps`
    escaped_steps: Sequence[int] = ()  # those of the two that could not be followed


def is_the_models(term: Term) -> bool:
    """Whether it is the model's own loss, as `Trainer.compute_loss` has returned it."""
    return term.note is not None and term.note.value is not None


def is_over_the_step(term: Term, rules: Conventions) -> bool:
    """Whether a divisor that could not be followed is the step's count, or a constant."""
    count, divisors = rules.count, _numbers(term.divisors)
    if count.escaped and _is_number(count.value) and term.rank != observed.OF_NOTHING:
        total = float(count.value)  # type: ignore[arg-type]
        if _any_close(divisors, [total, total / rules.ranks]):
            return True
    if not (term.rank == observed.OF_CLASSES and _is_over_numbers(term)):
        return False
    if _any_close(divisors, [1, *_sizes_of(rules.batch)]):
        return False
    if not count.touched:
        raise ValueError(
            f"the loss is a sum over {math.prod(divisors):g}, which may be a count or a constant. "
            f"Divide by a count as a tensor, without item(). For a constant, {SCALE_IT}"
        )
    return True  # its author has seen the step's count


def with_escaped_steps(term: Term, rules: Conventions) -> Term:
    """Accumulation steps that have become another Python number are known by their value."""
    for steps in rules.escaped_steps:
        if _any_close(_numbers(term.factors), [1 / steps]):
            return dataclasses.replace(term, steps=term.steps * steps)
        for divisor in term.divisors:
            if _numbers([divisor]) == [steps]:
                rest = tuple(x for x in term.divisors if x is not divisor)
                return dataclasses.replace(term, steps=term.steps * steps, divisors=rest)
    return term


def check_followed(terms: Sequence[Term], rules: Conventions) -> None:
    """A number that has left torch may have come back as a part of any other."""
    main = terms[0]
    scales = main.factors or _is_over_numbers(main) or not _is_number(rules.count.value)
    lost_count = rules.count.escaped and scales and not is_the_models(main)
    lost_steps = rules.escaped_steps and main.steps == 1 and main.divisors
    if lost_count or lost_steps:
        name = "gradient_accumulation_steps" if lost_steps else "num_items_in_batch"
        raise ValueError(
            f"the step has read {name}, and shardloss cannot tell whether that has scaled the "
            f"loss; divide by it directly, or leave it alone, or {SCALE_IT}"
        )
    for term in terms if rules.steps > 1 else ():
        numbers = _numbers([x for x in term.divisors if _private.autograd.was_a_number(x)])
        if rules.steps not in numbers or (term.is_a_sum and rules.steps in _sizes_of(rules.batch)):
            continue
        if sum(x.averaged is term.averaged for x in terms) != rules.steps:  # as in (a + b) / 2
            raise ValueError(
                f"a term of the loss is divided by {rules.steps}, which may be a copy of the "
                "accumulation steps. If so, divide by self.args.gradient_accumulation_steps "
                f"itself, or not at all. If not, multiply by {1 / rules.steps:g}"
            )


def _is_over_numbers(term: Term) -> bool:
    plain = term.is_a_sum and not term.scaled
    return plain and bool(term.divisors) and all(map(_private.autograd.was_a_number, term.divisors))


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
