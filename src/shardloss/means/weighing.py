"""Turns a trainer's micro-batch means into the step's mean, by what each was seen to score."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from shardloss._checks import is_dtensor
from shardloss.means.gradients import gradients_of
from shardloss.means.observed import Count
from shardloss.means.step_mean import size_of
from shardloss.sharding import collectives
from shardloss.sharding.collectives import usable_device


class Weighing:
    """For a trainer that averages over ranks.

    A micro-batch is weighed against a guess of the step's total, which keeps the scale near 1, and
    `correct` then scales the gradients to the real one. A step takes one all-reduce, and one more
    if it makes a new guess. With none, the total of the step before stands in.
    """

    def __init__(self) -> None:
        # Ranks with copies of the same tokens change no average, so all can be counted alike.
        self._world = collectives.world_beyond(())
        self._ahead: Sequence[Count] | None = None
        self._expected: Tensor | None = None  # a rank's average count in a step
        self._sums: Tensor | None = None  # this step's, of losses, of counts and of `extra`
        self._totals: Tensor | None = None  # their averages over the ranks, once they are known
        self._used: Tensor | None = None  # what this step's weights were divided by, unless exact

    def expect(self, counts: Sequence[Count]) -> None:
        """Those of this rank's next micro-batches, in any unit."""
        self._ahead = counts

    def weigh(
        self, mean: Tensor, count: Count, parts: int, last: bool, extra: Sequence[Count] = ()
    ) -> Tensor:
        """The factor for a micro-batch's whole loss, in a step of at most `parts` of them."""
        device = usable_device(self._world, mean.device)
        mean, count, *more = as_doubles([mean, count, *extra], device)
        # Selection, since a mean over nothing is NaN.
        first, sums = (
            self._sums is None,
            torch.stack([(mean * count).where(count != 0, 0), count, *more]),
        )
        self._sums = sums if self._sums is None else self._sums + sums
        if last:
            self._totals = self._average(self._sums)
        if first and self._totals is not None:
            return ratio(count, self._totals[1])
        if self._used is None:
            self._used = self._guess(count, parts)
        return count / self._used

    def totals(self) -> Tensor:
        """A rank's average sums over the step: of the losses, of the counts and of each extra."""
        if self._totals is None:
            assert self._sums is not None
            self._totals = self._average(self._sums)
        return self._totals

    def correction(self) -> Tensor | None:
        return None if self._used is None else ratio(self._used, self.totals()[1])

    @torch.no_grad()
    def correct(self, modules: Sequence[nn.Module], parameters: Iterable[Tensor] | None) -> None:
        """Call it after the step's last backward, and before clipping."""
        if (factor := self.correction()) is not None:
            for gradient in gradients_of(modules, parameters)[0]:
                local = gradient.to_local() if is_dtensor(gradient) else gradient
                local.mul_(factor.to(local.device))

    def finish(self) -> Tensor | None:
        """Ends the step, and gives its loss."""
        if self._sums is None:
            return None
        total, count = self.totals()[:2]
        self._expected = count.where(count != 0, 1 if self._expected is None else self._expected)
        self._sums = self._totals = self._used = self._ahead = None
        return ratio(total, count).float()

    def _guess(self, count: Tensor, parts: int) -> Tensor:
        if self._ahead is None and self._expected is not None:
            return self._expected
        ahead = torch.stack(as_doubles(self._ahead or [1] * parts, count.device))
        seen, first, total = self._average(torch.stack([count, ahead[0], ahead.sum()]))
        guess: Tensor = total * (seen / first).where(seen * first != 0, 1)
        return guess.where(guess != 0, 1)

    def _average(self, values: Tensor) -> Tensor:
        return collectives.all_reduce(values, self._world) / size_of(self._world)


def as_doubles(values: Iterable[Count], device: torch.device) -> list[Tensor]:
    """With no wait for the device."""
    return [
        x.detach().to(device, torch.float64, non_blocking=x.is_cpu).reshape(())
        if isinstance(x, Tensor)
        else torch.full((), x, dtype=torch.float64, device=device)
        for x in values
    ]


def ratio(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(b == 0, 0, a / b)
